# DDPG tuned to reach 95% in the fewest env steps, with and without hindsight.
Pushing2D-v0: &pushing
  policy: PenalizedPolicy
  n_envs: 8
  n_timesteps: 18_000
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
  n_timesteps: 8000
  # Relabelled steps bear many more updates before the critic overfits.
  gradient_steps: 10
  replay_buffer_class: HerReplayBuffer
  replay_buffer_kwargs: dict(goal_filter=True, goal_jitter=1.0)
