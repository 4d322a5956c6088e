"""SB3's DQN, with importance weights in its loss, and TD errors reported to the replay buffer."""

import math
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium.vector import VectorEnv
from stable_baselines3 import DQN
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.dqn.policies import DQNPolicy
from torch.nn import functional

from sb3_ext.replay.learner import ReplayLearner
from sb3_ext.replay.protocols import WeightedSamples
from sb3_ext.td_control.policies import QCnnPolicy, QMultiInputPolicy, QPolicy


class QLearning(ReplayLearner, DQN):  # type: ignore[misc]
    """Q-learning (Watkins 1989) from replay: the target is R + γ max Q'(s', ·), with Q' the target network.

    It takes the arguments of SB3's `DQN`, and unlike it supports prioritized replay and `RelevanceBuffer`.

    :param policy: As in `DQN`.
    :param env: As in `DQN`.
    :param reward_scale: Multiplies the rewards in the targets, and so the Q-values. Logged returns are not scaled.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": QPolicy,
        "CnnPolicy": QCnnPolicy,
        "MultiInputPolicy": QMultiInputPolicy,
    }
    _needs_next_actions = False

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | VectorEnv | str,
        *args: Any,
        reward_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        if not 0 < reward_scale < math.inf:
            raise ValueError(f"reward_scale must be finite and above 0, not {reward_scale}")
        self.reward_scale = reward_scale
        super().__init__(policy, env, *args, **kwargs)  # type: ignore[arg-type]

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Make `gradient_steps` updates, each on a new batch of `batch_size` transitions."""
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        losses = []
        for _ in range(gradient_steps):
            weighted_samples = self._sample_batch(batch_size, self._needs_next_actions)
            losses.append(self._update_q_network(weighted_samples))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", np.mean(losses))

    def _update_q_network(self, weighted_samples: WeightedSamples) -> float:
        batch = weighted_samples.samples
        with th.no_grad():
            discounts = self.gamma if batch.discounts is None else batch.discounts
            next_values = self._compute_next_values(weighted_samples)
            targets = self.reward_scale * batch.rewards + (1 - batch.dones) * discounts * next_values
        values = self.q_net(batch.observations).gather(1, batch.actions.long())
        losses = functional.smooth_l1_loss(values, targets, reduction="none").flatten()
        loss = (losses if weighted_samples.weights is None else weighted_samples.weights * losses).mean()
        if not math.isfinite(loss.item()):
            raise FloatingPointError(f"the loss is {loss.item()} at update {self._n_updates}: training has diverged")

        self.policy.optimizer.zero_grad()
        loss.backward()
        th.nn.utils.clip_grad_norm_(self.q_net.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()
        self._n_updates += 1
        self._update_priorities(weighted_samples, (targets - values).abs())
        return loss.item()

    def _compute_next_values(self, weighted_samples: WeightedSamples) -> th.Tensor:
        """Return the value [batch, 1] that each target bootstraps from."""
        return self.q_net_target(weighted_samples.samples.next_observations).amax(dim=1, keepdim=True)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train, as SB3's `learn` does. `tb_log_name` defaults to the name of the class."""
        name = tb_log_name or type(self).__name__
        return super().learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)
