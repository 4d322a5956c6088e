"""D4PG's learner, with transitions from Ray actors."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from fractions import Fraction
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self

import gymnasium as gym
import numpy as np
from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.common.serialization import PathOrFile
from sb3_ext.common.validation import require_count
from sb3_ext.d4pg.d4pg import D4PG
from sb3_ext.d4pg.defaults import MIN_COMPILED_UPDATES
from sb3_ext.d4pg.policies import D4PGPolicy
from sb3_ext.distributed.actor import ActorSpec, ChunkRequest, make_actor_noise
from sb3_ext.distributed.env_factory import ActorVecEnv, EnvFactory, EnvSource
from sb3_ext.distributed.rate_limiter import RateLimiter
from sb3_ext.distributed.ray_runtime import connect, require_ray
from sb3_ext.distributed.transitions import TransitionBatch
from sb3_ext.noise import resize_noise, skip_noise_steps
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.replay.relevance import RelevanceBuffer

if TYPE_CHECKING:
    from sb3_ext.distributed.actor_pool import ActorPool

# Their rows are independent, so the env that a row came from does not matter.
_ONE_STEP_BUFFERS = (buffers.ReplayBuffer, buffers.DictReplayBuffer, RelevanceBuffer)
_FACTORY_ARGUMENTS = ("env_kwargs", "wrapper_class", "vec_env_wrapper")
# They choose the machines that training contacts and the code that runs there, so they never come from a file.
_UNSAVED_ARGUMENTS = ("address", "actor_options")


class DistributedD4PG(D4PG):
    """`D4PG` on `n_actors * envs_per_actor` envs that step in other processes.

    :param policy: As in `D4PG`.
    :param env: A Gymnasium id, or a function that returns one env.
    :param n_actors: The number of actor processes.
    :param envs_per_actor: The number of envs in each actor.
    :param env_kwargs: The env's arguments, as in `make_vec_env`.
    :param wrapper_class: Wraps each env, as in `make_vec_env`.
    :param vec_env_wrapper: Wraps each actor's `VecEnv`.
    :param address: A Ray cluster to connect to, such as "auto", or "local". None uses this process's connection if it
        has one, the cluster inside a Ray job or a KubeRay pod, and otherwise a new local Ray.
    :param updates_per_step: Updates per env step. None is `gradient_steps / (train_freq * n_envs)`, as in `D4PG`.
    :param max_weight_age: The most updates between taking weights for an actor and storing a step made with them.
        None is 500, or more if the actors would otherwise wait.
    :param noise_scales: A factor on `action_noise` for each actor.
    :param chunk_steps: Steps that an actor takes with one set of weights. None is 16, or what `max_weight_age` allows.
    :param actor_timeout: Seconds for those steps, after which an actor counts as hung.
    :param start_timeout: Seconds in which an actor must create and reset its envs.
    :param max_restarts: How many consecutive times an actor is replaced before its error stops the run.
    :param actor_options: Ray's options for each actor, such as `num_cpus` or `runtime_env`.
    :param kwargs: The other arguments of `D4PG`.
    """

    env: ActorVecEnv | None
    train_freq: TrainFreq  # type: ignore[assignment]
    # The value of `gradient_steps` if it is the default, which `load` chooses again for another number of envs.
    _default_gradient_steps: int | None = None

    def __init__(
        self,
        policy: str | type[D4PGPolicy],
        env: EnvSource | ActorVecEnv | None,
        *,
        n_actors: int = 2,
        envs_per_actor: int = 1,
        env_kwargs: dict[str, Any] | None = None,
        wrapper_class: Callable[[gym.Env], gym.Env] | None = None,
        vec_env_wrapper: Callable[[VecEnv], VecEnv] | None = None,
        address: str | None = None,
        updates_per_step: float | None = None,
        max_weight_age: int | None = None,
        noise_scales: Sequence[float] | None = None,
        chunk_steps: int | None = None,
        actor_timeout: float = 60.0,
        start_timeout: float = 300.0,
        max_restarts: int = 3,
        actor_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if updates_per_step is not None and kwargs.get("gradient_steps") is not None:
            raise ValueError("updates_per_step and gradient_steps both set the update ratio: give only one")
        self.n_actors = n_actors
        self.envs_per_actor = envs_per_actor
        self.address = address
        self.updates_per_step = updates_per_step
        self.max_weight_age = max_weight_age
        self.noise_scales = noise_scales
        self.chunk_steps = chunk_steps
        self.actor_timeout = actor_timeout
        self.start_timeout = start_timeout
        self.max_restarts = max_restarts
        self.actor_options = actor_options
        self._actor_pool: ActorPool | None = None
        actor_env = self._make_actor_env(
            env, env_kwargs=env_kwargs, wrapper_class=wrapper_class, vec_env_wrapper=vec_env_wrapper
        )
        super().__init__(policy, actor_env, **kwargs)

    @classmethod
    def load(  # type: ignore[override]
        cls, path: PathOrFile, env: EnvSource | ActorVecEnv | None = None, *args: Any, **kwargs: Any
    ) -> Self:
        """Load a model, as `D4PG.load` does.

        :param path: The model file.
        :param env: A Gymnasium id or a function, to continue training.
        :param kwargs: Arguments to change, such as `n_actors`. The file has neither `env_kwargs`, `wrapper_class` and
            `vec_env_wrapper` nor `address` and `actor_options`: give them again.
        """
        factory_kwargs = {name: kwargs.pop(name, None) for name in _FACTORY_ARGUMENTS}
        if "gradient_steps" in kwargs:  # it replaces the saved ratio
            kwargs = {"updates_per_step": None, "_default_gradient_steps": None} | kwargs
        # The number of envs is known only once the file has been read.
        model = super().load(path, None, *args, **kwargs)
        actor_env = model._make_actor_env(env, **factory_kwargs)
        if actor_env is not None:
            model.set_env(actor_env)
        return model

    def set_env(self, env: EnvSource | ActorVecEnv, force_reset: bool = True) -> None:  # type: ignore[override]
        """Replace the training env.

        :param env: A Gymnasium id, or a function that returns one env.
        :param force_reset: Has no effect, since every `learn()` starts new envs.
        """
        actor_env = self._make_actor_env(env)
        assert actor_env is not None
        super().set_env(actor_env, force_reset)
        self._configure_actors()

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "DistributedD4PG",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Start the actors, train, and stop the actors. The arguments are those of SB3's `learn`."""
        if self.env is None:
            raise ValueError("this model has no env: give load() or set_env() an id or a function")
        self._configure_actors()
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        self._last_obs = None  # so that D4PG resets its env if it continues from this model
        with self._limit_threads(), ExitStack() as stack:
            if self.num_timesteps < total_timesteps:
                stack.enter_context(self._run_actors())
            callback.on_training_start(locals(), globals())
            while self.num_timesteps < total_timesteps:
                start_step = self.num_timesteps
                if not self._collect_transitions(callback, log_interval):
                    break
                update_count = self._rate_limiter.count_due_updates(start_step, self.num_timesteps)
                if update_count and self.num_timesteps > self.learning_starts:
                    self.train(gradient_steps=update_count, batch_size=self.batch_size)
            callback.on_training_end()
        self._record_metrics()
        return self

    def dump_logs(self) -> None:
        """Write the log, with the actors' metrics."""
        if self._actor_pool is not None:
            self._actor_pool.record_metrics(self.logger)
        super().dump_logs()

    def _make_actor_env(self, env: EnvSource | ActorVecEnv | None, **factory_kwargs: Any) -> ActorVecEnv | None:
        if env is None or isinstance(env, ActorVecEnv):
            if any(factory_kwargs.values()):
                raise ValueError(f"{', '.join(_FACTORY_ARGUMENTS)} need an id or a function as env")
            return env
        factory = EnvFactory(env, **factory_kwargs)
        require_ray()
        return ActorVecEnv(factory, self.n_actors, self.envs_per_actor)

    def _setup_model(self) -> None:
        require_count(self.n_actors, "n_actors")
        require_count(self.envs_per_actor, "envs_per_actor")
        self.n_envs = self.n_actors * self.envs_per_actor
        uses_default_ratio = self.gradient_steps in (None, self._default_gradient_steps)
        if uses_default_ratio:
            self.gradient_steps = None  # type: ignore[assignment]
        super()._setup_model()
        self._default_gradient_steps = self.gradient_steps if uses_default_ratio else None
        if self.env is not None:
            self._configure_actors()

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        total_timesteps, callback = super()._setup_learn(*args, **kwargs)
        # D4PG counts the planned updates from `gradient_steps`, which is `updates_per_step` rounded up.
        if self._rate_limiter.count_due_updates(self.learning_starts, total_timesteps) < MIN_COMPILED_UPDATES:
            self._prefers_compilation = False
        return total_timesteps, callback

    def _configure_actors(self) -> None:
        self._validate_actor_settings()
        rollout_rows = self.train_freq.frequency * self.n_envs
        if self.updates_per_step is not None:
            update_ratio = Fraction(str(self.updates_per_step))
            self.gradient_steps = math.ceil(update_ratio * rollout_rows)  # for D4PG, if it continues from this model
        elif self.gradient_steps >= 0:
            update_ratio = Fraction(self.gradient_steps, rollout_rows)
        else:
            update_ratio = Fraction(1)
        self._rate_limiter = RateLimiter(
            update_ratio, self.max_weight_age, self.n_actors, self.envs_per_actor, rollout_rows, self.chunk_steps
        )

    def _validate_actor_settings(self) -> None:
        assert self.env is not None and self.action_noise is not None
        if (self.n_actors, self.envs_per_actor) != (self.env.n_actors, self.env.envs_per_actor):
            raise ValueError("n_actors and envs_per_actor can be changed only through load()")
        buffer = self.replay_buffer
        has_independent_rows = type(buffer) in _ONE_STEP_BUFFERS and not buffer.optimize_memory_usage
        if not (isinstance(buffer, ReplayBuffer) or has_independent_rows):
            raise ValueError(
                f"{type(buffer).__module__}.{type(buffer).__name__} would join steps of different actors: "
                "use sb3_ext.ReplayBuffer or sb3_ext.HerReplayBuffer"
            )
        if self.train_freq.unit != TrainFrequencyUnit.STEP:
            raise ValueError("train_freq must count steps, since the actors' episodes overlap")
        require_count(self.train_freq.frequency, "train_freq")
        require_count(self.max_restarts, "max_restarts", minimum=0)
        for name in ("max_weight_age", "chunk_steps"):
            if getattr(self, name) is not None:
                require_count(getattr(self, name), name)
        for name in ("actor_timeout", "start_timeout"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be a positive number of seconds, not {getattr(self, name)}")
        if self.updates_per_step is not None and not 0 <= self.updates_per_step < math.inf:
            raise ValueError(f"updates_per_step must be a number of at least 0, not {self.updates_per_step}")
        scales = self._get_noise_scales()
        if scales.shape != (self.n_actors,) or not np.all(np.isfinite(scales) & (scales >= 0)):
            raise ValueError(f"noise_scales needs a factor of at least 0 for each of {self.n_actors} actors: {scales}")
        # A noise that does not fit an actor's batch raises here, not in every actor.
        actions = np.zeros((self.envs_per_actor, *self.action_space.shape))  # type: ignore[misc]
        _ = actions + make_actor_noise(self.action_noise, self.envs_per_actor)()

    def _get_noise_scales(self) -> np.ndarray:
        return np.ones(self.n_actors) if self.noise_scales is None else np.array(self.noise_scales, float)

    def _make_actor_specs(self) -> list[ActorSpec]:
        assert self.env is not None
        env_factory = self.env.factory.serialize()
        policy_kwargs = self.policy._get_constructor_parameters()
        streams_by_actor = np.arange(self.n_envs).reshape(self.n_actors, -1)
        return [
            ActorSpec(env_factory, streams, type(self.policy), policy_kwargs, float(noise_scale))
            for streams, noise_scale in zip(streams_by_actor, self._get_noise_scales(), strict=True)
        ]

    @contextmanager
    def _run_actors(self) -> Iterator[None]:
        specs = self._make_actor_specs()
        # With the step count in the seed, a resumed run does not repeat its first episodes.
        rng = np.random.default_rng([np.random.randint(2**31), self.num_timesteps])
        with connect(self.address):
            # These modules import Ray.
            from sb3_ext.distributed.actor_pool import ActorPool
            from sb3_ext.distributed.supervisor import RestartPolicy

            restart_policy = RestartPolicy(self.actor_timeout, self.start_timeout, self.max_restarts)
            pool = ActorPool(self._rate_limiter, restart_policy, self.actor_options or {}, self._make_request)
            with closing(pool):
                pool.start(specs, rng)
                self.start_time = time.time_ns()
                self._actor_pool = pool
                try:
                    yield
                finally:
                    self._actor_pool = None

    def _make_request(self, rows_ahead: int) -> ChunkRequest:
        warm_up_rows = self.learning_starts - self.num_timesteps - rows_ahead if self._is_warming_up() else 0
        warm_up_step_count = math.ceil(warm_up_rows / self.envs_per_actor)
        noise = resize_noise(self.action_noise, 1)  # SB3 has copied its own noise for the envs of all actors
        assert noise is not None
        weights = {name: value.numpy(force=True) for name, value in self.actor.state_dict().items()}
        return ChunkRequest(self._rate_limiter.chunk_steps, warm_up_step_count, noise, rows_ahead, weights)

    def _collect_transitions(self, callback: BaseCallback, log_interval: int | None) -> bool:
        """Replaces SB3's `collect_rollouts`. A step is the next `n_envs` transitions to arrive, from any envs.

        :return: False if the callback stops training. The step at which it does is still stored.
        """
        assert self._actor_pool is not None
        self._actor_pool.set_update_count(self._n_updates)
        callback.on_rollout_start()
        for _ in range(self.train_freq.frequency):
            batch = self._actor_pool.take_rows(self.n_envs)
            self.num_timesteps += self.n_envs
            callback.update_locals(self._get_callback_locals(batch))
            should_continue = callback.on_step()
            self._update_info_buffer(batch.infos, batch.dones)
            self._store_batch(batch)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            skip_noise_steps(self.action_noise, self.n_envs)
            self._end_episodes(np.flatnonzero(batch.dones).tolist(), None, log_interval)  # actors reset the noise
            if not should_continue:
                return False
        callback.on_rollout_end()
        return True

    def _get_callback_locals(self, batch: TransitionBatch) -> dict[str, Any]:
        return {
            "env": self.env,
            "replay_buffer": self.replay_buffer,
            "streams": batch.streams,
            "actions": self.policy.unscale_action(batch.actions),
            "buffer_actions": batch.actions,
            "new_obs": batch.new_observations,
            "rewards": batch.rewards,
            "dones": batch.dones,
            "infos": batch.infos,
        }

    def _store_batch(self, batch: TransitionBatch) -> None:
        if not isinstance(self.replay_buffer, ReplayBuffer):
            self._last_obs = batch.observations
            self._store_transition(
                self.replay_buffer, batch.actions, batch.new_observations, batch.rewards, batch.dones, batch.infos
            )
            self._last_obs = None
            return
        # A new env may start with the last observation of the one it replaces, so its stream is truncated explicitly.
        new_env_rows = np.flatnonzero(batch.is_new_env).tolist()
        for start, stop in pairwise(sorted({0, *new_env_rows, self.n_envs})):
            part = batch.slice_rows(start, stop) if new_env_rows else batch
            if part.is_new_env[0]:
                self.replay_buffer.cut(part.streams[:1])
            next_observations = self._insert_final_observations(part.new_observations, part.dones, part.infos)
            self.replay_buffer.add(
                part.observations, next_observations, part.actions, part.rewards, part.dones, part.infos, part.streams
            )
        self._reward_monitor.update(batch.rewards, batch.dones, self.num_timesteps)

    @classmethod
    def _migrate_data(cls, data: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in super()._migrate_data(data).items() if name not in _UNSAVED_ARGUMENTS}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_UNSAVED_ARGUMENTS, "_actor_pool", "_rate_limiter"]
