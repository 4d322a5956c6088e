title: "Pushing2D: DDPG, TD3 and hindsight experience replay"
description: >-
  The write-up's four agents differ only in the algorithm and the replay buffer, and run to the end so that the
  diagnostics cover a whole run. The three D4PG variants at default settings also differ only in the replay buffer,
  so they show what hindsight saves. They and the tuned variants stop when they have solved the task.
env: Pushing2DGoal-v0
test_every: 100
test_episodes: 100

variants:
  DDPG:
    algo: ddpg
    env: Pushing2D-v0
    inherit: false
    fitted_q: true
    hyperparams: &published  # the write-up gives the kind of noise and the warm-up; every number is chosen
      n_envs: 8
      n_timesteps: 36_000
      n_steps: 3
      learning_starts: 1000
      action_noise: EpsilonNormalNoise(0.2, 0.2)
      gradient_steps: 2
      batch_size: 128
      buffer_size: 100_000
      learning_rate: 3e-3
      gamma: 0.95
      tau: 0.05
      # Scaled inputs and a penalty before the tanh. Without them the actor saturates.
      policy: PenalizedPolicy
      policy_kwargs:
        net_arch: [64, 64]
        features_extractor_class: MlpFeatures
        features_extractor_kwargs: {net_arch: [], bounds: [0, 5]}
        optimizer_kwargs: {fused: true}
  TD3:
    algo: td3
    env: Pushing2D-v0
    inherit: false
    fitted_q: true
    hyperparams: *published
  DDPG, hindsight:
    algo: ddpg
    inherit: false
    hyperparams:
      <<: *published
      replay_buffer_class: HerReplayBuffer
  DDPG, hindsight, goal filtering:
    algo: ddpg
    inherit: false
    hyperparams:
      <<: *published
      replay_buffer_class: HerReplayBuffer
      replay_buffer_kwargs: {goal_filter: true, goal_jitter: 0.7}

  D4PG:
    algo: d4pg
    inherit: false
    stop_when_solved: true
    hyperparams: &d4pg
      policy: MultiInputPolicy
      n_timesteps: 20_000
      gamma: 0.9  # the default with hindsight
      replay_buffer_class: ReplayBuffer
  D4PG, hindsight:
    algo: d4pg
    inherit: false
    stop_when_solved: true
    hyperparams:
      <<: *d4pg
      replay_buffer_class: HerReplayBuffer
      replay_buffer_kwargs: {goal_filter: false, goal_jitter: 0.0, movement_fraction: 0.0}
  D4PG, hindsight, goal filtering:
    algo: d4pg
    inherit: false
    stop_when_solved: true
    hyperparams:
      <<: *d4pg
      replay_buffer_class: HerReplayBuffer
      replay_buffer_kwargs: {goal_filter: auto, goal_jitter: auto, movement_fraction: 0.6}

  DDPG tuned: {algo: ddpg, stop_when_solved: true}
  TD3 tuned: {algo: td3, stop_when_solved: true}
  D4PG tuned: {algo: d4pg, stop_when_solved: true}
