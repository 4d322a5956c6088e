"""Hindsight experience replay (Andrychowicz et al. 2017) that combines with every option of `ReplayBuffer`."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her.goal_selection_strategy import KEY_TO_GOAL_STRATEGY, GoalSelectionStrategy

from sb3_ext.common.validation import require_count, require_fraction
from sb3_ext.replay.buffer import DEFAULT_BETA, DEFAULT_RECENCY_WINDOW, ReplayBuffer
from sb3_ext.replay.codec import Field
from sb3_ext.replay.goal_env import GoalEnvAdapter, find_goal_keys
from sb3_ext.replay.goal_evidence import GoalEvidence
from sb3_ext.replay.integrity import require_array, require_valid
from sb3_ext.replay.relabeler import Relabeler
from sb3_ext.replay.relabeling import choose_goal_offsets, has_moved, is_inside_box, jitter_goals
from sb3_ext.replay.storage import EncodedSteps, NStepSegments, Storage, Transitions

# Candidate goals for each transition, by `goal_filter`.
CANDIDATE_COUNTS = {False: 1, True: 8, "auto": 4}
# `goal_jitter="auto"` in units of the env's success radius. More than 1 gives near misses as well as successes.
AUTO_JITTER_RADII = 1.5
# `movement_fraction` takes its rows from this many candidates for each row of a batch...
MOVEMENT_CANDIDATES_PER_ROW = 7
# ...whose achieved goal then moves by more than this many success radii.
MIN_MOVEMENT_RADII = 0.4
# New steps are annotated in batches of this many `add` calls, or sooner if an episode ends or the buffer is small.
ANNOTATION_INTERVAL = 32
ANNOTATION_CHUNK_SIZE = 10_000
_SB3_INFO_KEYS = {"terminal_observation", "episode", "TimeLimit.truncated"}
_PLAIN_TYPES = (bool, int, float, str, np.generic, np.ndarray)

type GoalFilter = bool | Literal["auto"]
type GoalJitter = float | Literal["auto"]


# This does not subclass SB3's HerReplayBuffer, with which SB3 refuses to load a model without an env.
class HerReplayBuffer(ReplayBuffer):
    """A drop-in replacement for SB3's `HerReplayBuffer`, with its arguments and those of `sb3_ext.ReplayBuffer`.

    :param env: The goal env. In an algorithm, the buffer uses the algorithm's current env.
    :param goal_filter: True relabels only with goals that lie in the bounding box of the env's goals and are not
        already reached. "auto" also skips goals that need no action, but only prefers those in the box.
    :param goal_jitter: Moves each hindsight goal to a random point within this distance, before the filter. "auto" is
        1.5 times the distance within which the env counts a goal as reached, and 0 for a dense reward.
    :param goal_ends_episode: Whether reaching a goal terminates an episode. None takes that from the env's
        `compute_terminated`, or else from the stored episodes.
    :param movement_fraction: Up to this fraction of a batch comes from steps after which the achieved goal moves. Such
        steps are rare where the goal is an object's position, and they are the only ones that show how to reach one.
    """

    _SETTINGS = (
        *ReplayBuffer._SETTINGS, "n_sampled_goal", "her_ratio", "copy_info_dict", "goal_filter", "goal_jitter",
        "goal_ends_episode",
    )  # fmt: skip
    _DERIVED_ATTRIBUTES = (
        *ReplayBuffer._DERIVED_ATTRIBUTES, "goal_selection_strategy", "env", "_goal_fields", "_relabeler", "_evidence",
        "_success_radii", "_pending_slots", "_relabeled_fraction", "movement_fraction",
    )  # fmt: skip
    env: VecEnv | None
    _goal_fields: tuple[Field, Field] | None  # achieved and desired
    _relabeler: Relabeler | None
    _success_radii: np.ndarray | None

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        env: VecEnv | None = None,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        n_steps: int = 1,
        gamma: float | None = None,
        alpha: float = 0.0,
        beta: float | Schedule = DEFAULT_BETA,
        goal_filter: bool | Literal["auto"] = False,
        goal_jitter: float | Literal["auto"] = 0.0,
        goal_ends_episode: bool | None = None,
        *,
        recency_fraction: float = 0.0,
        recency_window: int = DEFAULT_RECENCY_WINDOW,
        movement_fraction: float = 0.0,
    ) -> None:
        require_fraction(movement_fraction, "movement_fraction")
        require_count(n_sampled_goal, "n_sampled_goal", minimum=0)
        strategy = KEY_TO_GOAL_STRATEGY.get(str(goal_selection_strategy).lower(), goal_selection_strategy)
        if not isinstance(strategy, GoalSelectionStrategy):
            raise ValueError(f"goal_selection_strategy must be one of {list(KEY_TO_GOAL_STRATEGY)}, not {strategy!r}")
        if goal_filter not in (True, False, "auto"):
            raise ValueError(f'goal_filter must be True, False or "auto", not {goal_filter!r}')
        if goal_jitter != "auto" and (isinstance(goal_jitter, str) or not 0 <= goal_jitter < math.inf):
            raise ValueError(f'goal_jitter must be a distance of at least 0 or "auto", not {goal_jitter!r}')
        self.n_sampled_goal = n_sampled_goal
        self.her_ratio = n_sampled_goal / (n_sampled_goal + 1)
        self.goal_selection_strategy = strategy
        self.copy_info_dict = copy_info_dict
        self.goal_filter = goal_filter
        self.goal_jitter = goal_jitter
        self.goal_ends_episode = goal_ends_episode
        self.movement_fraction = movement_fraction
        self._evidence = GoalEvidence()
        super().__init__(
            buffer_size, observation_space, action_space, device, n_envs, optimize_memory_usage,
            handle_timeout_termination, n_steps, gamma, alpha, beta, recency_fraction=recency_fraction,
            recency_window=recency_window,
        )  # fmt: skip
        algorithm = None if self._algorithm is None else self._algorithm()
        if env is None and algorithm is not None:
            env = algorithm.env
        if env is not None:
            self.set_env(env)

    def set_env(self, env: VecEnv) -> None:
        """Compute rewards with `env` from now on."""
        achieved_key, desired_key = find_goal_keys(env, self.observation_space)
        desired_field = self._codec.get_field(desired_key)
        if self.goal_jitter not in (0, "auto") and desired_field.dtype.kind != "f":
            raise ValueError(f"goal_jitter={self.goal_jitter} needs floating-point goals, not {desired_field.dtype}")
        self.env = env
        self._goal_fields = (self._codec.get_field(achieved_key), desired_field)
        self._relabeler = None
        self._success_radii = None

    def reset(self) -> None:
        """Delete the collected transitions. Demonstrations stay."""
        super().reset()
        self._pending_slots: list[np.ndarray] = []

    def truncate_last_trajectory(self) -> None:
        """SB3's name for `cut`."""
        self.cut()

    def statistics(self) -> dict[str, float]:
        """Return metrics for the logger."""
        return {**super().statistics(), "replay/relabelled_share": self._relabeled_fraction}

    def sample_goals(
        self, n: int, goal_filter: GoalFilter | None = None, goal_jitter: GoalJitter | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the env's goals for `n` stored steps, and the hindsight goals for them that pass the filter.

        :param n: Number of steps.
        :param goal_filter: Overrides the buffer's setting.
        :param goal_jitter: Overrides the buffer's setting.
        """
        self._require_transitions()
        slots = self._storage.sample_slots(n)
        self._annotate_pending_steps()
        goal_filter = self.goal_filter if goal_filter is None else goal_filter
        goal_jitter = self.goal_jitter if goal_jitter is None else goal_jitter
        _, goals = self._sample_hindsight_goals(self._storage, slots, goal_filter, goal_jitter)
        return self._get_relabeler(self._storage).desired_field.decode(self._storage.observations[slots]), goals

    def _derive_attributes(self) -> None:
        super()._derive_attributes()
        self.env = None
        self._goal_fields = None
        self._relabeler = None
        self._success_radii = None
        self._relabeled_fraction = 0.0

    def _get_contents(self) -> dict[str, Any]:
        return {
            **super()._get_contents(),
            "goal_selection_strategy": self.goal_selection_strategy.name.lower(),
            "movement_fraction": self.movement_fraction,
            "pending_slots": np.concatenate([np.zeros(0, np.int64), *self._pending_slots]),
            "evidence": asdict(self._evidence),
        }

    def _set_contents(self, contents: dict[str, Any]) -> None:
        super()._set_contents(contents)
        self.goal_selection_strategy = KEY_TO_GOAL_STRATEGY[contents["goal_selection_strategy"]]
        self.movement_fraction = contents.get("movement_fraction", 0.0)
        require_fraction(self.movement_fraction, "movement_fraction")
        pending_slots = require_array(contents, "pending_slots", (None,), np.int64)
        require_valid(self._storage.is_written(pending_slots), "pending_slots")
        self._pending_slots = [pending_slots] if len(pending_slots) else []
        self._evidence = GoalEvidence(**contents["evidence"] or {})

    def _get_slot_bytes(self) -> int:
        return super()._get_slot_bytes() + 8

    def _make_storage(self, capacity: int, stream_count: int) -> Storage:
        storage = super()._make_storage(capacity, stream_count)
        for name in ("goal_rewards", "termination_gaps"):
            storage.slot_columns[name] = np.zeros(capacity * stream_count, np.float32)
        # The info of an episode's last step distinguishes a penalty from a missed goal, so it is always stored.
        storage.episode_columns["final_infos"] = np.zeros(0, object)
        return storage

    def _follow_algorithm_env(self) -> None:
        algorithm = self._get_algorithm()
        if algorithm is not None and algorithm.env is not None and algorithm.env is not self.env:
            self.set_env(algorithm.env)

    def _get_relabeler(self, storage: Storage, info: dict[str, Any] | None = None) -> Relabeler:
        """Return the relabeler for the current env, which is probed with the first step of `storage` and `info`."""
        self._follow_algorithm_env()
        if self._relabeler is None:
            if self.env is None or self._goal_fields is None:
                raise ValueError("this HerReplayBuffer needs an env to compute rewards: call set_env(env)")
            slot = storage.write_counts.argmax(keepdims=True)
            if info is None:
                info = storage.slot_columns["infos"][slot[0]] if "infos" in storage.slot_columns else {}
            goal = self._goal_fields[0].decode(storage.observations[slot])[0]
            adapter = GoalEnvAdapter(self.env, goal, info, self.copy_info_dict)
            self._relabeler = Relabeler(adapter, *self._goal_fields, self._evidence)
        return self._relabeler

    def _append(self, storage: Storage, steps: EncodedSteps, infos: Sequence[dict[str, Any]]) -> None:
        is_first = storage.max_write_count == 0
        slots = storage.append(steps)
        storage.slot_columns["goal_rewards"][slots] = np.nan
        self._follow_algorithm_env()
        if is_first and self.env is not None:
            self.copy_info_dict |= self._get_relabeler(storage, infos[0]).adapter.requires_info
        if is_first and self.copy_info_dict:
            storage.slot_columns["infos"] = np.zeros(len(storage.rewards), object)
        if "infos" in storage.slot_columns:
            storage.slot_columns["infos"][slots] = [dict(info) for info in infos]
        done_rows = steps.done_types.nonzero()[0].tolist()
        for row in done_rows:
            storage.episode_columns["final_infos"][storage.episode_indices[slots[row]]] = {
                key: value
                for key, value in infos[row].items()
                if key not in _SB3_INFO_KEYS and isinstance(value, _PLAIN_TYPES)
            }
        if storage is not self._storage:  # demonstrations
            self._get_relabeler(storage).annotate_steps(storage, slots)
            return
        self._pending_slots.append(slots)
        if self.env is not None and (done_rows or len(self._pending_slots) >= ANNOTATION_INTERVAL):
            self._annotate_pending_steps()

    def _annotate_pending_steps(self) -> None:
        if not self._pending_slots:
            return
        relabeler = self._get_relabeler(self._storage)
        slots = np.concatenate(self._pending_slots)
        for start in range(0, len(slots), ANNOTATION_CHUNK_SIZE):
            relabeler.annotate_steps(self._storage, slots[start : start + ANNOTATION_CHUNK_SIZE])
        self._pending_slots = []

    def _sample_slots(self, storage: Storage, count: int) -> tuple[np.ndarray, np.ndarray | None]:
        if self.movement_fraction == 0:
            return super()._sample_slots(storage, count)
        slots, ratios = super()._sample_slots(storage, (1 + MOVEMENT_CANDIDATES_PER_ROW) * count)
        candidates = slots[count:]
        relabeler = self._get_relabeler(storage)
        final_slots = storage.shift_slots(candidates, storage.count_episode_steps(candidates)[1])
        is_moving = has_moved(
            relabeler.get_achieved_goals(storage, candidates),
            relabeler.get_next_achieved_goals(storage, final_slots),
            MIN_MOVEMENT_RADII * self._get_success_radii(storage),
        )
        moving_rows = count + np.flatnonzero(is_moving)[: int(self.movement_fraction * count)]
        rows = np.concatenate([moving_rows, np.arange(len(moving_rows), count)])
        return slots[rows], None if ratios is None else ratios[rows]

    def _gather(self, storage: Storage, slots: np.ndarray, env: VecNormalize | None) -> Transitions:
        # Steps without annotations keep the env's goal, so they must be a small fraction of the buffer.
        if sum(map(len, self._pending_slots)) * ANNOTATION_INTERVAL * 4 >= self._storage.used_slot_count:
            self._annotate_pending_steps()
        relabeler = self._get_relabeler(storage)
        segments = storage.get_segments(slots, self.n_steps)
        # The slots are in random order, except that those of `movement_fraction` come first, and so get new goals.
        offered_slots = slots[: int(self.her_ratio * len(slots))]
        rows, goals = self._sample_hindsight_goals(storage, offered_slots, self.goal_filter, self.goal_jitter)
        keeps_goal = np.ones(0, bool)
        if len(rows):
            selected = NStepSegments(*(column.take(rows, axis=0) for column in segments))
            relabeled, keeps_goal = relabeler.relabel(storage, selected, goals, self.goal_ends_episode)
            is_valid = relabeled.lengths > 0
            rows, goals, keeps_goal = rows[is_valid], goals[is_valid], keeps_goal[is_valid]
            for column, relabeled_column in zip(segments[1:], relabeled[1:], strict=True):
                column[rows] = relabeled_column[is_valid]
        transitions = self._gather_segments(storage, segments, env)
        field = relabeler.desired_field
        encoded_goals = field.encode(goals)
        transitions.observations[rows, field.start : field.stop] = encoded_goals
        transitions.next_observations[rows[keeps_goal], field.start : field.stop] = encoded_goals[keeps_goal]
        if storage is self._storage:
            self._relabeled_fraction = len(rows) / max(len(slots), 1)
        return transitions

    def _sample_hindsight_goals(
        self, storage: Storage, slots: np.ndarray, goal_filter: GoalFilter, goal_jitter: GoalJitter
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of `slots` that get a new goal, and those goals."""
        relabeler = self._get_relabeler(storage)
        count = CANDIDATE_COUNTS[goal_filter]
        before, after = storage.count_episode_steps(slots)
        fractions = np.random.random(len(slots) * count)
        strategy = self.goal_selection_strategy.name.lower()
        offsets = choose_goal_offsets(strategy, before.repeat(count), after.repeat(count), fractions)
        goals = relabeler.get_next_achieved_goals(storage, storage.shift_slots(slots.repeat(count), offsets))
        goals = goals.astype(relabeler.desired_field.dtype, copy=False)
        radii = self._get_jitter_radii(storage, goal_jitter)
        if dimension_count := np.count_nonzero(radii):
            goals = jitter_goals(goals, radii, np.random.standard_normal((len(goals), dimension_count + 2)))
        if not goal_filter or len(slots) == 0:
            return np.arange(len(slots)), goals

        low, high = self._evidence.goal_low, self._evidence.goal_high
        start_slots = slots
        if goal_filter == "auto":
            # A coordinate that is constant in the env's goals varies slightly in achieved ones.
            tolerance = self._get_success_radii(storage) * (low == high)
            low, high = low - tolerance, high + tolerance
            if not relabeler.goals_end_episodes(self.goal_ends_episode):
                # Staying at a goal is part of a continuing task, so only a goal that was reached all along is trivial.
                start_slots = storage.shift_slots(slots, -before)
        starts = relabeler.get_achieved_goals(storage, start_slots).repeat(count, axis=0)
        is_trivial = relabeler.is_reached(starts, goals, relabeler.get_infos(storage, start_slots).repeat(count))
        scores = ~is_trivial * (is_inside_box(goals, low, high) + int(goal_filter == "auto"))
        best = np.arange(0, len(goals), count) + scores.reshape(len(slots), count).argmax(axis=1)
        rows = scores[best].nonzero()[0]
        return rows, goals[best[rows]]

    def _get_jitter_radii(self, storage: Storage, goal_jitter: GoalJitter) -> np.ndarray:
        if goal_jitter != "auto":
            return np.full(self._get_relabeler(storage).desired_field.shape, float(goal_jitter))
        # A coordinate that is constant in the env's goals, such as the height of a table, stays as it is.
        is_variable = self._evidence.goal_high > self._evidence.goal_low
        return AUTO_JITTER_RADII * self._get_success_radii(storage) * is_variable

    def _get_success_radii(self, storage: Storage) -> np.ndarray:
        if self._success_radii is None:
            relabeler = self._get_relabeler(storage)
            slot = storage.write_counts.argmax(keepdims=True)
            goal = relabeler.get_achieved_goals(storage, slot)[0].astype(relabeler.desired_field.dtype)
            self._success_radii = relabeler.adapter.measure_success_radii(goal, relabeler.get_infos(storage, slot)[0])
        return self._success_radii
