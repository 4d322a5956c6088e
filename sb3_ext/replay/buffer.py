"""SB3's replay buffer interface, with n-step returns, prioritized replay, recency weights and demonstrations."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.common.observations import Observations, map_observations
from sb3_ext.common.validation import require_count, require_fraction
from sb3_ext.replay.base import BaseReplayBuffer
from sb3_ext.replay.caller import find_calling_algorithm
from sb3_ext.replay.demonstrations import DEFAULT_DEMONSTRATION_RATIO, DemonstrationSource, read_demonstrations
from sb3_ext.replay.integrity import require_valid, validate_storage_state
from sb3_ext.replay.memory import require_memory
from sb3_ext.replay.protocols import Samples, WeightedSamples
from sb3_ext.replay.storage import NOT_DONE, TRUNCATED, EncodedSteps, NStepSegments, Storage, Transitions

DEFAULT_BETA = 0.4
DEFAULT_RECENCY_WINDOW = 30_000
# With priorities, this many recent candidates are sampled for each recent row, and then resampled by priority.
CANDIDATES_PER_RECENT_ROW = 8
# Finished episodes needed to estimate the memory of all final observations.
MIN_EPISODES_FOR_ESTIMATE = 32


class ReplayBuffer(BaseReplayBuffer):
    """A drop-in replacement for SB3's `ReplayBuffer` and `DictReplayBuffer`, whose arguments it takes.

    Every observation is stored once, regardless of `optimize_memory_usage`.

    :param n_steps: Rewards in a return. A segment stops early at the end of its episode and at the newest step.
    :param gamma: The discount factor for `n_steps > 1`. None takes the algorithm's.
    :param alpha: The exponent of prioritized experience replay, from 0 (uniform) to 1.
    :param beta: The exponent of its importance-sampling weights, from 0 to 1, or a schedule.
    :param recency_fraction: Probability that a row of a batch is sampled from the newest transitions.
    :param recency_window: Number of those transitions, summed over envs. Their weight falls linearly with age.
    """

    _SETTINGS = (
        *BaseReplayBuffer._SETTINGS, "n_steps", "gamma", "alpha", "beta", "recency_fraction", "recency_window",
        "demonstration_ratio",
    )  # fmt: skip
    _DERIVED_ATTRIBUTES = (*BaseReplayBuffer._DERIVED_ATTRIBUTES, "_storage", "_demonstrations")

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float | None = None,
        alpha: float = 0.0,
        beta: float | Schedule = DEFAULT_BETA,
        *,
        recency_fraction: float = 0.0,
        recency_window: int = DEFAULT_RECENCY_WINDOW,
    ) -> None:
        require_fraction(alpha, "alpha")
        if not callable(beta):
            require_fraction(beta, "beta")
        if alpha == 0 and beta != DEFAULT_BETA:
            raise ValueError("beta has no effect without prioritized replay: set alpha as well (0.6 is usual)")
        require_fraction(recency_fraction, "recency_fraction")
        require_count(recency_window, "recency_window")
        if recency_fraction == 0 and recency_window != DEFAULT_RECENCY_WINDOW:
            raise ValueError("recency_window has no effect with recency_fraction=0: set recency_fraction as well")
        self.alpha = alpha
        self.beta = beta
        self.recency_fraction = recency_fraction
        self.recency_window = recency_window
        self.demonstration_ratio = 0.0
        self._demonstrations: Storage | None = None
        super().__init__(
            buffer_size, observation_space, action_space, device, n_envs, optimize_memory_usage,
            handle_timeout_termination,
        )  # fmt: skip
        self.set_returns(n_steps, gamma)
        self.reset()

    def set_returns(self, n_steps: int, gamma: float | None) -> None:
        """Change the returns that are sampled. The stored steps do not depend on them."""
        require_count(n_steps, "n_steps")
        if gamma is not None:
            require_fraction(gamma, "gamma")
        elif n_steps > 1 and self._algorithm is None:
            raise ValueError(f"n_steps={n_steps} needs the discount factor: pass gamma as well")
        self.n_steps = n_steps
        self.gamma = gamma

    def reset(self) -> None:
        """Delete the collected transitions. Demonstrations stay."""
        super().reset()
        self._storage = self._make_storage(self._choose_capacity(1), self.n_envs)

    def add(  # type: ignore[override]
        self,
        obs: Observations,
        next_obs: Observations,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: Sequence[dict[str, Any]],
        streams: np.ndarray | None = None,
    ) -> None:
        """Store one step of every env. The other arguments are SB3's, so Box actions are scaled to [-1, 1].

        :param streams: The env index of each row, to store steps of only some envs. An index may repeat, with its
            steps in order.
        """
        max_new_steps = 1 if streams is None else len(streams)
        streams = self._all_streams if streams is None else self._validate_streams(streams)
        steps, infos, dropped_streams = self._encode_steps(obs, next_obs, action, reward, done, infos, streams)
        if len(steps.streams):
            self._reserve_memory(max_new_steps, len(steps.streams))
            self._append(self._storage, steps, infos)
        if dropped_streams is not None:
            self.cut(dropped_streams)
        self._update_position()

    def load_demonstrations(
        self, source: DemonstrationSource, demonstration_ratio: float = DEFAULT_DEMONSTRATION_RATIO
    ) -> None:
        """Add episodes that are never evicted. `ReplayLearner.load_demonstrations` describes the arguments."""
        if not 0 < demonstration_ratio <= 1:
            raise ValueError(f"demonstration_ratio must be in (0, 1], not {demonstration_ratio}")
        batches = []
        for episode in read_demonstrations(source, self.observation_space, self.action_space):
            batches.append(self._encode_steps(*episode, np.zeros(len(episode.rewards), np.int64))[:2])
        capacity = sum(len(steps.streams) for steps, _ in batches)
        require_memory(capacity, self._get_slot_bytes())
        if self._demonstrations is None:
            storage = self._make_storage(capacity, stream_count=1)
        else:
            previous = self._demonstrations
            storage = Storage.from_state_dict(previous.state_dict(), previous.capacity + capacity)
        for steps, infos in batches:
            self._append(storage, steps, infos)
        self._demonstrations = storage
        self.demonstration_ratio = demonstration_ratio

    def size(self) -> int:
        """Return the number of stored steps of the env that has most, without demonstrations."""
        # `pos` and `full` are public attributes that callers can overwrite, and the kernels do not check bounds.
        return self._storage.used_slot_count // self.n_envs

    def cut(self, streams: np.ndarray | None = None) -> None:
        """Truncate the episodes in progress, so that later steps never continue them.

        :param streams: Env indices; None means all.
        """
        self._storage.open_episodes[slice(None) if streams is None else self._validate_streams(streams)] = -1

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Samples:
        """Return a batch for an algorithm that does not report its errors, such as SB3's."""
        if self.alpha > 0:
            raise ValueError(
                "prioritized replay (alpha > 0) needs an algorithm that reports its TD errors: use D4PG, QLearning or "
                "SARSA, or set alpha=0"
            )
        if self._get_algorithm() is None:  # the buffer may have been assigned to `model.replay_buffer`
            self.set_algorithm(find_calling_algorithm(max_depth=2))
        algorithm = self._get_algorithm()
        if algorithm is not None and self.n_steps > 1 and self.gamma not in (None, algorithm.gamma):
            raise ValueError(
                f"the model has gamma={algorithm.gamma}, but its replay buffer has gamma={self.gamma}: remove gamma "
                "from replay_buffer_kwargs, or call replay_buffer.set_returns(n_steps, None), to use the model's"
            )
        return self.draw(batch_size, env).samples

    def sample_uniform(self, batch_size: int, env: VecNormalize | None = None) -> Samples:
        """Return a batch that ignores priorities and recency weights, for diagnostics and normalization."""
        parts = [
            self._gather(storage, storage.sample_slots(count), env) for storage, count in self._split_batch(batch_size)
        ]
        return self._to_samples(_concatenate_transitions(parts), env)

    def draw(
        self,
        batch_size: int,
        env: VecNormalize | None = None,
        progress_remaining: float = 1.0,
        with_next_actions: bool = False,
    ) -> WeightedSamples:
        """Return a training batch. With prioritized replay, pass its errors to `update_priorities`.

        :param batch_size: Number of rows.
        :param env: Normalizes observations and rewards.
        :param progress_remaining: The argument of a `beta` schedule, from 1 to 0.
        :param with_next_actions: Also return the action taken at each next observation.
        """
        beta = self.beta(max(progress_remaining, 0.0)) if callable(self.beta) else self.beta
        parts = [
            self._draw_from(storage, count, beta, env, with_next_actions)
            for storage, count in self._split_batch(batch_size)
        ]
        transitions = _concatenate_transitions([transitions for transitions, _ in parts])
        arrays = parts[0][1]
        for _, other_arrays in parts[1:]:
            arrays = {name: np.concatenate([array, other_arrays[name]]) for name, array in arrays.items()}
        if self._demonstrations is not None:
            arrays["is_demonstration"] = arrays["slots"] >= self._first_demonstration_slot
        slots = arrays.pop("slots")
        tensors = {name: self._to_tensor(array) for name, array in arrays.items()}
        return WeightedSamples(self._to_samples(transitions, env), slots=slots, **tensors)

    def update_priorities(self, slots: np.ndarray, errors: np.ndarray) -> None:
        """Set the priorities of sampled transitions.

        :param slots: `WeightedSamples.slots`.
        :param errors: One TD error for each slot.
        """
        if self._storage.sum_tree is None:
            raise ValueError("this replay buffer has no priorities: construct it with alpha > 0")
        slots = np.ascontiguousarray(slots, np.int64)
        errors = np.reshape(errors, len(slots))
        updates = [(self._storage, slots, errors)]
        if self._demonstrations is not None:
            mask = slots >= self._first_demonstration_slot
            updates = [
                (self._storage, slots[~mask], errors[~mask]),
                (self._demonstrations, slots[mask] - self._first_demonstration_slot, errors[mask]),
            ]
        for storage, storage_slots, storage_errors in updates:
            if not storage.is_written(storage_slots).all():
                raise ValueError("slots must come from draw()")
            assert storage.sum_tree is not None
            storage.sum_tree.update_priorities(storage_slots, storage_errors)

    def statistics(self) -> dict[str, float]:
        """Return metrics for the logger."""
        metrics: dict[str, float] = {"replay/transitions": self._storage.count_transitions()}
        if self._demonstrations is not None:
            metrics["replay/demonstration_transitions"] = self._demonstrations.count_transitions()
        return metrics

    # SB3's arrays [step, env, ...], as read-only copies of the part in use.
    observations = property(lambda self: self._copy_observations("observations"))
    next_observations = property(lambda self: self._copy_observations("next_observations"))
    actions = property(lambda self: self._arrange_by_env(self._storage.actions[self._list_slots()]))
    rewards = property(lambda self: self._arrange_by_env(self._storage.rewards[self._list_slots()]))
    timeouts = property(lambda self: self._arrange_by_env((self._copy_done_types() == TRUNCATED).astype(np.float32)))

    @property
    def dones(self) -> np.ndarray:  # type: ignore[override]
        dones = self._arrange_by_env((self._copy_done_types() != NOT_DONE).astype(np.float32))
        # With `optimize_memory_usage` a second learn() writes a done flag. The storage detects that reset by itself.
        return dones.copy() if self.optimize_memory_usage else dones

    @property
    def _first_demonstration_slot(self) -> int:
        return self.buffer_size * self.n_envs

    def _make_storage(self, capacity: int, stream_count: int) -> Storage:
        return Storage(capacity, stream_count, self._codec.row_bytes, self.action_dim, self._action_dtype, self.alpha)

    def _append(self, storage: Storage, steps: EncodedSteps, infos: Sequence[dict[str, Any]]) -> None:
        storage.append(steps)

    def _get_slot_bytes(self) -> int:
        action_bytes = self.action_dim * self._action_dtype.itemsize
        # The reward and the episode index take 8 bytes, and the sum tree just under 10.
        return self._codec.row_bytes + action_bytes + 8 + (10 if self.alpha > 0 else 0)

    def _reserve_memory(self, max_new_steps: int, row_count: int) -> None:
        storage = self._storage
        step_count = storage.max_write_count + max_new_steps
        if storage.capacity < min(step_count, self.buffer_size):
            self._storage = Storage.from_state_dict(storage.state_dict(), self._choose_larger_capacity(step_count))
        if storage.free_episode_count >= row_count:
            return
        # The episode table is about to grow. Each episode stores one more observation, which can double the memory.
        finished_count = len(storage.episodes) - storage.free_episode_count - self.n_envs
        if finished_count >= MIN_EPISODES_FOR_ESTIMATE:
            transition_count = storage.count_transitions()
            episode_bytes = self._codec.row_bytes * finished_count // transition_count
            remaining_count = self._plan_capacity(step_count) * self.n_envs - transition_count
            require_memory(remaining_count, self._get_slot_bytes() + episode_bytes)

    def _update_position(self) -> None:
        self.pos = self._storage.max_write_count % self.buffer_size
        self.full = self._storage.max_write_count >= self.buffer_size

    def _split_batch(self, batch_size: int) -> list[tuple[Storage, int]]:
        """Return how many rows to sample from the collected transitions and from the demonstrations."""
        if self._demonstrations is None:
            self._require_transitions()
            return [(self._storage, batch_size)]
        # Stochastic rounding keeps the ratio exact on average for any batch size.
        count = int(self.demonstration_ratio * batch_size + np.random.random())
        if count == batch_size or self._storage.max_write_count == 0:
            return [(self._demonstrations, batch_size)]
        return [(self._storage, batch_size - count), (self._demonstrations, count)][: 2 if count else 1]

    def _draw_from(
        self, storage: Storage, count: int, beta: float, env: VecNormalize | None, with_next_actions: bool
    ) -> tuple[Transitions, dict[str, np.ndarray]]:
        """Return `count` transitions, and the other fields of `WeightedSamples` as arrays."""
        is_demonstrations = storage is self._demonstrations
        slots, ratios = self._sample_slots(storage, count)
        arrays = {} if ratios is None else {"weights": (ratios.min() / ratios).astype(np.float32) ** beta}
        arrays["slots"] = slots + self._first_demonstration_slot if is_demonstrations else slots
        transitions = self._gather(storage, slots, env)
        if with_next_actions:
            has_next_action = storage.count_episode_steps(transitions.last_slots)[1] > 0
            arrays["next_actions"] = storage.actions[storage.shift_slots(transitions.last_slots, has_next_action)]
            arrays["has_next_action"] = has_next_action
        return transitions, arrays

    def _sample_slots(self, storage: Storage, count: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Return independent slots for training and, with priorities, the ratios of `_sample_prioritized_slots`."""
        recency_fraction = 0.0 if storage is self._demonstrations else self.recency_fraction
        if storage.sum_tree is None:
            return storage.sample_slots(count, recency_fraction, self.recency_window), None
        return self._sample_prioritized_slots(storage, count, recency_fraction)

    def _sample_prioritized_slots(
        self, storage: Storage, count: int, recency_fraction: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return slots, and values proportional to the factor by which its priority raised each one's probability."""
        tree = storage.sum_tree
        assert tree is not None
        slots = tree.sample_slots(count)
        ratios = tree.get_priorities(slots)
        if recency_fraction > 0 and len(rows := np.flatnonzero(np.random.random(count) < recency_fraction)):
            # Sampling-importance-resampling: the probability is the product of the recency weight and the priority.
            candidates = storage.sample_slots(CANDIDATES_PER_RECENT_ROW * len(rows), 1.0, self.recency_window)
            prefix_sums = tree.get_priorities(candidates).cumsum()
            slots[rows] = candidates[prefix_sums.searchsorted(np.random.random(len(rows)) * prefix_sums[-1])]
            mean_priority = tree.get_total_priority() / storage.count_transitions()
            mean_recent_priority = prefix_sums[-1] / len(candidates)
            ratios[rows] = tree.get_priorities(slots[rows]) * (mean_priority / mean_recent_priority)
        return slots, ratios

    def _gather(self, storage: Storage, slots: np.ndarray, env: VecNormalize | None) -> Transitions:
        """Return the n-step transitions that start at `slots`."""
        return self._gather_segments(storage, storage.get_segments(slots, self.n_steps), env)

    def _gather_segments(self, storage: Storage, segments: NStepSegments, env: VecNormalize | None) -> Transitions:
        if env is not None:
            segments = segments._replace(rewards=self._normalize_reward(segments.rewards, env))
        return storage.gather_transitions(segments, self._get_gamma())

    def _get_gamma(self) -> float:
        if self.gamma is not None or self.n_steps == 1:
            return self.gamma or 0.0
        algorithm = self._get_algorithm()
        if algorithm is None:
            raise ValueError(f"n_steps={self.n_steps} needs the discount factor: call set_returns(n_steps, gamma)")
        return algorithm.gamma

    def _to_samples(self, transitions: Transitions, env: VecNormalize | None) -> Samples:
        # With discounts=None an SB3 algorithm uses its own gamma.
        discounts = transitions.discounts if self.n_steps > 1 else None
        return self._make_samples(
            transitions.observations, transitions.actions, transitions.next_observations, transitions.dones,
            transitions.returns, discounts, env,
        )  # fmt: skip

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Samples:
        """Return the steps at `batch_inds`, each from a random env, as SB3 does."""
        slots = np.asarray(batch_inds) * self.n_envs + np.random.randint(self.n_envs, size=len(batch_inds))
        if not self._storage.is_written(slots).all():
            raise IndexError("this replay buffer does not hold the steps at batch_inds")
        return self._to_samples(self._gather(self._storage, slots, env), env)

    def _get_contents(self) -> dict[str, Any]:
        demonstrations = None if self._demonstrations is None else self._demonstrations.state_dict()
        return {"storage": self._storage.state_dict(), "demonstrations": demonstrations}

    def _set_contents(self, contents: dict[str, Any]) -> None:
        require_count(self.n_steps, "n_steps")
        require_fraction(self.recency_fraction, "recency_fraction")
        require_count(self.recency_window, "recency_window")
        require_fraction(self.demonstration_ratio, "demonstration_ratio")
        self._validate_storage_state(contents["storage"], self.buffer_size, self.n_envs)
        capacity = self._choose_capacity(len(contents["storage"]["rewards"]) // self.n_envs)
        self._storage = Storage.from_state_dict(contents["storage"], capacity)
        self._demonstrations = None
        if (state := contents["demonstrations"]) is not None:
            require_valid(len(state["rewards"]) > 0 and state["write_counts"] == len(state["rewards"]), "write_counts")
            self._validate_storage_state(state, len(state["rewards"]), stream_count=1)
            self._demonstrations = Storage.from_state_dict(state, len(state["rewards"]))
        self._update_position()

    def _validate_storage_state(self, state: dict[str, Any], capacity: int, stream_count: int) -> None:
        require_valid((state["sum_tree"] is not None) == (self.alpha > 0), "sum_tree")
        row_bytes = self._codec.row_bytes
        validate_storage_state(state, capacity, stream_count, row_bytes, self.action_dim, self._action_dtype)

    def _list_slots(self) -> np.ndarray:
        """Return all slots in use, with an arbitrary written slot in place of each unwritten one."""
        slots = np.arange(self._storage.used_slot_count)
        return np.where(self._storage.is_written(slots), slots, self._storage.write_counts.argmax())

    def _copy_observations(self, name: Literal["observations", "next_observations"]) -> Observations:
        if name == "observations":
            rows = self._storage.observations[self._list_slots()]
        else:
            rows = self._storage.get_next_observations(self._list_slots(), 0, self._codec.row_bytes)
        return map_observations(self._arrange_by_env, self._codec.decode(rows))

    def _copy_done_types(self) -> np.ndarray:
        return self._storage.get_segments(self._list_slots(), 1).done_types

    def _arrange_by_env(self, values: np.ndarray) -> np.ndarray:
        values[~self._storage.is_written(np.arange(len(values)))] = 0
        values.flags.writeable = False
        return values.reshape(-1, self.n_envs, *values.shape[1:])

    def _validate_streams(self, streams: np.ndarray) -> np.ndarray:
        streams = np.ascontiguousarray(streams, np.int64)
        if len(streams) and (streams.min() < 0 or streams.max() >= self.n_envs):
            raise ValueError(f"streams must be env indices from 0 to {self.n_envs - 1}, not {streams}")
        return streams

    def _require_transitions(self) -> None:
        if self._storage.max_write_count == 0:
            raise ValueError("cannot sample from an empty replay buffer")


def _concatenate_transitions(parts: list[Transitions]) -> Transitions:
    return parts[0] if len(parts) == 1 else Transitions(*map(np.concatenate, zip(*parts, strict=True)))
