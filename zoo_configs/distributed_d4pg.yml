# An env that has no entry here takes its entry from d4pg.yml, whose n_envs are divided among n_actors (2 by default).
default:
  policy: MlpPolicy
  n_timesteps: 100_000
  n_actors: 4

# The entry of d4pg.yml, with 20 arms for each actor so that it suits both builds.
UnityReacher-v0:
  policy: MlpPolicy
  n_actors: 2
  envs_per_actor: 20
  updates_per_step: 0.0125
  n_timesteps: 300_000
  learning_starts: 30_000
  buffer_size: 100_000
  batch_size: 256
  weight_decay: 0.0
  target_policy_noise: 0.0
  gamma: 0.93
  tau: 0.08
  learning_rate: lin_0.008
  actor_learning_rate: lin_0.004
  n_atoms: 21
  saturation_penalty: 0.02
  action_noise: NormalNoise(1.0, final_sigma=0.5, decay_steps=300_000)
  replay_buffer_kwargs: dict(alpha=0.7, beta=0.0, recency_fraction=0.0)
  policy_kwargs: dict(net_arch=[64, 64], n_critics=1, activation_fn=nn.SiLU, optimizer_kwargs=dict(betas=(0.7, 0.95)))

# The entry of d4pg.yml, with more steps and less policy lag: it learns within a few hundred updates.
Pushing2DGoal-v0:
  policy: MultiInputPolicy
  n_actors: 2
  envs_per_actor: 4
  updates_per_step: 0.25
  chunk_steps: 4
  n_timesteps: 16_000
  learning_starts: 500
  buffer_size: 100_000
  gamma: 0.92
  n_steps: 10
  tau: 0.05
  learning_rate: lin_0.005
  actor_learning_rate: lin_0.0007
  n_atoms: 21
  saturation_penalty: 0.1
  action_noise: NormalNoise(0.1)
  replay_buffer_class: HerReplayBuffer
  replay_buffer_kwargs: dict(goal_filter=True, goal_jitter=1.2, movement_fraction=0.0)
  policy_kwargs: dict(net_arch=[64, 64], n_critics=1)
