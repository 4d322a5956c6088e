# D4PG comes first, and then the likeliest best baseline, since each times out at the best one before it.
reacher:
  sb3_ext.D4PG: {compile: true, n_critics: 1, weight_decay: 0.0, target_policy_noise: 0.0, recency_fraction: 0.0, n_envs: 96, width: 48, learning_starts: 32768, batch_size: 384, gradient_steps: 1, soap: true, critic_width: 48, activation: Hardswish, gamma: 0.902, tau: 0.056, n_steps: 2, learning_rate: 0.022, actor_learning_rate: 0.0038, policy_delay: 1, n_atoms: 15, saturation_penalty: 0.076, normal_noise: 1.2, alpha: 0.7, beta: 0.0, betas: [0.7, 0.95]}
  stable_baselines3.PPO: &r_ppo {n_envs: 256, width: 96, normalize: true, gamma: 0.984, gae_lambda: 0.89, n_steps: 8, batch_size: 384, n_epochs: 1, learning_rate: 0.0029, log_std_init: 0.2, clip_range: 0.073, max_grad_norm: 0.88}
  stable_baselines3.DDPG: &r_ddpg {n_envs: 128, width: 64, critic_width: 64, normalize: true, gamma: 0.93, n_steps: 3, tau: 0.08, learning_rate: 0.005, batch_size: 256, learning_starts: 25600, gradient_steps: 1, normal_noise: 0.9, activation: SiLU, betas: [0.7, 0.95]}
  stable_baselines3.TD3: *r_ddpg
  stable_baselines3.SAC: &r_sac {n_envs: 128, width: 64, critic_width: 128, normalize: true, gamma: 0.95, n_steps: 4, tau: 0.1, learning_rate: 0.005, batch_size: 256, learning_starts: 25600, gradient_steps: 1, ent_coef: 0.01, normal_noise: 0.7, activation: SiLU, betas: [0.7, 0.95]}
  sb3_contrib.TQC: {<<: *r_sac, n_quantiles: 8, top_quantiles_to_drop_per_net: 0}
  sbx.PPO: *r_ppo
  sbx.DDPG: *r_ddpg
  sbx.SAC: *r_sac
pushing2d:
  sb3_ext.D4PG: {compile: true, n_critics: 1, weight_decay: 0.0, target_policy_noise: 0.0, recency_fraction: 0.0, n_envs: 12, width: 24, learning_starts: 768, batch_size: 192, gradient_steps: 1, gamma: 0.933, tau: 0.056, n_steps: 12, learning_rate: 0.016, actor_learning_rate: 0.0056, policy_delay: 1, n_atoms: 21, saturation_penalty: 0.067, normal_noise: 0.11, goal_filter: true, goal_jitter: 1.6, movement_fraction: 0.0, soap: true, activation: Hardswish, critic_width: 48, betas: [0.7, 0.95]}
  stable_baselines3.PPO: &p_ppo {n_envs: 64, width: 32, normalize: true, gamma: 0.96, gae_lambda: 0.9, n_steps: 32, batch_size: 128, n_epochs: 2, learning_rate: 0.003, log_std_init: -1.0, clip_range: 0.2, max_grad_norm: 0.25}
  stable_baselines3.SAC: &p_sac {n_envs: 16, width: 96, normalize: true, gamma: 0.959, n_steps: 4, tau: 0.095, learning_rate: 0.0098, batch_size: 96, learning_starts: 768, gradient_steps: 1, ent_coef: 0.077, activation: SiLU, betas: [0.8, 0.99]}
  stable_baselines3.DDPG: &p_ddpg {n_envs: 8, width: 64, normalize: true, gamma: 0.92, n_steps: 5, tau: 0.1, learning_rate: 0.001, batch_size: 128, learning_starts: 500, gradient_steps: 2, normal_noise: 0.2, activation: SiLU, betas: [0.8, 0.99]}
  stable_baselines3.TD3: *p_ddpg
  sb3_contrib.TQC: {<<: *p_sac, n_quantiles: 8, top_quantiles_to_drop_per_net: 0}
  sbx.PPO: *p_ppo
  sbx.DDPG: *p_ddpg
  sbx.SAC: *p_sac
pendulum:
  sb3_ext.D4PG: {compile: true, n_critics: 1, weight_decay: 0.0, target_policy_noise: 0.0, recency_fraction: 0.0, n_envs: 16, width: 32, learning_starts: 1024, batch_size: 192, gradient_steps: 1, gamma: 0.97, tau: 0.17, n_steps: 6, learning_rate: 0.028, actor_learning_rate: 0.019, policy_delay: 1, n_atoms: 15, saturation_penalty: 0.019, normal_noise: 0.53, betas: [0.7, 0.95], soap: true, activation: Hardswish, critic_width: 32}
  stable_baselines3.TD3: &e_ddpg {n_envs: 16, width: 48, normalize: true, gamma: 0.915, n_steps: 4, tau: 0.15, learning_rate: 0.011, batch_size: 128, learning_starts: 1536, gradient_steps: 2, normal_noise: 0.24, betas: [0.7, 0.95]}
  stable_baselines3.DDPG: *e_ddpg
  stable_baselines3.PPO: &e_ppo {n_envs: 24, width: 64, normalize: true, gamma: 0.961, gae_lambda: 0.87, n_steps: 64, batch_size: 512, n_epochs: 16, learning_rate: 0.0029, log_std_init: 1.1, clip_range: 0.2, max_grad_norm: 0.47}
  stable_baselines3.SAC: &e_sac {<<: *e_ddpg, ent_coef: 0.2}
  sb3_contrib.TQC: {<<: *e_sac, n_quantiles: 8, top_quantiles_to_drop_per_net: 0}
  sbx.PPO: *e_ppo
  sbx.DDPG: *e_ddpg
  sbx.SAC: *e_sac
mountaincar:
  sb3_ext.D4PG: {compile: true, n_critics: 1, weight_decay: 0.0, target_policy_noise: 0.0, recency_fraction: 0.0, n_envs: 16, width: 64, learning_starts: 4096, batch_size: 128, gradient_steps: 1, gamma: 0.986, tau: 0.14, n_steps: 32, learning_rate: 0.0087, actor_learning_rate: 0.0085, policy_delay: 1, n_atoms: 21, saturation_penalty: 0.19, ou_noise: 1.5, betas: [0.7, 0.95]}
  stable_baselines3.SAC: &m_sac {n_envs: 12, width: 32, normalize: true, gamma: 0.973, n_steps: 48, tau: 0.41, learning_rate: 0.01, batch_size: 64, learning_starts: 1536, gradient_steps: 2, ou_noise: 1.8, betas: [0.7, 0.95], ent_coef: 0.16}
  stable_baselines3.TD3: &m_ddpg {n_envs: 12, width: 64, normalize: true, gamma: 0.984, n_steps: 48, tau: 0.51, learning_rate: 0.0097, batch_size: 128, learning_starts: 2048, gradient_steps: 1, ou_noise: 1.2, betas: [0.7, 0.95]}
  stable_baselines3.DDPG: *m_ddpg
  stable_baselines3.PPO: &m_ppo {n_envs: 8, width: 32, normalize: true, gamma: 0.999, gae_lambda: 0.95, n_steps: 32, batch_size: 256, n_epochs: 10, learning_rate: 0.001, log_std_init: -1.0, use_sde: true, clip_range: 0.2, max_grad_norm: 0.5}
  sb3_contrib.TQC: {<<: *m_sac, n_quantiles: 8, top_quantiles_to_drop_per_net: 0}
  sbx.PPO: *m_ppo
  sbx.DDPG: *m_ddpg
  sbx.SAC: *m_sac
lunarlander:
  sb3_ext.D4PG: {compile: true, n_critics: 1, weight_decay: 0.0, target_policy_noise: 0.0, recency_fraction: 0.0, n_envs: 24, width: 64, learning_starts: 1536, batch_size: 192, gradient_steps: 1, gamma: 0.9945, tau: 0.032, n_steps: 8, learning_rate: 0.0063, actor_learning_rate: 0.0018, policy_delay: 1, n_atoms: 31, saturation_penalty: 0.016, betas: [0.8, 0.99], soap: true, activation: Hardswish, ou_noise: 0.29, critic_width: 64}
  stable_baselines3.PPO: &l_ppo {n_envs: 32, width: 48, normalize: true, gamma: 0.9978, gae_lambda: 0.9901, n_steps: 192, batch_size: 512, n_epochs: 2, learning_rate: 0.00095, log_std_init: 0.5, clip_range: 0.27, max_grad_norm: 1.2}
  stable_baselines3.DDPG: &l_ddpg {n_envs: 8, width: 64, normalize: true, gamma: 0.995, n_steps: 10, tau: 0.1, learning_rate: 0.003, batch_size: 128, learning_starts: 2000, gradient_steps: 1, betas: [0.8, 0.99], ou_noise: 0.2}
  stable_baselines3.TD3: *l_ddpg
  stable_baselines3.SAC: &l_sac {n_envs: 12, width: 64, normalize: true, gamma: 0.995, n_steps: 10, tau: 0.1, learning_rate: 0.004, batch_size: 192, learning_starts: 2000, gradient_steps: 1, ent_coef: 0.1, betas: [0.8, 0.99]}
  sb3_contrib.TQC: {<<: *l_sac, n_quantiles: 8, top_quantiles_to_drop_per_net: 0}
  sbx.PPO: *l_ppo
  sbx.DDPG: {n_envs: 8, width: 32, normalize: true, gamma: 0.9935, n_steps: 12, tau: 0.048, learning_rate: 0.0028, batch_size: 192, learning_starts: 1536, gradient_steps: 2, betas: [0.8, 0.99], ou_noise: 0.28, activation: SiLU}
  sbx.SAC: *l_sac
