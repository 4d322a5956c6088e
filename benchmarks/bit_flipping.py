"""Gives SB3's `BitFlippingEnv` an id, for `--gym-packages benchmarks.bit_flipping` and bit_flipping.yml."""

import gymnasium as gym

gym.register(
    "BitFlipping15-v0",
    "stable_baselines3.common.envs:BitFlippingEnv",
    kwargs={"n_bits": 15, "continuous": True, "render_mode": None},
)
