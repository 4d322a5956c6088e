"""D4PG's defaults that depend on the env, the hardware or the release that saved a model."""

import math
from typing import Any

import torch as th
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from stable_baselines3.common.utils import LinearSchedule

from sb3_ext.noise import NormalNoise, OrnsteinUhlenbeckNoise
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.replay.hindsight import HerReplayBuffer

LEARNING_RATE = LinearSchedule(1e-3, 1e-4, 1.0)
# An actor that saturates on an untrained critic can settle on ending its episodes, to avoid an action cost.
SATURATION_PENALTY = LinearSchedule(0.2, 0.02, 0.5)

DEFAULTS_VERSION = 2
# A saved model holds only the policy_kwargs and replay_buffer_kwargs that the user gave, and the version of these.
POLICY_DEFAULTS: dict[int, dict[str, Any]] = {
    1: {"net_arch": [128, 128], "n_critics": 1},
    2: {"net_arch": [128, 128], "n_critics": 2},
}
BUFFER_DEFAULTS: dict[int, dict[type, dict[str, Any]]] = {
    1: {},
    2: {
        ReplayBuffer: {"recency_fraction": 0.7},
        HerReplayBuffer: {"goal_filter": "auto", "goal_jitter": "auto", "movement_fraction": 0.6},
    },
}
# Arguments that format 1 lacks, with the values that give its behavior.
V1_ARGUMENTS = {"defaults_version": 1, "weight_decay": 0.0}

MAX_HORIZON = 100
FINAL_NOISE_SIGMA = 0.15
NOISE_DECAY_UPDATES = 10_000
# Correlated noise swings up a system with few actuators. It overturns a body with many, which then learns to crawl.
MAX_CORRELATED_ACTIONS = 2
# A default step makes one update for each transition up to this many envs, and one for this many transitions at most.
MAX_FULL_RATIO_ENVS = 8
MAX_TRANSITIONS_PER_UPDATE = 8
# From this many updates, the time that compiled code saves exceeds the time to compile it.
MIN_COMPILED_UPDATES = 15_000
TYPICAL_EPISODE_LENGTH = 200
# Sizes of the largest matrix product from which bfloat16, or a second thread, is faster.
MIN_BFLOAT16_MULTIPLY_ADDS = 3_000_000
MIN_THREADED_MULTIPLY_ADDS = 10_000_000


def get_buffer_defaults(buffer_class: type, version: int) -> dict[str, Any]:
    """The default `replay_buffer_kwargs` for a class."""
    matches = (kwargs for base, kwargs in BUFFER_DEFAULTS[version].items() if issubclass(buffer_class, base))
    return {name: value for kwargs in matches for name, value in kwargs.items()}


def choose_gamma(episode_limit: int | None, has_hindsight: bool) -> float:
    """A discount whose horizon 1 / (1 - γ) is a fraction of the time limit (Hansen et al. 2024, TD-MPC2)."""
    if episode_limit is None:
        return 1 - 1 / MAX_HORIZON
    # A goal's reward can be most of an episode away.
    horizon = max(episode_limit / 2, 10) if has_hindsight else max(episode_limit / 5, 20)
    return 1 - 1 / min(horizon, MAX_HORIZON)


def choose_gradient_steps(n_envs: int) -> int:
    """One update for each transition up to 8 envs, and never less than one for every 8 transitions."""
    return max(min(n_envs, MAX_FULL_RATIO_ENVS), math.ceil(n_envs / MAX_TRANSITIONS_PER_UPDATE))


def choose_action_noise(n_envs: int, action_count: int, has_hindsight: bool) -> ActionNoise:
    """Wide noise finds sparse rewards but disturbs a good policy, so it decays to narrow white noise."""
    if has_hindsight:  # any goal will do, but white noise seldom moves an arm as far as the object
        return OrnsteinUhlenbeckNoise(0.12)
    decay_steps = NOISE_DECAY_UPDATES * n_envs // choose_gradient_steps(n_envs)
    if action_count > MAX_CORRELATED_ACTIONS:
        return NormalNoise(0.7, final_sigma=FINAL_NOISE_SIGMA, decay_steps=decay_steps)
    return OrnsteinUhlenbeckNoise(0.5, final_sigma=FINAL_NOISE_SIGMA, final_theta=1.0, decay_steps=decay_steps)


def choose_compilation(model: OffPolicyAlgorithm, total_timesteps: int) -> bool:
    """Whether the planned updates repay a compilation. The choice is the same in every run of the same settings."""
    train_freq: Any = model.train_freq
    if model.gradient_steps < 0:
        updates_per_step = 1.0
    elif train_freq.unit == TrainFrequencyUnit.STEP:
        updates_per_step = model.gradient_steps / (train_freq.frequency * model.n_envs)
    else:
        updates_per_step = model.gradient_steps / (train_freq.frequency * TYPICAL_EPISODE_LENGTH)
    update_count = (total_timesteps - model.learning_starts) * updates_per_step
    return model.device.type == "cpu" and not _has_convolutions(model.policy) and update_count >= MIN_COMPILED_UPDATES


def choose_bfloat16(policy: BasePolicy, batch_size: int) -> bool:
    """Whether the CPU has bfloat16 products, and the layers are large enough to repay the conversions."""
    is_supported = policy.device.type == "cpu" and bool(th.cpu.get_capabilities().get("avx512_bf16"))
    return is_supported and _count_multiply_adds(policy, batch_size) >= MIN_BFLOAT16_MULTIPLY_ADDS


def choose_thread_count(policy: BasePolicy, batch_size: int) -> int:
    """1 for small networks, and otherwise torch's current setting."""
    is_small = _count_multiply_adds(policy, batch_size) < MIN_THREADED_MULTIPLY_ADDS and not _has_convolutions(policy)
    return 1 if is_small else th.get_num_threads()


def _count_multiply_adds(policy: BasePolicy, batch_size: int) -> int:
    return batch_size * max(parameter.numel() for parameter in policy.parameters())


def _has_convolutions(policy: BasePolicy) -> bool:
    return any(parameter.ndim > 2 for parameter in policy.parameters())
