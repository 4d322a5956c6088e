"""Hindsight relabeling as pure functions of arrays.

The invariant: a relabeled transition is one that the env could have produced for the new goal. Where the stored data
cannot determine a step's reward or termination, that step is not relabeled.
"""

import math

import numpy as np

from sb3_ext.replay.storage import NOT_DONE, TERMINATED, NStepSegments


def choose_goal_offsets(strategy: str, before: np.ndarray, after: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return how many steps from each transition lies the step whose achieved goal becomes its goal.

    :param strategy: "future", "final" or "episode".
    :param before: Stored steps of the same episode before each transition [n].
    :param after: Stored steps after it [n].
    :param fractions: Uniform random numbers in [0, 1) [n].
    """
    if strategy == "final":
        return after
    first = -before if strategy == "episode" else 0
    return first + (fractions * (after + 1 - first)).astype(np.int64)


def jitter_goals(goals: np.ndarray, radii: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Move each goal to a uniform random point of the ellipsoid around it.

    :param goals: [n, ...].
    :param radii: The ellipsoid's radius in each coordinate of a goal, of which d are not 0.
    :param normals: Standard normal random numbers [n, d + 2].
    """
    # Dropping two coordinates of a uniform point on a sphere gives a uniform point in a ball.
    points = normals[:, 2:] / np.sqrt(np.einsum("ij,ij->i", normals, normals))[:, None]
    axes = np.diag(radii.reshape(-1))[radii.reshape(-1) > 0]
    return (goals + (points @ axes).reshape(goals.shape)).astype(goals.dtype)


def is_inside_box(goals: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return whether each of `goals` [n, ...] lies within the bounds."""
    return ((goals >= low) & (goals <= high)).reshape(len(goals), math.prod(goals.shape[1:])).all(axis=1)


def has_moved(starts: np.ndarray, ends: np.ndarray, tolerances: np.ndarray) -> np.ndarray:
    """Return whether each goal [n, ...] changes by more than `tolerances` in some coordinate."""
    distances = np.abs(np.subtract(ends, starts, dtype=np.float64))
    return (distances > tolerances).reshape(len(starts), math.prod(starts.shape[1:])).any(axis=1)


def resolve_goal_rewards(rewards: np.ndarray, first_rewards: np.ndarray, next_rewards: np.ndarray) -> np.ndarray:
    """Return the part of each stored reward that `compute_reward` explains, or NaN if that is ambiguous.

    If the goal changes during a step, envs differ in which of the two observations holds the goal of the reward.

    :param rewards: The stored rewards [n].
    :param first_rewards: `compute_reward` for the goal in each step's first observation [n].
    :param next_rewards: `compute_reward` for the goal in its next observation [n].
    """
    is_first = _is_close(first_rewards, next_rewards) | _is_close(first_rewards, rewards)
    return np.where(is_first, first_rewards, np.where(_is_close(next_rewards, rewards), next_rewards, np.nan))


def relabel_rewards(
    rewards: np.ndarray, goal_rewards: np.ndarray, new_goal_rewards: np.ndarray, reward_scale: float
) -> np.ndarray:
    """Replace the goal's part of each reward. The remainder, such as an action cost, does not depend on the goal.

    :param rewards: The stored rewards.
    :param goal_rewards: `compute_reward` for the env's goal; NaN gives NaN.
    :param new_goal_rewards: `compute_reward` for the new goal.
    :param reward_scale: The factor by which `compute_reward` enters the stored reward.
    """
    return reward_scale * new_goal_rewards + (rewards - reward_scale * goal_rewards)


def relabel_segments(
    segments: NStepSegments, rewards: np.ndarray, terminated: np.ndarray, is_last: np.ndarray
) -> NStepSegments:
    """Return the segments as they would have run with new goals. A length of 0 means that one cannot be relabeled.

    :param segments: The stored segments.
    :param rewards: Each step's reward for the new goal [n, k]. A segment stops before a NaN.
    :param terminated: Whether each step terminates the episode for the new goal [n, k].
    :param is_last: Whether a segment must stop after each step [n, k]. It is true wherever `terminated` is.
    """
    steps = np.arange(rewards.shape[1])
    limits = np.where(np.isnan(rewards), steps, np.where(is_last, steps + 1, len(steps)))
    lengths = np.minimum(limits.min(axis=1), segments.lengths)
    is_included = steps < lengths[:, None]
    done_types = np.where((terminated & is_included).any(axis=1), TERMINATED, NOT_DONE)
    return NStepSegments(segments.slots, np.where(is_included, rewards, 0), lengths, done_types)


def _is_close(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.abs(first - second) <= 1e-6 + 1e-5 * np.abs(second)
