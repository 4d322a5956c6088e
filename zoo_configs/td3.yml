# The Reacher entries use stock parts only, so they also run under stock rl-zoo.
ReacherSim-v0: &reacher
  policy: MlpPolicy
  n_envs: 128
  n_timesteps: 512_000
  normalize: true
  gamma: 0.95
  n_steps: 4
  tau: 0.15
  learning_rate: lin_0.003
  batch_size: 256
  buffer_size: 100_000
  learning_starts: 25_600
  gradient_steps: 2
  # The reward is rare at first, and wide noise finds it sooner.
  noise_type: normal
  noise_std: 0.7
  policy_kwargs: dict(net_arch=[64, 64], activation_fn=nn.SiLU, optimizer_kwargs=dict(betas=(0.7, 0.95), fused=True))

UnityReacher-v0:
  <<: *reacher
  n_envs: 20
  train_freq: 3
  gradient_steps: 1

# TD3 passes 95% far sooner than this, but on fewer steps it does not stay there.
Pushing2D-v0: &pushing
  policy: PenalizedPolicy
  n_envs: 32
  n_timesteps: 96_000
  gamma: 0.94
  n_steps: 3
  tau: 0.1
  learning_rate: lin_0.004
  batch_size: 128
  buffer_size: 100_000
  learning_starts: 2000
  gradient_steps: 4
  target_policy_noise: 0.05
  action_noise: NormalNoise(0.25)
  replay_buffer_class: ReplayBuffer
  policy_kwargs: >-
    dict(net_arch=[64, 64], penalty=0.05,
    features_extractor_class=MlpFeatures, features_extractor_kwargs=dict(net_arch=[], bounds=(0, 5)),
    optimizer_kwargs=dict(betas=(0.8, 0.99), fused=True))

Pushing2DGoal-v0:
  <<: *pushing
  n_envs: 16
  n_timesteps: 48_000
  gamma: 0.93
  tau: 0.05
  learning_rate: lin_0.003
  batch_size: 256
  learning_starts: 1000
  gradient_steps: 3
  action_noise: NormalNoise(0.3, final_sigma=0.15, decay_steps=100_000)
  replay_buffer_class: HerReplayBuffer
  replay_buffer_kwargs: dict(goal_filter=True, goal_jitter=1.0)
