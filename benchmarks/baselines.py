"""Builds each library's algorithms from the flat settings in baselines.yml, which the tuner can vary."""

from importlib import import_module
from pathlib import Path
from typing import Any

import torch as th
import yaml
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from benchmarks.isolated import DEVICE
from sb3_ext import HerReplayBuffer, NormalNoise, OrnsteinUhlenbeckNoise, Soap

SETTINGS_FILE = Path(__file__).with_suffix(".yml")
OURS = "sb3_ext.D4PG"
REPLAY_KEYS = ("alpha", "beta", "goal_filter", "goal_jitter", "recency_fraction", "movement_fraction")
POLICY_KEYS = ("log_std_init", "n_quantiles", "n_critics", "layer_norm")

Settings = dict[str, Any]


def read_settings() -> dict[str, dict[str, Settings]]:
    """By task, and then by the algorithm's dotted name."""
    return yaml.safe_load(SETTINGS_FILE.read_text(encoding="utf-8"))


def build_model(name: str, settings: Settings, env: VecEnv, seed: int) -> Any:
    library, algorithm = name.split(".")
    kwargs = {key: value for key, value in settings.items() if key != "n_envs"}
    if kwargs.pop("normalize", False):
        env = VecNormalize(env, gamma=kwargs["gamma"], norm_reward=algorithm == "PPO")
    for key, noise in (("normal_noise", NormalNoise), ("ou_noise", OrnsteinUhlenbeckNoise)):
        if key in kwargs:
            kwargs["action_noise"] = noise(kwargs.pop(key))
    if replay := {key: kwargs.pop(key) for key in REPLAY_KEYS if key in kwargs}:
        kwargs["replay_buffer_kwargs"] = replay
        kwargs["replay_buffer_class"] = HerReplayBuffer if "goal_filter" in replay else None
    if algorithm != "PPO":
        kwargs.setdefault("buffer_size", 200_000)

    policy = {key: kwargs.pop(key) for key in POLICY_KEYS if key in kwargs}
    widths = [kwargs.pop("width")] * 2
    policy["net_arch"] = {"pi": widths, "qf": [kwargs.pop("critic_width")] * 2} if "critic_width" in kwargs else widths
    if "activation" in kwargs:
        activation = kwargs.pop("activation")
        is_jax = library == "sbx"
        policy["activation_fn"] = (
            getattr(import_module("flax.linen"), activation.lower()) if is_jax else getattr(th.nn, activation)
        )
    if kwargs.pop("soap", False):
        policy["optimizer_class"] = Soap
    optimizer = {"fused": True} if library in ("stable_baselines3", "sb3_contrib") else {}
    if betas := kwargs.pop("betas", None):
        optimizer |= dict(zip(("b1", "b2"), betas, strict=True)) if library == "sbx" else {"betas": tuple(betas)}
    policy["optimizer_kwargs"] = optimizer
    return getattr(import_module(library), algorithm)(
        "MlpPolicy", env, policy_kwargs=policy, seed=seed, device=DEVICE, **kwargs
    )
