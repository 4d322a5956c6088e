import warnings

import numpy as np
import pytest

from sb3_ext.d4pg import calibration
from sb3_ext.d4pg.reward_monitor import RewardMonitor
from tests.d4pg.fixtures import RecordingEnv, make_model


def feed_rewards(monitor, rewards):
    for step, reward in enumerate(rewards, start=1):
        monitor.update(np.float32([reward]), np.array([False]), step)


@pytest.mark.parametrize("step", [1, 150])
def test_outlier_is_reported_with_its_step_and_bounded(step):
    rewards = [-1, -3] * 100
    rewards[step - 1] = -1e6
    monitor = RewardMonitor({})
    with pytest.warns(RuntimeWarning, match=f"reward -1e\\+06 at step {step} ") as reports:
        feed_rewards(monitor, rewards)
    assert len(reports) == 1
    assert monitor.get_bounds(1) == (-203, None) and monitor.get_bounds(3) == (-209, None)


def test_recurring_reward_counts_in_full():
    monitor = RewardMonitor({})
    with pytest.warns(RuntimeWarning):
        feed_rewards(monitor, [0, -1] * 100 + [4000, 4000])
    assert monitor.get_bounds(1) == (None, 100)
    monitor.update(np.float32([-1, 3900]), np.array([False, False]), 300)
    assert monitor.get_bounds(1) == (None, None)


def test_first_sparse_reward_is_no_outlier():
    monitor = RewardMonitor({})
    with warnings.catch_warnings(action="error"):
        feed_rewards(monitor, [0] * 200 + [1e6])
    assert monitor.get_bounds(3) == (None, None)


def test_bonus_that_ends_an_episode_is_no_outlier():
    monitor = RewardMonitor({})
    with warnings.catch_warnings(action="error"):
        feed_rewards(monitor, [0, -0.125] * 100)
        monitor.update(np.float32([0, 100]), np.array([False, True]), 202)  # as in MountainCarContinuous
    assert monitor.get_bounds(3) == (None, None)
    with pytest.warns(RuntimeWarning, match="reward -1e\\+06 at step 204 "):
        monitor.update(np.float32([-1e6, 0]), np.array([True, False]), 204)
    assert monitor.get_bounds(1) == (-12.625, None)


def test_support_shrinks_after_extreme_reward_leaves_buffer(monkeypatch):
    monkeypatch.setattr(calibration, "MIN_WINDOW_UPDATES", 50)
    env = RecordingEnv(reward=-1000.0)
    model = make_model(env, buffer_size=20, gamma=0.5, n_steps=1).learn(20)
    assert model.critic.atoms[0] <= -2000
    env.reward = -1.0
    model.learn(150, reset_num_timesteps=False)
    assert model.critic.atoms[[0, -1]].tolist() == pytest.approx([-2, -2], abs=0.1)
