import gymnasium as gym
import numpy as np
import pytest
import torch as th

import envs  # noqa: F401
from sb3_ext import D4PG, HerReplayBuffer, ReplayBuffer, make_vec_env
from tests.d4pg.fixtures import RecordingEnv, make_model


@pytest.mark.parametrize(("episode_limit", "expected"), [(10, 0.95), (200, 0.975), (1000, 0.99)])
def test_default_gamma_follows_episode_limit(episode_limit, expected):
    assert make_model(gym.make("Pendulum-v1", max_episode_steps=episode_limit)).gamma == pytest.approx(expected)
    assert make_model(gym.wrappers.TimeLimit(RecordingEnv(), episode_limit)).gamma == pytest.approx(expected)


def test_default_gamma_follows_overridden_limit_of_native_vector_env():
    env = make_vec_env("ReacherSim-v0", 2, env_kwargs={"max_episode_steps": 200})
    assert make_model(env).gamma == pytest.approx(0.975)


def test_default_gamma_follows_truncations_without_declared_limit():
    model = make_model(RecordingEnv())
    assert model.gamma == 0.99
    assert model.learn(5).gamma == model.replay_buffer.gamma == 0.95
    assert make_model(RecordingEnv(), gamma=0.99).learn(5).gamma == 0.99


def test_default_gamma_has_longer_horizon_with_her():
    env = gym.make("Pushing2DGoal-v0", max_episode_steps=50)
    assert make_model(env, "MultiInputPolicy").gamma == pytest.approx(0.96)


@pytest.mark.parametrize(("n_envs", "expected"), [(1, 1), (4, 4), (20, 8), (128, 16)])
def test_default_gradient_steps_grow_with_env_count(n_envs, expected):
    model = make_model(make_vec_env("ReacherSim-v0", n_envs), learning_starts=0)
    assert model.learn(2 * n_envs)._n_updates == 2 * expected


def test_goal_env_gets_her_unless_another_buffer_is_given():
    assert type(make_model("Pushing2DGoal-v0", "MultiInputPolicy").replay_buffer) is HerReplayBuffer
    model = make_model("Pushing2DGoal-v0", "MultiInputPolicy", replay_buffer_class=ReplayBuffer)
    assert type(model.replay_buffer) is ReplayBuffer


def test_default_saturation_penalty_decays_over_first_half_of_training():
    class RecordingD4PG(D4PG):
        def compute_actor_loss(self, batch, actions, preactivations, q_values):
            with_penalty = super().compute_actor_loss(batch, actions, th.ones(1, 1), q_values)
            weights.append((with_penalty - super().compute_actor_loss(batch, actions, None, q_values)).item())
            return with_penalty

    weights = []
    RecordingD4PG("MlpPolicy", RecordingEnv(), learning_starts=0, policy_kwargs={"net_arch": [8]}).learn(4)
    assert weights == pytest.approx([0.11, 0.02, 0.02, 0.02], abs=1e-5)


@pytest.mark.parametrize(
    ("env_id", "policy", "expected"),
    [
        ("Pushing2D-v0", "MlpPolicy", 0.85),
        ("ReacherSim-v0", "MlpPolicy", 0),
        ("Pushing2DGoal-v0", "MultiInputPolicy", 0.85),
    ],
)
def test_default_noise_is_correlated_only_with_few_actions_or_her(env_id, policy, expected):
    model = make_model(env_id, policy)
    samples = np.concatenate([model.action_noise.perturb(np.zeros((1, 200))) for _ in range(50)])
    assert np.corrcoef(samples[:-1].ravel(), samples[1:].ravel())[0, 1] == pytest.approx(expected, abs=0.04)
