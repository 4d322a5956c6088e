ReacherSim-v0: &reacher
  policy: PenalizedPolicy
  n_envs: 128
  n_timesteps: 340_000
  normalize: true
  gamma: 0.96
  n_steps: 4
  tau: 0.15
  learning_rate: 0.0025
  batch_size: 256
  buffer_size: 100_000
  learning_starts: 12_800
  gradient_steps: 2
  # The reward is rare at first, and wide noise finds it sooner.
  action_noise: NormalNoise(0.9)
  policy_kwargs: dict(net_arch=dict(pi=[64, 64], qf=[128, 128]), optimizer_kwargs=dict(fused=True))

UnityReacher-v0:
  <<: *reacher
  n_envs: 20
  train_freq: 3
  gradient_steps: 1

# DDPG finds a good policy early and often loses it again, so these runs end when they have one.
Pushing2D-v0: &pushing
  policy: PenalizedPolicy
  n_envs: 8
  n_timesteps: 40_000
  stop_at_success_rate: 0.975
  gamma: 0.95
  n_steps: 3
  tau: 0.1
  learning_rate: lin_0.0022
  batch_size: 128
  buffer_size: 100_000
  learning_starts: 300
  gradient_steps: 4
  action_noise: NormalNoise(0.2)
  replay_buffer_class: ReplayBuffer
  policy_kwargs: >-
    dict(net_arch=[64, 64], penalty=0.05,
    features_extractor_class=MlpFeatures, features_extractor_kwargs=dict(net_arch=[], bounds=(0, 5)),
    optimizer_class=th.optim.AdamW, optimizer_kwargs=dict(weight_decay=0.2, fused=True))

Pushing2DGoal-v0:
  <<: *pushing
  replay_buffer_class: HerReplayBuffer
  replay_buffer_kwargs: dict(goal_filter=True, goal_jitter=1.0)
