"""The episode loop of every evaluation, recording and animation."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, cast

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    is_vecenv_wrapped,
    unwrap_vec_normalize,
)

from sb3_ext.common.observations import Observations, map_observations
from sb3_ext.common.time_limit import get_episode_limit
from sb3_ext.common.validation import require_count
from sb3_ext.vec_env import adapt_env, find_padding

type EvalEnv = gym.Env | gym.vector.VectorEnv | VecEnv

# The default `max_episode_steps` of an env without a time limit is the length of the training run, within this range.
STEP_LIMIT_RANGE = (2_000, 100_000)
# After this many consecutive padding rows, an env counts as absent, and another one runs its episodes.
MAX_PADDING_STEPS = 2_000


@dataclass
class Episode:
    """One episode of T steps. The arrays are empty unless the transitions were stored."""

    episode_return: float  # in the env's units
    length: int
    terminated: bool  # False if it was truncated
    is_success: bool | None  # the last step's info["is_success"]
    env_index: int
    observations: Observations = field(default_factory=lambda: np.empty(0))  # [T + 1, ...]
    actions: np.ndarray = field(default_factory=lambda: np.empty(0))  # [T, ...], in the env's units
    rewards: np.ndarray = field(default_factory=lambda: np.empty(0))  # [T]


@dataclass
class EvaluationResult:
    """The episodes of one evaluation, and their statistics."""

    episodes: list[Episode]

    @property
    def returns(self) -> list[float]:
        return [episode.episode_return for episode in self.episodes]

    @property
    def lengths(self) -> list[int]:
        return [episode.length for episode in self.episodes]

    @property
    def successes(self) -> list[bool]:
        """Empty if the env reports no `is_success`. Otherwise an episode without it counts as a failure."""
        flags = [episode.is_success for episode in self.episodes]
        return [] if all(flag is None for flag in flags) else [bool(flag) for flag in flags]

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def success_rate(self) -> float | None:
        return float(np.mean(self.successes)) if self.successes else None

    @property
    def vec_step_count(self) -> int:
        """How many steps of the vectorized env the evaluation took."""
        return int(np.bincount([episode.env_index for episode in self.episodes], self.lengths).max())

    def __str__(self) -> str:
        count = f"{len(self.episodes)} episode{'s' * (len(self.episodes) > 1)}"
        success = "" if self.success_rate is None else f", success rate {self.success_rate:.0%}"
        return f"mean return {self.mean_return:.2f} +/- {np.std(self.returns):.2f} over {count}{success}"


def play_episodes(model: BaseAlgorithm, env: EvalEnv, n_episodes: int, **options: Any) -> list[Episode]:
    """Run `n_episodes` episodes, deterministically by default, and return them with their transitions.

    :param options: keyword arguments of `iterate_episodes`
    """
    return list(iterate_episodes(model, env, n_episodes, store_transitions=True, **options))


def evaluate_policy(model: BaseAlgorithm, env: EvalEnv, n_episodes: int | None, **options: Any) -> EvaluationResult:
    """Run `n_episodes` episodes, deterministically by default, and return their statistics.

    :param options: keyword arguments of `iterate_episodes`
    """
    return EvaluationResult(list(iterate_episodes(model, env, n_episodes, **options)))


def iterate_episodes(
    model: BaseAlgorithm,
    env: EvalEnv,
    n_episodes: int | Sequence[int] | None,
    *,
    n_steps: int | None = None,
    deterministic: bool = True,
    max_episode_steps: int | None = None,
    store_transitions: bool = False,
    normalize: bool = True,
    on_step: Callable[[], object] | None = None,
) -> Iterator[Episode]:
    """Reset `env`, run the policy, and yield each episode when it ends.

    :param env: with the wrappers of the training env. The model's `VecNormalize` statistics are copied to it.
    :param n_episodes: a total, which is divided evenly among the envs so that short episodes are not
        over-represented; or a count for each env; or None with `n_steps`
    :param n_steps: stop after this many steps of the vectorized env, and drop the unfinished episodes
    :param deterministic: passed to `model.predict`
    :param max_episode_steps: truncate episodes at this length. By default, only an env without a `TimeLimit` is
        truncated, with a warning, at the length of the training run clipped to `STEP_LIMIT_RANGE`.
    :param store_transitions: fill each episode's `observations`, `actions` and `rewards`
    :param normalize: store observations and rewards as training sees them; if False, as the env gives them
    :param on_step: called before each step; it may raise to abort
    """
    env = wrap_eval_env(model, env)
    remaining = _divide_episodes(n_episodes, n_steps, env.num_envs)
    step_limit = max_episode_steps or (np.inf if n_steps else _get_default_step_limit(model, env))
    # With Atari's wrappers, a lost life is `done` too, and only Monitor knows where the episode ends.
    has_monitor = is_monitored(env)

    with _freeze_normalization(model, env) as normalizer:
        bypass_normalizer = normalizer is not None and not normalize
        if bypass_normalizer:
            if env is not normalizer:
                raise ValueError(
                    f"normalize=False needs VecNormalize as the outermost wrapper, not {type(env).__name__}"
                )
            env = cast(VecNormalize, env).venv
        reward_normalizer = (model.get_vec_normalize_env() or normalizer) if normalize else None
        tracker = _EpisodeTracker(env.num_envs, store_transitions, reward_normalizer)
        # A VecEnv cannot reset one env, so an env that reached `step_limit` waits until all envs are reset.
        is_active = np.zeros(env.num_envs, dtype=bool)
        step_count = 0
        while remaining.any() and step_count != n_steps:
            if not is_active.any():
                observations: Observations = env.reset()
                state = None
                episode_starts = np.ones(env.num_envs, dtype=bool)
                is_active = remaining > 0
                tracker.reset()
            if on_step is not None:
                on_step()
            policy_input = normalizer.normalize_obs(observations) if bypass_normalizer else observations
            actions, state = model.predict(policy_input, state, episode_starts, deterministic)
            tracker.add_inputs(observations, actions)
            observations, rewards, dones, infos = env.step(actions)
            step_count += 1
            if normalizer is not None and not bypass_normalizer:
                rewards = normalizer.get_original_reward()
            is_transition = ~find_padding(infos)
            tracker.add_rewards(rewards, is_transition)
            episode_starts = dones | (episode_starts & ~is_transition)

            for index in np.flatnonzero(is_active & (dones | (tracker.lengths >= step_limit))).tolist():
                info = infos[index]
                if dones[index] and ("episode" in info or not has_monitor):
                    terminated = not info.get("TimeLimit.truncated", False)
                    yield tracker.finish_episode(index, info, terminated, info.get("terminal_observation"))
                elif tracker.lengths[index] >= step_limit:
                    if max_episode_steps is None:
                        _warn_of_truncation(int(step_limit))
                    is_active[index] = False
                    yield tracker.finish_episode(index, info, False, select_row(observations, index))
                else:
                    continue
                remaining[index] -= 1
                is_active[index] &= remaining[index] > 0

            is_absent = tracker.padding_counts >= MAX_PADDING_STEPS
            if n_steps is None and remaining[is_absent].any():
                remaining = _reassign_episodes(remaining, is_absent)
                is_active &= ~is_absent


def wrap_eval_env(model: BaseAlgorithm, env: EvalEnv) -> VecEnv:
    """Return `env` as a `VecEnv` with the normalization and the image layout of the model's training env."""
    env = adapt_env(env)
    if not isinstance(env, VecEnv):
        single_env = env
        env = DummyVecEnv([lambda: single_env])
    training_normalizer = model.get_vec_normalize_env()
    if training_normalizer is not None and not is_vecenv_wrapped(env, VecNormalize):
        env = VecNormalize(
            env,
            training=False,
            norm_obs=training_normalizer.norm_obs,
            clip_obs=training_normalizer.clip_obs,
            epsilon=training_normalizer.epsilon,
            norm_obs_keys=training_normalizer.norm_obs_keys,
        )
    if isinstance(model.get_env(), VecTransposeImage) and not is_vecenv_wrapped(env, VecTransposeImage):
        env = VecTransposeImage(env)
    return env


def is_monitored(env: VecEnv) -> bool:
    """Return whether `env` reports each finished episode in `info["episode"]`."""
    return is_vecenv_wrapped(env, VecMonitor) or env.env_is_wrapped(Monitor)[0]


def select_row(observations: Observations, index: int) -> Observations:
    """Copy one env's observation from a batch."""
    return map_observations(lambda values: np.array(values[index]), observations)


def stack_observations(observations: Sequence[Observations]) -> Observations:
    """Stack single observations along a new first axis."""
    return map_observations(lambda *rows: np.stack(rows), *observations)


class _EpisodeTracker:
    """The unfinished episode of each env."""

    def __init__(self, env_count: int, store_transitions: bool, reward_normalizer: VecNormalize | None):
        self.env_count = env_count
        self.store_transitions = store_transitions
        self.reward_normalizer = reward_normalizer
        self.padding_counts = np.zeros(env_count, dtype=int)
        self.reset()

    def reset(self) -> None:
        self.returns = np.zeros(self.env_count)
        self.lengths = np.zeros(self.env_count, dtype=int)
        self.transitions: list[list[tuple[Observations, np.ndarray, float]]] = [[] for _ in range(self.env_count)]

    def add_inputs(self, observations: Observations, actions: np.ndarray) -> None:
        if self.store_transitions:  # copied before the step, in which an env may overwrite its arrays
            self.inputs = [(select_row(observations, index), np.array(row)) for index, row in enumerate(actions)]

    def add_rewards(self, rewards: np.ndarray, is_transition: np.ndarray) -> None:
        self.returns += np.where(is_transition, rewards, 0)
        self.lengths += is_transition
        self.padding_counts = np.where(is_transition, 0, self.padding_counts + 1)
        if self.store_transitions:
            for index in np.flatnonzero(is_transition):
                self.transitions[index].append((*self.inputs[index], float(rewards[index])))

    def finish_episode(
        self, index: int, info: dict[str, Any], terminated: bool, final_observation: Observations
    ) -> Episode:
        statistics = info.get("episode", {"r": self.returns[index], "l": self.lengths[index]})
        is_success = None if info.get("is_success") is None else bool(info["is_success"])
        episode = Episode(float(statistics["r"]), int(statistics["l"]), terminated, is_success, index)
        if self.store_transitions:
            observations, actions, rewards = zip(*self.transitions[index], strict=True)
            episode.observations = stack_observations([*observations, final_observation])
            episode.actions = np.stack(actions)
            episode.rewards = np.array(rewards)
            if self.reward_normalizer is not None:
                episode.rewards = self.reward_normalizer.normalize_reward(episode.rewards)
        self.returns[index] = 0
        self.lengths[index] = 0
        self.transitions[index] = []
        return episode


def _divide_episodes(n_episodes: int | Sequence[int] | None, n_steps: int | None, env_count: int) -> np.ndarray:
    if n_steps is not None or n_episodes is None:
        require_count(n_steps, "n_steps")
    if n_episodes is None:
        return np.full(env_count, n_steps)
    if isinstance(n_episodes, Sequence):
        return np.array(n_episodes)
    require_count(n_episodes, "n_episodes")
    return (n_episodes + np.arange(env_count)[::-1]) // env_count


def _reassign_episodes(remaining: np.ndarray, is_absent: np.ndarray) -> np.ndarray:
    if is_absent.all():
        raise ValueError(f"no env gave a transition in {MAX_PADDING_STEPS} steps: all rows have info['is_padding']")
    reassigned = np.where(is_absent, 0, remaining)
    reassigned[~is_absent] += _divide_episodes(int(remaining[is_absent].sum()), None, int(np.sum(~is_absent)))
    return reassigned


def _get_default_step_limit(model: BaseAlgorithm, env: VecEnv) -> float:
    return np.inf if get_episode_limit(env) else np.clip(model._total_timesteps, *STEP_LIMIT_RANGE)


def _warn_of_truncation(step_limit: int) -> None:
    warnings.warn(
        f"an evaluation episode was truncated after {step_limit} steps because the env has no time limit: "
        "set one with max_episode_steps in env_kwargs or gym.make",
        stacklevel=3,
    )


@contextmanager
def _freeze_normalization(model: BaseAlgorithm, env: VecEnv) -> Iterator[Any]:
    """Yield the env's `VecNormalize`, if any, with the model's statistics and without updates to them."""
    normalizer = unwrap_vec_normalize(env)
    if normalizer is None:
        yield None
        return
    # SB3's sync_envs_normalization needs both envs to have the same stack of wrappers.
    source = model.get_vec_normalize_env()
    if source is not None and source is not normalizer and source.norm_obs:
        normalizer.obs_rms = deepcopy(source.obs_rms)
    was_training = normalizer.training
    normalizer.training = False
    try:
        yield normalizer
    finally:
        normalizer.training = was_training
