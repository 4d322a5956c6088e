import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import TQC
from stable_baselines3 import DDPG, SAC, TD3
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import envs  # noqa: F401
from sb3_ext import D4PG, HerReplayBuffer, ReplayLogger, make_vec_env
from sb3_ext.replay.goal_env import GoalEnvAdapter
from tests.replay.fake_envs import GOAL_RADIUS, GoalRules, PointGoalEnv, collect_steps
from tests.replay.oracle import LineEnv, RewardOnlyLineEnv, to_triples


class ContinuingLineEnv(LineEnv):
    """Like the Fetch tasks."""

    def compute_terminated(self, achieved, desired, infos):
        return False


class ScalarLineEnv(LineEnv):
    """Like the mazes of Gymnasium-Robotics."""

    def compute_terminated(self, achieved, desired, infos):
        return bool(np.linalg.norm(achieved - desired) == 0)


def make_line_buffer(env_class, positions, goal, **kwargs):
    np.random.seed(0)
    env = env_class(flat=False)
    buffer = HerReplayBuffer(100, env.observation_space, env.action_space, DummyVecEnv([lambda: env]), "cpu", **kwargs)
    for step in range(len(positions) - 1):
        obs, next_obs = (env.make_observations([(at, positions[at], goal)]) for at in (step, step + 1))
        buffer.add(obs, next_obs, np.array([step]), np.array([-1.0 * (positions[step + 1] != goal)]), [False], [{}])
    return buffer


@pytest.mark.parametrize(
    ("env_class", "real_goal", "setting", "ends"),
    [
        (LineEnv, 9, None, True),
        (LineEnv, 9, False, False),
        (ScalarLineEnv, 9, None, True),
        (ContinuingLineEnv, 9, None, False),
        (ContinuingLineEnv, 9, True, True),
        (RewardOnlyLineEnv, 9, None, False),  # no evidence
        (RewardOnlyLineEnv, 9, True, True),
        (RewardOnlyLineEnv, 1, None, False),  # the real goal was reached, and the episode continued
    ],
)
def test_goal_termination_follows_env_and_argument(env_class, real_goal, setting, ends):
    buffer = make_line_buffer(env_class, [0, 1, 2, 3], real_goal, goal_ends_episode=setting)
    samples = buffer.sample(200)
    reached = np.array([position == goal for _, position, goal in to_triples(samples.next_observations)])
    assert 0 < reached.mean() < 1
    assert samples.dones[:, 0].tolist() == (reached & ends).tolist()


def make_pushing_buffer(env_id, steps, n_envs=1, **kwargs):
    """A buffer filled by random actions."""
    env = make_vec_env(env_id, n_envs, seed=0)
    policy = "MlpPolicy" if env_id == "Pushing2D-v0" else "MultiInputPolicy"
    model = D4PG(
        policy, env, replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs=kwargs | {"recency_fraction": 0},
        learning_starts=steps, buffer_size=steps, n_steps=1, seed=0,
    )  # fmt: skip
    return model.learn(steps).replay_buffer


def test_final_strategy_agrees_with_apply_hindsight():
    env = gym.make("Pushing2D-v0")
    vec_env = make_vec_env("Pushing2D-v0")
    random = np.random.default_rng(0)
    done_reasons = set()
    for episode in range(40):
        buffer = HerReplayBuffer(
            100,
            env.observation_space,
            env.action_space,
            vec_env,
            "cpu",
            goal_selection_strategy="final",
            n_sampled_goal=99,
        )
        states, rewards, done = [env.reset(seed=episode)[0]], [], False
        drift = random.uniform(0, 0.6)
        while not done:
            action = (drift + random.normal(0, 0.15, 2)).astype(np.float32)
            state, reward, terminated, truncated, info = env.step(action)
            done = terminated or truncated
            info["TimeLimit.truncated"] = truncated
            buffer.add(states[-1], state, np.full(2, len(rewards) / 32), [reward], [done], [info])
            states.append(state)
            rewards.append(reward)
        done_reasons.add(info["done"])
        her_states, her_rewards = map(np.array, env.apply_hindsight(states))
        samples = buffer.sample(100)
        steps = (32 * samples.actions[:99, 0].numpy()).astype(int)
        np.testing.assert_array_equal(samples.observations[:99], her_states[steps])
        np.testing.assert_array_equal(samples.next_observations[:99], her_states[steps + 1])
        expected = np.where(np.array(rewards)[steps] == -20, -20, her_rewards[steps + 1])
        np.testing.assert_array_equal(samples.rewards[:99, 0], expected)
        np.testing.assert_array_equal(samples.dones[:99, 0], expected != -1)
    assert len(done_reasons) == 3


@pytest.mark.parametrize("env_id", ["Pushing2D-v0", "Pushing2DGoal-v0"])
def test_goal_filter_keeps_goals_in_env_range(env_id):
    buffer = make_pushing_buffer(env_id, 4000, n_envs=4, goal_filter=True, goal_jitter=0.7, movement_fraction=0.0)
    real, plain = buffer.sample_goals(2000, goal_filter=False, goal_jitter=0)
    filtered = buffer.sample_goals(2000)[1]
    assert real.min() >= 2.7 and (plain == 2).all(axis=1).mean() > 0.5
    assert len(filtered) > 0 and filtered.min() >= 2.7 and filtered.max() <= 4.6
    buffer.sample(2000)
    assert buffer.statistics()["replay/relabelled_share"] == pytest.approx(0.8 * len(filtered) / 2000, abs=0.015)


def test_goal_filter_skips_reached_goals():
    buffer = make_line_buffer(LineEnv, [3, 3, 3, 4], 9, goal_filter=True)
    env = LineEnv(flat=False)
    buffer.add(env.make_observations([(0, 7, 0)]), env.make_observations([(1, 7, 0)]), np.zeros(1), [-1], [False], [{}])
    assert set(buffer.sample_goals(200)[1][:, 0]) == {4}
    assert set(buffer.sample_goals(200, goal_filter=False)[1][:, 0]) == {3, 4, 7}


def test_goal_jitter_is_uniform_within_distance():
    offsets = make_line_buffer(LineEnv, [0, 5], 9, goal_jitter=2).sample_goals(5000)[1][:, 0] - 5
    assert np.quantile(offsets, [0, 0.25, 0.5, 0.75, 1]) == pytest.approx([-2, -1, 0, 1, 2], abs=0.1)


@pytest.mark.parametrize("algorithm", [DDPG, TD3, SAC, TQC])
def test_sb3_algorithms_train_save_and_load(algorithm, tmp_path):
    model = algorithm(
        "MultiInputPolicy", BitFlippingEnv(4, continuous=True), replay_buffer_class=HerReplayBuffer,
        replay_buffer_kwargs={"n_steps": 2, "gamma": 0.99}, learning_starts=1, batch_size=10, buffer_size=20,
        policy_kwargs={"net_arch": [8]}, seed=0,
    )  # fmt: skip
    model.learn(30, ReplayLogger(), log_interval=None)
    assert model.logger.name_to_value["replay/relabelled_share"] == 0.8
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    rewards = model.replay_buffer.rewards
    model.load_replay_buffer(tmp_path / "buffer.pkl")
    np.testing.assert_array_equal(model.replay_buffer.rewards, rewards)
    model.learn(5)
    model.save(tmp_path / "model")
    assert algorithm.load(tmp_path / "model").predict(model.observation_space.sample())[0].shape == (4,)


@pytest.mark.parametrize(
    ("make_env", "settings", "message"),
    [
        (lambda: make_vec_env("Pendulum-v1"), {}, "needs a goal env"),
        (lambda: VecFrameStack(make_vec_env("Pushing2D-v0"), 2), {}, "has changed the goals"),
        (lambda: VecFrameStack(make_vec_env("Pushing2DGoal-v0"), 2), {}, "has changed the goals"),
        (
            lambda: make_vec_env(lambda: gym.wrappers.FrameStackObservation(PointGoalEnv(), 2)),
            {},
            "has changed the goals",
        ),
        (lambda: make_vec_env(lambda: gym.wrappers.NormalizeReward(PointGoalEnv())), {}, "use VecNormalize"),
        (lambda: make_vec_env("Pushing2D-v0"), {"goal_filter": "yes"}, "goal_filter must"),
        (lambda: make_vec_env("Pushing2D-v0"), {"goal_jitter": -1}, "goal_jitter must"),
        (lambda: make_vec_env("Pushing2D-v0"), {"goal_selection_strategy": "next"}, "must be one of"),
        (lambda: make_vec_env("Pushing2D-v0"), {"n_sampled_goal": -1}, "n_sampled_goal"),
        (lambda: make_vec_env("Pushing2D-v0"), {"movement_fraction": 2}, "movement_fraction must"),
        (lambda: make_vec_env(BitFlippingEnv), {"goal_jitter": 0.5}, "floating-point"),
    ],
)
def test_constructor_rejects_invalid_settings(make_env, settings, message):
    env = make_env()
    with pytest.raises(ValueError, match=message):
        HerReplayBuffer(10, env.observation_space, env.action_space, env, **settings)


@pytest.mark.parametrize("algorithm", [D4PG, TD3])
def test_set_env_replaces_reward_function(algorithm):
    old_env, new_env = PointGoalEnv(), PointGoalEnv()
    model = algorithm(
        "MultiInputPolicy", old_env, replay_buffer_class=HerReplayBuffer, learning_starts=100, buffer_size=100,
        replay_buffer_kwargs={"goal_filter": False}, n_steps=1, policy_kwargs={"net_arch": [8]}, seed=0,
    )  # fmt: skip
    model.learn(64).replay_buffer.sample(10)
    new_env.radius = 100
    model.set_env(new_env)
    assert model.replay_buffer.sample(100).rewards[:80].tolist() == [[0]] * 80


@pytest.mark.parametrize(("is_dense", "expected"), [(False, GOAL_RADIUS), (True, 0)])
def test_success_radius_is_measured(is_dense, expected):
    goal = np.full(1, 0.3, np.float32)
    adapter = GoalEnvAdapter(DummyVecEnv([lambda: PointGoalEnv(GoalRules(is_dense))]), goal, {}, passes_infos=False)
    assert adapter.measure_success_radii(goal, {}) == pytest.approx([expected], rel=0.09)


class TableEnv(gym.Env):
    """Like FetchPush: goals have a constant height, and the object moves, at a slightly other height, if `can_move`."""

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict({key: spaces.Box(-9, 9, (2,)) for key in ("achieved_goal", "desired_goal")})

    def __init__(self, can_move, goal_range):
        self.can_move = can_move
        self.goal_range = goal_range

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.05)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = np.float32([0, 0.499])
        self.goal = np.float32([self.np_random.uniform(*self.goal_range), 0.5])
        return {"achieved_goal": self.position, "desired_goal": self.goal}, {}

    def step(self, action):
        self.position = np.float32([0.3 * self.can_move, 0.499])
        reward = self.compute_reward(self.position, self.goal, {})
        return {"achieved_goal": self.position, "desired_goal": self.goal}, reward, False, False, {}


def make_table_buffer(can_move, goal_range, **kwargs):
    np.random.seed(0)
    env = DummyVecEnv([lambda: gym.wrappers.TimeLimit(TableEnv(can_move, goal_range), 5)])
    env.seed(0)
    buffer = HerReplayBuffer(200, env.observation_space, env.action_space, env, "cpu", goal_filter="auto", **kwargs)
    collect_steps(buffer, env, 200)
    return buffer


@pytest.mark.parametrize("goal_range", [(-1, 1), (2, 3)])
def test_auto_goals_keep_constant_coordinates_and_need_no_overlap_with_env_goals(goal_range):
    buffer = make_table_buffer(True, goal_range, goal_jitter="auto")
    goals = buffer.sample_goals(2000)[1]
    assert len(goals) == 2000
    assert (goals[:, 1] == np.float32(0.499)).all()
    assert (goals[:, 0].min(), goals[:, 0].max()) == pytest.approx((0.3 - 0.075, 0.3 + 0.075), abs=0.007)


def test_auto_goal_filter_skips_objects_that_never_moved():
    assert len(make_table_buffer(False, (-1, 1)).sample_goals(200)[1]) == 0


# Only the first of an episode's five steps moves the object, so 20% of the other rows do too.
@pytest.mark.parametrize(("fraction", "expected"), [(0.0, 0.2), (0.5, 0.6), (1.0, 1.0)])
@pytest.mark.parametrize("options", [{}, {"alpha": 0.6, "recency_fraction": 0.5, "n_steps": 2, "gamma": 0.9}])
def test_movement_fraction_selects_steps_that_move_the_object(fraction, expected, options):
    buffer = make_table_buffer(True, (-1, 1), movement_fraction=fraction, **options)
    start_positions = buffer.draw(4000).samples.observations["achieved_goal"][:, 0]
    assert (start_positions == 0).float().mean() == pytest.approx(expected, abs=0.03)
    uniform_positions = buffer.sample_uniform(4000).observations["achieved_goal"][:, 0]
    assert (uniform_positions == 0).float().mean() == pytest.approx(0.2, abs=0.03)
    assert pickle.loads(pickle.dumps(buffer)).movement_fraction == fraction


def test_movement_fraction_fills_the_batch_when_nothing_has_moved():
    assert len(make_table_buffer(False, (-1, 1), movement_fraction=1.0).sample(50).actions) == 50
