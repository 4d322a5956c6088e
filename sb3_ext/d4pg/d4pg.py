"""Distributed Distributional DDPG (Barth-Maron et al. 2018, https://arxiv.org/abs/1804.08617): the learner."""

import math
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3 import HerReplayBuffer as BaseHerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer as BaseReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, PyTorchObs, Schedule, TensorDict
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate

from sb3_ext.common.threads import set_torch_threads
from sb3_ext.common.time_limit import get_episode_limit
from sb3_ext.d4pg import calibration, defaults
from sb3_ext.d4pg.batch import Batch
from sb3_ext.d4pg.distribution import compute_clipped_mass
from sb3_ext.d4pg.migration import migrate_parameters
from sb3_ext.d4pg.networks import CategoricalCritic
from sb3_ext.d4pg.policies import D4PGCnnPolicy, D4PGMultiInputPolicy, D4PGPolicy
from sb3_ext.d4pg.prefetch import Prefetcher
from sb3_ext.d4pg.reward_monitor import RewardMonitor
from sb3_ext.d4pg.runner import UpdateRunner
from sb3_ext.d4pg.support import make_uniform_support
from sb3_ext.d4pg.update import UpdateMixin
from sb3_ext.d4pg.validation import validate_settings
from sb3_ext.noise import skip_noise_steps
from sb3_ext.replay.buffer import ReplayBuffer, WeightedSamples
from sb3_ext.replay.goal_env import is_goal_env
from sb3_ext.replay.hindsight import HerReplayBuffer
from sb3_ext.replay.learner import ReplayLearner
from sb3_ext.replay.protocols import SupportsUniformSampling

# Updates between two reads of the metrics from the device, besides those for the log.
METRICS_INTERVAL = 200


class D4PG(UpdateMixin, ReplayLearner):  # type: ignore[misc]
    """DDPG with a categorical (C51) critic and n-step returns. It takes the arguments of SB3's `TD3`, and these.

    :param gamma: None chooses it from the env's time limit.
    :param gradient_steps: None chooses it from the number of envs.
    :param action_noise: None is the default exploration; `NormalNoise(0)` does not explore.
    :param n_steps: Rewards in a return. None is 3, or 1 on a buffer without n-step returns.
    :param n_atoms: Size of the critic's support.
    :param v_min: The lowest atom. None adapts it to the rewards.
    :param v_max: The highest atom. With both given, the atoms are fixed and evenly spaced.
    :param target_update_interval: Updates between two updates of the target networks. `tau=1` makes these hard.
    :param max_grad_norm: Clips the gradient of each network.
    :param actor_learning_rate: None is `learning_rate`.
    :param saturation_penalty: Weight of the squared output before the actor's tanh, relative to a dQ/da of 1, or a
        schedule.
    :param weight_decay: Decoupled decay of the weight matrices (Loshchilov and Hutter 2019), with any optimizer.
    :param critic_reduction: The target of several critics: the one with the "min" mean, their "mean", or "auto",
        which is "min" once an episode has terminated.
    :param behavior_cloning_weight: Weight of the actor's squared distance to the actions of demonstrations.
    :param bfloat16: Autocast the update to bfloat16. None does so for large networks on a CPU that supports it.
    :param compile: Compile the update. None does so for long runs, where that is possible.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": D4PGPolicy,
        "CnnPolicy": D4PGCnnPolicy,
        "MultiInputPolicy": D4PGMultiInputPolicy,
    }
    default_n_steps = 3
    policy: D4PGPolicy
    _latest_batch: Batch | None
    _is_calibrated: bool
    _prefers_compilation: bool
    _prefers_bfloat16: bool

    def __init__(
        self,
        policy: str | type[D4PGPolicy],
        env: GymEnv | VectorEnv | str | None,
        learning_rate: float | Schedule = defaults.LEARNING_RATE,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 128,
        tau: float = 0.01,
        gamma: float | None = None,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int | None = None,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[BaseReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        policy_delay: int = 1,
        target_policy_noise: float = 0.15,
        target_noise_clip: float = 0.5,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        n_atoms: int = 51,
        v_min: float | None = None,
        v_max: float | None = None,
        target_update_interval: int = 1,
        max_grad_norm: float | None = None,
        actor_learning_rate: float | Schedule | None = None,
        saturation_penalty: float | Schedule = defaults.SATURATION_PENALTY,
        weight_decay: float = 0.1,
        critic_reduction: Literal["auto", "min", "mean"] = "auto",
        behavior_cloning_weight: float = 0.0,
        bfloat16: bool | None = None,
        compile: bool | None = None,
    ) -> None:
        super().__init__(
            policy, env, learning_rate, buffer_size, learning_starts, batch_size, tau, gamma, train_freq,  # type: ignore[arg-type]
            gradient_steps, action_noise, replay_buffer_class, replay_buffer_kwargs, optimize_memory_usage,  # type: ignore[arg-type]
            policy_kwargs=policy_kwargs, stats_window_size=stats_window_size, tensorboard_log=tensorboard_log,
            verbose=verbose, device=device, seed=seed, sde_support=False, support_multi_env=True,
            supported_action_spaces=(spaces.Box,),
        )  # fmt: skip
        self.n_steps = n_steps
        self.policy_delay = policy_delay
        self.target_policy_noise = target_policy_noise
        self.target_noise_clip = target_noise_clip
        self.n_atoms = n_atoms
        self.v_min = v_min
        self.v_max = v_max
        self.target_update_interval = target_update_interval
        self.max_grad_norm = max_grad_norm
        self.actor_learning_rate = actor_learning_rate
        self.saturation_penalty = saturation_penalty
        self.weight_decay = weight_decay
        self.critic_reduction = critic_reduction
        self.behavior_cloning_weight = behavior_cloning_weight
        self.bfloat16 = bfloat16
        self.compile = compile
        self.defaults_version = defaults.DEFAULTS_VERSION
        self._has_terminations = False
        # The default gamma for an env that declares no time limit, and the longest truncated episode so far.
        self._provisional_gamma: float | None = None
        self._observed_episode_limit = 0
        self._reward_statistics: dict[str, Any] = {}
        if _init_setup_model:
            self._setup_model()

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "D4PG",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As SB3's."""
        with self._limit_threads():
            super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        self._record_metrics()
        return self

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Make `gradient_steps` updates, each on a new batch of `batch_size` transitions."""
        self._runner.refresh(self.policy)
        self._update_schedules()
        self._uses_bfloat16 = self._prefers_bfloat16 if self.bfloat16 is None else self.bfloat16
        compile = self._prefers_compilation if self.compile is None else self.compile
        for _ in range(gradient_steps):
            samples, batch = self._prefetcher.take(self._sample_transitions, batch_size)
            self._uses_priorities = self._needs_priorities(samples)
            self._calibrate(batch)
            self._n_updates += 1
            update_actor = self._n_updates % self.policy_delay == 0
            update_targets = self._n_updates % self.target_update_interval == 0
            self._outputs |= self._runner.run(self, batch, update_actor, update_targets, compile)
            self._latest_batch = batch
            self._prefetcher.prefetch(self._sample_transitions, batch_size)
            if self._uses_priorities:
                self._update_priorities(samples, self._outputs["priorities"])
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def dump_logs(self) -> None:
        """Read the metrics from the device, and write the log."""
        self._record_metrics()
        self.logger.record("train/gamma", self.gamma)
        self.logger.record("train/gradient_steps", self.gradient_steps)
        self.logger.record("train/min_critic_weight", self._min_weight)
        super().dump_logs()

    def _sample_transitions(self, batch_size: int) -> tuple[WeightedSamples, Batch]:
        weighted = self._sample_batch(batch_size)
        samples = weighted.samples
        discounts = th.full_like(samples.dones, self.gamma) if samples.discounts is None else samples.discounts
        if self.behavior_cloning_weight and weighted.is_demonstration is None:
            raise ValueError("behavior_cloning_weight needs demonstrations: call load_demonstrations() before learn()")
        actions = samples.actions.float()
        return weighted, Batch(
            samples.observations,
            actions,
            self._limit_rewards(samples.rewards, weighted.is_demonstration),
            discounts.addcmul(discounts, samples.dones, value=-1),
            samples.next_observations,
            weighted.weights,
            weighted.is_demonstration,
            th.randn_like(actions) if self.target_policy_noise > 0 else None,
        )

    def _limit_rewards(self, rewards: th.Tensor, is_demonstration: th.Tensor | None) -> th.Tensor:
        bounds = self._reward_monitor.get_bounds(getattr(self.replay_buffer, "n_steps", 1))
        # VecNormalize clips rewards itself, and in other units.
        if bounds == (None, None) or getattr(self._vec_normalize_env, "norm_reward", False):
            return rewards
        limited = rewards.clamp(*bounds)
        return limited if is_demonstration is None else th.where(is_demonstration[:, None], rewards, limited)

    def _calibrate(self, batch: Batch) -> None:
        """Fit normalizers and support when that is due. Unlike the update, this reads values from the device."""
        if calibration.is_normalizer_due(self._n_updates):
            calibration.fit_normalizers(self.policy, self._sample_observations, is_first=self._n_updates == 0)
        if calibration.is_support_due(self._n_updates) or not self._is_calibrated:
            self._is_calibrated = True
            self._has_terminations = self._has_terminations or bool((batch.discounts == 0).any())
            is_min = self.critic_reduction == "min" or (self.critic_reduction == "auto" and self._has_terminations)
            self._min_weight = float(is_min)
            if self._n_updates % METRICS_INTERVAL == 0:
                self._record_metrics()
            calibration.fit_support(
                self.policy,
                batch,
                (self.v_min, self.v_max),
                self.compute_target_distribution,
                self._n_updates,
                self.replay_buffer.size() * self.n_envs,
            )

    def _sample_observations(self, count: int) -> PyTorchObs:
        buffer = self.replay_buffer
        sample = buffer.sample_uniform if isinstance(buffer, SupportsUniformSampling) else buffer.sample
        return sample(count, self._vec_normalize_env).observations

    @th.no_grad()
    def _record_metrics(self) -> None:
        batch = self._latest_batch
        if batch is None:
            return
        self._latest_batch = None
        atoms = self.critic.atoms
        metrics = {
            "critic_loss": self._outputs["critic_loss"],
            "clipped_mass": compute_clipped_mass(*self.compute_target_distribution(batch), atoms),
            "v_min": atoms[0],
            "v_max": atoms[-1],
        }
        if "actions" in self._outputs:
            metrics["actor_loss"] = -self._outputs["q_values"].mean()
            metrics["saturation"] = (self._outputs["actions"].abs() > 0.999).float().mean()
        for name, value in zip(metrics, th.stack(list(metrics.values())).tolist(), strict=True):
            self.logger.record(f"train/{name}", value)
            if not math.isfinite(value):
                raise _make_divergence_error(f"train/{name} is {value}")

    def _update_schedules(self) -> None:
        self._saturation_weight = FloatSchedule(self.saturation_penalty)(self._current_progress_remaining)
        self._update_learning_rate([self.actor.optimizer, self.critic.optimizer])
        if self.actor_learning_rate is not None:
            learning_rate = FloatSchedule(self.actor_learning_rate)(self._current_progress_remaining)
            update_learning_rate(self.actor.optimizer, learning_rate)
            self.logger.record("train/actor_learning_rate", learning_rate)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        # As SB3's, without its loop over envs and its round trip through the env's action range.
        if self._is_warming_up():
            actions = np.random.uniform(-1, 1, (n_envs, *self.action_space.shape)).astype(np.float32)  # type: ignore[misc]
            skip_noise_steps(action_noise, n_envs)
        else:
            actions = self.policy.scaled_actions(self._last_obs)
            if math.isnan(actions.sum()):
                raise _make_divergence_error("the actor's output is nan")
            if action_noise is not None:
                actions = (actions + action_noise()).clip(-1, 1)
        return self.policy.unscale_action(actions), actions

    def _store_transition(
        self,
        replay_buffer: BaseReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        if self._vec_normalize_env is not None:
            reward = self._vec_normalize_env.get_original_reward()
        self._reward_monitor.update(reward, dones, self.num_timesteps)

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        super()._update_info_buffer(infos, dones)
        if self.gamma != self._provisional_gamma or dones is None:  # it was given, declared or assigned
            return
        for index in dones.nonzero()[0]:
            length = infos[index].get("episode", {}).get("l", 0)
            if infos[index].get("TimeLimit.truncated") and length > self._observed_episode_limit:
                self._observed_episode_limit = int(length)
                self.gamma = defaults.choose_gamma(self._observed_episode_limit, self._has_hindsight())
                self._provisional_gamma = self.gamma
                self._configure_n_step_returns()

    def set_parameters(
        self, load_path_or_dict: str | TensorDict, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """As SB3's, for files of any format version."""
        parameters: Any = load_path_or_dict
        if not isinstance(parameters, dict):
            parameters = load_from_zip_file(parameters, load_data=False, device=device)[1]
        super().set_parameters(migrate_parameters(parameters, self.policy), exact_match, device)
        self._is_calibrated = False

    @classmethod
    def _migrate_data(cls, data: dict[str, Any]) -> dict[str, Any]:
        data = super()._migrate_data(data)
        return data if "defaults_version" in data else defaults.V1_ARGUMENTS | data

    def _setup_model(self) -> None:
        self._resolve_defaults()
        validate_settings(self)
        policy_kwargs = self.policy_kwargs
        self.policy_kwargs = policy_kwargs | {"n_atoms": self.n_atoms}
        if self.defaults_version != defaults.DEFAULTS_VERSION:
            self.policy_kwargs["defaults_version"] = self.defaults_version
        super()._setup_model()
        self.policy_kwargs = policy_kwargs
        if self.critic_reduction != "auto" and getattr(self.critic, "n_critics", None) == 1:
            raise ValueError(
                f"critic_reduction={self.critic_reduction!r} needs n_critics of at least 2 in policy_kwargs"
            )
        if self.v_min is not None and self.v_max is not None and isinstance(self.critic, CategoricalCritic):
            for critic in (self.critic, self.critic_target):
                critic.initialize_support(make_uniform_support(self.v_min, self.v_max))
        self._runner = UpdateRunner(self.policy)
        self._prefetcher = Prefetcher(self.device)
        self._reward_monitor = RewardMonitor(self._reward_statistics)
        self._outputs: dict[str, th.Tensor] = {}
        self._latest_batch = None
        self._min_weight = 0.0
        self._saturation_weight = 0.0
        self._is_calibrated = False
        self._prefers_compilation = False
        self._prefers_bfloat16 = defaults.choose_bfloat16(self.policy, self.batch_size)

    def _resolve_defaults(self) -> None:
        self.replay_buffer_class = self.replay_buffer_class or self._get_default_buffer_class()
        if self.gamma is None and "gamma" in self.replay_buffer_kwargs:
            self.gamma = self.replay_buffer_kwargs["gamma"]
        if self.gamma is None:
            episode_limit = None if self.env is None else get_episode_limit(self.env)
            self.gamma = defaults.choose_gamma(episode_limit, self._has_hindsight())
            self._provisional_gamma = self.gamma if episode_limit is None else None
        if self.gradient_steps is None:
            self.gradient_steps = defaults.choose_gradient_steps(self.n_envs)
        if self.action_noise is None:
            action_count = get_action_dim(self.action_space)
            self.action_noise = defaults.choose_action_noise(self.n_envs, action_count, self._has_hindsight())

    def _has_hindsight(self) -> bool:
        return issubclass(self.replay_buffer_class or object, HerReplayBuffer | BaseHerReplayBuffer)

    def _get_default_buffer_class(self) -> type[ReplayBuffer]:
        return HerReplayBuffer if self.env is not None and is_goal_env(self.env) else ReplayBuffer

    def _get_default_buffer_kwargs(self, buffer_class: type) -> dict[str, Any]:
        return defaults.get_buffer_defaults(buffer_class, self.defaults_version)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        total_timesteps, callback = super()._setup_learn(*args, **kwargs)
        self._prefers_compilation = defaults.choose_compilation(self, total_timesteps)
        self._prefetcher.clear()
        return total_timesteps, callback

    def _limit_threads(self) -> AbstractContextManager:
        return set_torch_threads(defaults.choose_thread_count(self.policy, self.batch_size))

    def _excluded_save_params(self) -> list[str]:
        derived = [
            "_runner",
            "_prefetcher",
            "_reward_monitor",
            "_outputs",
            "_latest_batch",
            "_is_calibrated",
            "_min_weight",
            "_saturation_weight",
        ]
        flags = ["_prefers_compilation", "_prefers_bfloat16", "_uses_bfloat16", "_uses_priorities"]
        return [*super()._excluded_save_params(), *derived, *flags]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "actor.optimizer", "critic.optimizer"], []


def _make_divergence_error(symptom: str) -> FloatingPointError:
    return FloatingPointError(f"{symptom}: look for NaN or huge observations and rewards, or lower the learning rate")
