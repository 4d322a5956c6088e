"""Turns an entry's values into an algorithm's keyword arguments: schedules, policy, noise and replay buffer."""

import math
from contextlib import suppress
from typing import Any, Literal

import torch as th
from rl_zoo3.utils import SimpleLinearSchedule
from stable_baselines3.common import buffers
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy

import sb3_ext
from sb3_ext.common.schema import Count, suggest_name, validate_value
from sb3_ext.replay.learner import ReplayLearner
from sb3_ext.zoo.config.entries import NOISE_KEYS, Entry
from sb3_ext.zoo.config.expressions import Trust, evaluate_expression, evaluate_nested
from sb3_ext.zoo.config.signatures import (
    Annotations,
    get_annotations,
    get_parameters,
    parse_text_kwargs,
    validate_kwargs,
)

FLAG_KEYS = ("env", "seed", "device", "verbose", "tensorboard_log")
SCHEDULE_KEYS = (
    "learning_rate",
    "actor_learning_rate",
    "saturation_penalty",
    "clip_range",
    "clip_range_vf",
    "delta_std",
)
_NOISE_ANNOTATIONS = {
    "action_noise": Any,
    "noise_type": Literal["normal", "ornstein-uhlenbeck", "epsilon-normal"] | None,
    "noise_std": float | list[float],
    "noise_epsilon": float,
}
_SET_BY_ALGORITHM = ("buffer_size", "observation_space", "action_space", "env", "device", "n_envs", "lr_schedule")


def get_algorithm_annotations(algorithm: type[BaseAlgorithm]) -> Annotations:
    """Return the keys of an entry that configure `algorithm`, with their types."""
    annotations = {key: value for key, value in get_annotations(algorithm, FLAG_KEYS).items() if key[0] != "_"}
    return annotations | (_NOISE_ANNOTATIONS if "action_noise" in annotations else {}) | {"policy": Any}


def is_evaluated_key(key: str) -> bool:
    """Return whether text under `key` is an expression."""
    return key in (*SCHEDULE_KEYS, "action_noise") or key.endswith(("_class", "_kwargs"))


def evaluate_entry(algorithm: type[BaseAlgorithm], entry: Entry, source: str, trust: Trust) -> dict[str, Any]:
    """Evaluate the expressions among the algorithm's keys, and validate each key on its own."""
    annotations = get_algorithm_annotations(algorithm)
    values = dict(entry)
    for key, value in entry.items():
        if key in FLAG_KEYS:
            raise ValueError(f"{source}: {key} is not a hyperparameter: pass --{key.replace('_', '-')}")
        if str(key).startswith("replay_buffer_") and not issubclass(algorithm, OffPolicyAlgorithm):
            raise ValueError(
                f"{source}: {algorithm.__name__} is on-policy, so no replay buffer, HER included, applies to it: "
                f"remove {key}, or use d4pg, ddpg, td3, sac or tqc"
            )
        if key in _NOISE_ANNOTATIONS and key not in annotations:
            raise ValueError(f"{source}: {algorithm.__name__} takes no action noise: remove {key}, or use d4pg or td3")
        if key in SCHEDULE_KEYS and key in annotations:
            values[key] = _parse_schedule(value, f"{source}: {key}", trust)
        elif key in annotations and is_evaluated_key(key):
            values[key] = evaluate_nested(value, f"{source}: {key}", trust)
            if key.endswith("_kwargs"):
                validate_value(dict | None, values[key], key, source)
    return validate_kwargs(values, annotations, source)


def build_algorithm_kwargs(
    algorithm: type[BaseAlgorithm], values: dict[str, Any], source: str, trust: Trust
) -> dict[str, Any]:
    """Check the combinations in the result of `evaluate_entry`, and return the constructor's arguments.

    RL Zoo's `noise_type` and `noise_std` remain, since that noise depends on the env's action space.
    """
    kwargs = dict(values)
    _resolve_policy(algorithm, kwargs, source, trust)
    _resolve_noise(algorithm, kwargs, source)
    if issubclass(algorithm, OffPolicyAlgorithm):
        _configure_replay_buffer(algorithm, kwargs, source)
    if isinstance(train_freq := kwargs.get("train_freq"), tuple):
        validate_value(tuple[Count, Literal["step", "episode"]], train_freq, "train_freq", source)
    return kwargs


def _parse_schedule(value: Any, source: str, trust: Trust) -> Any:
    if not isinstance(value, str) or value == "None":
        return value
    with suppress(ValueError):
        if 0 <= (number := float(value.removeprefix("lin_"))) < math.inf:
            return SimpleLinearSchedule(number) if value.startswith("lin_") else number
    if "(" in value and callable(schedule := evaluate_expression(value, source, trust)):
        return schedule
    raise ValueError(f"{source} must be a number, lin_NUMBER or LinearSchedule(start, end, fraction), not {value!r}")


def _resolve_policy(algorithm: type[BaseAlgorithm], kwargs: dict[str, Any], source: str, trust: Trust) -> None:
    aliases = algorithm.policy_aliases
    policy = kwargs.get("policy", next(iter(aliases)))
    our_policies = [name for name in dir(sb3_ext) if name.endswith("Policy")]
    if isinstance(policy, str) and policy not in aliases:
        if policy.isidentifier() and policy not in our_policies:
            hint = suggest_name(policy, [*aliases, *our_policies]) or f"; choose from {', '.join(aliases)}"
            raise ValueError(f"{source}: unknown policy {policy!r}{hint}")
        policy = kwargs["policy"] = evaluate_expression(policy, f"{source}: policy", trust)
    policy_class = aliases.get(policy) if isinstance(policy, str) else policy
    if not (isinstance(policy_class, type) and issubclass(policy_class, BasePolicy)):
        raise ValueError(f"{source}: policy must name a policy class, not {policy!r}")
    if policy_class.__name__ in our_policies and not issubclass(policy_class, tuple(aliases.values())):
        raise ValueError(
            f"{source}: {algorithm.__name__} cannot use {policy_class.__name__}: use {' or '.join(aliases)} "
            "(PenalizedPolicy is for ddpg and td3, FixedSigmaPolicy for a2c and ppo)"
        )
    if not kwargs.get("policy_kwargs"):
        return
    source = f"{source}: policy_kwargs"
    policy_kwargs = validate_kwargs(kwargs["policy_kwargs"], get_annotations(policy_class, _SET_BY_ALGORITHM), source)
    for name, default_class in (("features_extractor", None), ("optimizer", th.optim.Adam)):
        target = policy_kwargs.get(f"{name}_class") or default_class
        if target and (nested := policy_kwargs.get(f"{name}_kwargs")):
            policy_kwargs[f"{name}_kwargs"] = parse_text_kwargs(nested, target, f"{source}: {name}_kwargs")
    kwargs["policy_kwargs"] = policy_kwargs


def _resolve_noise(algorithm: type[BaseAlgorithm], kwargs: dict[str, Any], source: str) -> None:
    noise = kwargs.get("action_noise")
    noise_type = kwargs.get("noise_type")
    if noise is not None and not isinstance(noise, ActionNoise):
        raise ValueError(f'{source}: action_noise must be a noise such as "NormalNoise(0.1)", not {noise!r}')
    if noise_type is None:
        if "noise_type" in kwargs and noise is None and issubclass(algorithm, sb3_ext.D4PG):
            kwargs["action_noise"] = sb3_ext.NormalNoise(0.0)  # D4PG replaces None with its default noise
        kwargs.pop("noise_type", None)
        if unused := next((key for key in NOISE_KEYS if key in kwargs), None):
            raise ValueError(f"{source}: {unused} has no effect without noise_type")
    elif noise is not None:
        raise ValueError(f"{source}: give action_noise or noise_type, not both")
    elif "noise_std" not in kwargs:
        raise ValueError(f"{source}: noise_type needs noise_std")
    elif (noise_type == "epsilon-normal") != ("noise_epsilon" in kwargs):
        raise ValueError(f"{source}: noise_epsilon and `noise_type: epsilon-normal` go together")
    elif noise_type == "epsilon-normal":
        del kwargs["noise_type"]
        kwargs["action_noise"] = sb3_ext.EpsilonNormalNoise(kwargs.pop("noise_std"), kwargs.pop("noise_epsilon"))


def _configure_replay_buffer(algorithm: type[OffPolicyAlgorithm], kwargs: dict[str, Any], source: str) -> None:
    """Validate the buffer's arguments, and pass it `n_steps` and `gamma`, which SB3 does not do for a named class."""
    is_ours = issubclass(algorithm, ReplayLearner)
    named_class = kwargs.get("replay_buffer_class")
    # Our algorithms choose their default buffer from the env, and HER's arguments include the plain buffer's.
    buffer_class = named_class or (sb3_ext.HerReplayBuffer if is_ours else buffers.ReplayBuffer)
    if not (isinstance(buffer_class, type) and issubclass(buffer_class, buffers.BaseBuffer)):
        raise ValueError(f"{source}: replay_buffer_class must name a replay buffer, not {named_class!r}")
    annotations = get_annotations(buffer_class, _SET_BY_ALGORITHM)
    buffer_kwargs = kwargs.get("replay_buffer_kwargs") or {}
    if not is_ours and (buffer_kwargs.get("alpha") or issubclass(buffer_class, sb3_ext.RelevanceBuffer)):
        feature = "PER (alpha > 0)" if buffer_kwargs.get("alpha") else "RelevanceBuffer"
        raise ValueError(
            f"{source}: {algorithm.__name__} never reports TD errors, so it cannot use {feature}: "
            "use d4pg, qlearning or sarsa"
        )
    if named_class is None:
        require_buffer_keys(buffer_kwargs, buffer_class, source)
    buffer_kwargs = validate_kwargs(buffer_kwargs, annotations, f"{source}: replay_buffer_kwargs")

    shared = {
        "gamma": kwargs.get("gamma", get_parameters(algorithm)["gamma"].default),
        "n_steps": kwargs.get("n_steps") or buffer_kwargs.get("n_steps"),
    }
    for key, value in shared.items():
        if buffer_kwargs.get(key, value) != value:
            raise ValueError(
                f"{source}: {key} is {buffer_kwargs[key]} in replay_buffer_kwargs, but {value or 'automatic'} for the "
                "algorithm: set it once, outside them"
            )
    if named_class is not None and "n_steps" not in annotations and (shared["n_steps"] or 1) > 1:
        raise ValueError(
            f"{source}: n_steps={shared['n_steps']} cannot work with {buffer_class.__module__}."
            f"{buffer_class.__name__}, which has no n-step returns: use ReplayBuffer or HerReplayBuffer"
        )
    if named_class is not None and not is_ours:
        buffer_kwargs |= {key: value for key, value in shared.items() if key in annotations and value is not None}
        kwargs.pop("n_steps", None)  # or SB3 warns that it ignores it
    if buffer_kwargs:
        kwargs["replay_buffer_kwargs"] = buffer_kwargs


def require_buffer_keys(buffer_kwargs: dict[str, Any], default_class: type, source: str) -> None:
    """Name the buffer class that a key needs, if `default_class` does not take it."""
    for key in sorted(buffer_kwargs.keys() - get_parameters(default_class).keys(), key=str):
        for name in ("ReplayBuffer", "HerReplayBuffer", "RelevanceBuffer"):
            if key in get_parameters(getattr(sb3_ext, name)):
                raise ValueError(f"{source}: {key} in replay_buffer_kwargs needs `replay_buffer_class: {name}`")
