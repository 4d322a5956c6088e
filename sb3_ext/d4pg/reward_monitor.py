"""Detection of rewards that lie far outside all others."""

import warnings

import numpy as np

# A reward is an outlier while it is this many ranges of the other rewards away from them...
OUTLIER_DISTANCE = 100
# ...and has occurred fewer than this many times.
MIN_OCCURRENCES = 3
# The bonus or penalty that ends an episode stands for a whole return, so it can be this many times as far.
FINAL_REWARD_FACTOR = 100
# Fewer rewards do not show their range.
MIN_REWARD_COUNT = 100


class RewardMonitor:
    """Tracks the most extreme rewards, warns about outliers, and gives bounds that limit their effect.

    :param state: The monitor's whole state, as plain data that is saved with the model. It is updated in place.
    """

    def __init__(self, state: dict) -> None:
        self.state = state
        if not state:
            # Each tail holds [sign * reward, step, is_reported], most extreme first.
            state.update(count=0, lowest=[], highest=[])
        # The [sign * reward, step] of the tails' entries that ended an episode.
        state.setdefault("final", [])

    def update(self, rewards: np.ndarray, dones: np.ndarray, step: int) -> None:
        """Record the rewards of one step of all envs, and whether each ended its episode."""
        was_ready = self.state["count"] >= MIN_REWARD_COUNT
        self.state["count"] += len(rewards)
        values = rewards.tolist()
        has_changed = False
        for name, sign, extreme in (("lowest", -1, -min(values)), ("highest", 1, max(values))):
            tail = self.state[name]
            if len(tail) < MIN_OCCURRENCES or extreme > tail[-1][0]:
                rows = np.argsort(sign * rewards)[-MIN_OCCURRENCES:].tolist()
                tail.extend([sign * values[row], step, False] for row in rows)
                self.state["final"].extend([sign * values[row], step] for row in rows if dones[row])
                tail.sort(key=lambda entry: -entry[0])
                del tail[MIN_OCCURRENCES:]
                has_changed = True
        if has_changed or not was_ready:
            keys = [entry[:2] for entry in self.state["lowest"] + self.state["highest"]]
            self.state["final"] = [key for key in self.state["final"] if key in keys]
            self._report_outliers()

    def get_bounds(self, n_steps: int) -> tuple[float | None, float | None]:
        """Bounds for sums of up to `n_steps` rewards, with None on a side that has no outlier."""
        bounds: list[float | None] = []
        for name, sign in (("lowest", -1), ("highest", 1)):
            if self._find_outliers(name):
                bounds.append(sign * (self._get_limit(name) + (n_steps - 1) * max(self.state[name][-1][0], 0)))
            else:
                bounds.append(None)
        return bounds[0], bounds[1]

    def _get_range(self) -> float:
        return self.state["highest"][-1][0] + self.state["lowest"][-1][0]

    def _get_limit(self, name: str, factor: float = 1.0) -> float:
        return self.state[name][-1][0] + factor * OUTLIER_DISTANCE * self._get_range()

    def _find_outliers(self, name: str) -> list[list]:
        # The first success in a sparse task, whose other rewards have no range, is no outlier.
        if self.state["count"] < MIN_REWARD_COUNT or self._get_range() <= 0:
            return []
        limit = self._get_limit(name)
        return [
            entry
            for entry in self.state[name]
            if entry[0] > limit
            and (entry[:2] not in self.state["final"] or entry[0] > self._get_limit(name, FINAL_REWARD_FACTOR))
        ]

    def _report_outliers(self) -> None:
        for name, sign in (("lowest", -1), ("highest", 1)):
            for entry in self._find_outliers(name):
                value, step, is_reported = entry
                if not is_reported:
                    entry[2] = True
                    warnings.warn(
                        f"the reward {sign * value:g} at step {step} is far outside all others "
                        f"({-self.state['lowest'][-1][0]:g} to {self.state['highest'][-1][0]:g}). It counts as "
                        f"{sign * self._get_limit(name):g} until {MIN_OCCURRENCES} rewards of that size have occurred",
                        RuntimeWarning,
                        stacklevel=2,
                    )
