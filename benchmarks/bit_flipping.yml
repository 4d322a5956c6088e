# D4PG with hindsight, 3-step returns and priorities together.
BitFlipping15-v0:
  policy: MultiInputPolicy
  n_envs: 16
  n_timesteps: 32_000
  learning_starts: 2000
  batch_size: 256
  gamma: 0.7
  n_steps: 3
  tau: 0.05
  learning_rate: 0.004
  n_atoms: 11
  saturation_penalty: 0.05
  action_noise: NormalNoise(0.4)
  replay_buffer_class: HerReplayBuffer
  replay_buffer_kwargs: dict(alpha=0.5)
