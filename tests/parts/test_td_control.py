import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import Logger

from sb3_ext import SARSA, HerReplayBuffer, QLearning, RelevanceBuffer, ReplayBuffer

parametrize_algorithm = pytest.mark.parametrize("algorithm", [QLearning, SARSA])
parametrize_buffer = pytest.mark.parametrize("buffer_class", [ReplayBuffer, RelevanceBuffer])


class CliffEnv(gym.Env):
    """Any action leads from state 0 to state 1. There action 0 earns 1, action 1 earns -3, and the episode ends."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        was_at_cliff = self.state == 1
        self.state = 1
        return 1, (1.0, -3.0)[action] * was_at_cliff, was_at_cliff, False, {}


def make_tabular_model(algorithm, **settings):
    """Q is a table: one weight for each state and action, as the states are one-hot."""
    defaults = {"gamma": 0.5, "buffer_size": 1000, "seed": 0, "policy_kwargs": {"net_arch": []}, "device": "cpu"}
    model = algorithm("MlpPolicy", CliffEnv(), **defaults | settings)
    model.set_logger(Logger(None, []))
    return model


def set_table(network, table):
    network.q_net[0].weight.data = th.tensor(table, dtype=th.float32).T.contiguous()
    network.q_net[0].bias.data.zero_()


def add_transition(model, state, action, reward, next_state, done_type=None):
    arrays = (np.array([value]) for value in (state, next_state, action, reward, done_type is not None))
    model.replay_buffer.add(*arrays, [{"TimeLimit.truncated": done_type == "truncated"}])


def get_reported_errors(model, state):
    """Return the absolute TD errors that one update reports for the samples that start in `state`."""
    reports = []
    model._update_priorities = lambda weighted, errors: reports.append(errors[weighted.samples.observations == state])
    model.train(1, 2000)
    return reports[0].detach().numpy()


def make_model_with_known_values(algorithm, **settings):
    """The online network prefers action 1 in state 1, where the target network has the values 8 and 2."""
    model = make_tabular_model(algorithm, **settings)
    set_table(model.q_net, [[0, 0], [0, 1]])
    set_table(model.q_net_target, [[0, 0], [8, 2]])
    return model


@parametrize_buffer
@pytest.mark.parametrize(
    ("algorithm", "next_action", "target"),
    [(QLearning, 1, 1 + 0.5 * 8), (SARSA, 1, 1 + 0.5 * 2), (SARSA, 0, 1 + 0.5 * 8)],
)
def test_targets_match_hand_calculation(algorithm, next_action, target, buffer_class):
    model = make_model_with_known_values(algorithm, replay_buffer_class=buffer_class, reward_scale=0.1)
    add_transition(model, 0, 0, 10.0, 1)
    add_transition(model, 1, next_action, 0.0, 1, "terminated")
    assert set(get_reported_errors(model, state=0)) == {target}


@parametrize_buffer
@parametrize_algorithm
def test_target_does_not_bootstrap_after_termination(algorithm, buffer_class):
    model = make_model_with_known_values(algorithm, replay_buffer_class=buffer_class)
    add_transition(model, 0, 0, 3.0, 1, "terminated")
    assert set(get_reported_errors(model, state=0)) == {3.0}


@parametrize_buffer
def test_sarsa_samples_next_action_after_truncation(buffer_class):
    model = make_model_with_known_values(SARSA, replay_buffer_class=buffer_class)
    model.exploration_rate = 0.4
    add_transition(model, 0, 0, 0.0, 1, "truncated")
    add_transition(model, 1, 0, 0.0, 1, "terminated")  # Another episode: its action must not count.
    errors = get_reported_errors(model, state=0)
    assert set(errors) == {1.0, 4.0}
    assert (errors == 4.0).mean() == pytest.approx(0.2, abs=0.04)


def test_sarsa_uses_action_after_n_steps():
    model = make_model_with_known_values(SARSA, n_steps=2)
    add_transition(model, 0, 0, 1.0, 1)
    add_transition(model, 1, 0, 2.0, 1)
    add_transition(model, 1, 1, 0.0, 1, "terminated")
    assert set(get_reported_errors(model, state=0)) == {1 + 0.5 * 2 + 0.25 * 2}


@pytest.mark.parametrize(("algorithm", "start_value"), [(QLearning, 0.5 * 0.1), (SARSA, 0.5 * (0.1 - 0.3) / 2)])
def test_values_converge_under_random_policy(algorithm, start_value):
    model = make_tabular_model(
        algorithm,
        reward_scale=0.1,
        exploration_final_eps=1.0,
        learning_rate=lambda remaining: 0.05 * remaining,
        target_update_interval=1,
        batch_size=256,
    ).learn(1500)
    expected = [[start_value, start_value], [0.1, -0.3]]
    np.testing.assert_allclose(model.q_net(th.tensor([0, 1])).detach(), expected, atol=0.02)


def test_q_learning_equals_dqn_on_sb3_buffer():
    def train_parameters(algorithm):
        settings = {"replay_buffer_class": buffers.ReplayBuffer, "buffer_size": 500, "target_update_interval": 20}
        model = algorithm("MlpPolicy", "CartPole-v1", learning_rate=0.01, seed=0, **settings).learn(200)
        return model.policy.parameters_to_vector()

    np.testing.assert_allclose(train_parameters(QLearning), train_parameters(DQN), atol=1e-5)


@parametrize_algorithm
def test_priorities_follow_errors_and_weights_correct_bias(algorithm):
    model = make_tabular_model(
        algorithm,
        replay_buffer_kwargs={"alpha": 1.0, "beta": 1.0},
        learning_rate=0.0,
        policy_kwargs={"net_arch": [], "optimizer_class": th.optim.SGD},
    )
    set_table(model.q_net, [[0, 0], [0, 0]])
    add_transition(model, 0, 0, 0.1, 1, "terminated")
    add_transition(model, 1, 0, 0.9, 1, "terminated")
    model.train(2, 20_000)
    assert model.replay_buffer.draw(5000).samples.observations.float().mean() == pytest.approx(0.9, abs=0.02)
    # Uniform replay would give gradients in the ratio of their errors, 9. Unweighted priorities give 81.
    gradient = model.q_net.q_net[0].weight.grad[0]
    assert gradient[1] / gradient[0] == pytest.approx(9, rel=0.1)


@parametrize_algorithm
@pytest.mark.parametrize(
    "settings",
    [{"n_steps": 3, "replay_buffer_kwargs": {"alpha": 0.6}}, {"replay_buffer_class": RelevanceBuffer}],
    ids=["priorities", "relevance"],
)
def test_model_and_buffer_continue_training_after_load(algorithm, settings, tmp_path):
    env = make_vec_env("CartPole-v1", 2, seed=0)
    model = algorithm("MlpPolicy", env, buffer_size=60, learning_starts=20, reward_scale=0.1, seed=0, **settings)
    model.learn(80).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")

    loaded = algorithm.load(tmp_path / "model", env)
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert (loaded.reward_scale, loaded.replay_buffer.full) == (0.1, True)
    np.testing.assert_array_equal(loaded.policy.parameters_to_vector(), model.policy.parameters_to_vector())
    loaded.learn(16, reset_num_timesteps=False)
    assert loaded._n_updates == model._n_updates + 2


@parametrize_algorithm
def test_dict_observations_work_with_hindsight(algorithm):
    settings = {"replay_buffer_class": HerReplayBuffer, "buffer_size": 200, "learning_starts": 20, "n_steps": 2}
    model = algorithm("MultiInputPolicy", BitFlippingEnv(3), seed=0, **settings).learn(40)
    assert model.replay_buffer.statistics()["replay/relabelled_share"] > 0.5


def test_nan_loss_raises_before_optimizer_step():
    model = make_model_with_known_values(QLearning)
    set_table(model.q_net_target, [[0, 0], [np.nan, 0]])
    add_transition(model, 0, 0, 0.0, 1)
    with pytest.raises(FloatingPointError, match="loss is nan"):
        model.train(1, 4)
    assert all(weights.isfinite().all() for weights in model.q_net.parameters())


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: make_tabular_model(SARSA, replay_buffer_class=buffers.ReplayBuffer).learn(1), "needs the next action"),
        (lambda: make_tabular_model(QLearning, replay_buffer_class=RelevanceBuffer, n_steps=3), "no n-step returns"),
        (lambda: make_tabular_model(QLearning, reward_scale=0), "reward_scale"),
        (lambda: make_tabular_model(DQN, replay_buffer_class=RelevanceBuffer).learn(200), "use QLearning"),
    ],
)
def test_invalid_settings_raise_value_error(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()


def test_failed_policy_save_keeps_previous_file(tmp_path):
    policy = QLearning("MlpPolicy", "CartPole-v1", buffer_size=10).policy
    policy.save(tmp_path / "policy")
    expected = policy.parameters_to_vector()
    policy.load_from_vector(np.full_like(expected, np.nan))
    with pytest.raises(FloatingPointError):
        policy.save(tmp_path / "policy")
    np.testing.assert_array_equal(type(policy).load(tmp_path / "policy").parameters_to_vector(), expected)
