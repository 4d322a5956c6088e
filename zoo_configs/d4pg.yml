# For an env without an entry: the defaults of D4PG.
default:
  n_timesteps: 100_000

# The reward is rare at first. Wide noise finds it, and priorities without importance weights replay it often.
ReacherSim-v0: &reacher
  policy: MlpPolicy
  n_envs: 128
  n_timesteps: 385_000
  learning_starts: 30_000
  buffer_size: 100_000
  batch_size: 256
  gradient_steps: 1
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

UnityReacher-v0:
  <<: *reacher
  n_envs: 20
  n_timesteps: 300_000
  train_freq: 4

# Above a gamma of 0.95, leaving the arena at once (-20) is better than waiting, and the puck is never found.
Pushing2D-v0: &pushing
  policy: MlpPolicy
  n_envs: 16
  n_timesteps: 64_000
  learning_starts: 500
  buffer_size: 100_000
  gradient_steps: 4
  weight_decay: 0.0
  target_policy_noise: 0.0
  policy_delay: 2
  gamma: 0.93
  n_steps: 3
  tau: 0.1
  learning_rate: lin_0.003
  actor_learning_rate: lin_0.0015
  n_atoms: 21
  saturation_penalty: 0.1
  action_noise: NormalNoise(0.2, final_sigma=0.1, decay_steps=40_000)
  policy_kwargs: dict(net_arch=[64, 64], n_critics=1)

# Every touch of the puck reaches some goal, so little noise is enough, and that allows long returns.
Pushing2DGoal-v0:
  <<: *pushing
  policy: MultiInputPolicy
  n_envs: 8
  n_timesteps: 10_000
  gradient_steps: 2
  policy_delay: 1
  gamma: 0.92
  n_steps: 10
  tau: 0.05
  learning_rate: lin_0.005
  actor_learning_rate: lin_0.0007
  action_noise: NormalNoise(0.07)
  replay_buffer_class: HerReplayBuffer
  replay_buffer_kwargs: dict(goal_filter=True, goal_jitter=1.2, movement_fraction=0.0)

# These need gymnasium[mujoco].
HalfCheetah-v5: &mujoco
  policy: MlpPolicy
  n_timesteps: 300_000
  learning_starts: 2000

Hopper-v5: *mujoco
Walker2d-v5: *mujoco
Ant-v5: *mujoco

# A wider critic helps most on high-dimensional bodies (SimbaV2's scaling results).
Humanoid-v5: &humanoid
  <<: *mujoco
  n_timesteps: 1_000_000
  learning_starts: 5000
  batch_size: 256
  policy_kwargs: dict(net_arch=dict(pi=[128, 128], qf=[512, 512]))

HalfCheetah-v4: *mujoco
Hopper-v4: *mujoco
Walker2d-v4: *mujoco
Ant-v4: *mujoco
Humanoid-v4: *humanoid
