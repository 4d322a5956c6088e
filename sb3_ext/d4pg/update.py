"""One gradient step of D4PG, in the order of the paper's Algorithm 1."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch as th

from sb3_ext.d4pg import losses
from sb3_ext.d4pg.batch import Batch
from sb3_ext.d4pg.distribution import combine_distributions, compute_mean_value, project_distribution
from sb3_ext.d4pg.networks import Actor, CategoricalCritic, record_preactivations
from sb3_ext.d4pg.optimizers import step_optimizer
from sb3_ext.d4pg.runner import UpdateRunner
from sb3_ext.d4pg.support import compute_fixed_points
from sb3_ext.d4pg.target_networks import update_target_networks


def _alias_network(name: str) -> Any:
    """A property, so that replacing `model.actor` and `model.policy.actor` are the same thing."""
    return property(lambda model: getattr(model.policy, name), lambda model, value: setattr(model.policy, name, value))


class UpdateMixin:
    """The methods of `D4PG` that make up an update.

    They only compute on tensors, so the same code runs eagerly, compiled and as a CUDA graph.
    """

    actor: Actor = _alias_network("actor")
    actor_target: Actor = _alias_network("actor_target")
    critic: CategoricalCritic = _alias_network("critic")
    critic_target: CategoricalCritic = _alias_network("critic_target")
    device: th.device
    tau: float
    max_grad_norm: float | None
    weight_decay: float
    behavior_cloning_weight: float
    target_policy_noise: float
    target_noise_clip: float
    _min_weight: float
    _saturation_weight: float
    _uses_bfloat16: bool
    _uses_priorities: bool
    _runner: UpdateRunner

    def update_networks(self, batch: Batch, update_actor: bool, update_targets: bool) -> dict[str, th.Tensor]:
        """One step of the paper's Algorithm 1.

        :param batch: The transitions.
        :param update_actor: False in the steps that `policy_delay` skips.
        :param update_targets: False in the steps that `target_update_interval` skips.
        :return: The tensors from which metrics and priorities are derived.
        """
        critic = self.critic
        with self._autocast():
            with th.no_grad():
                targets = project_distribution(*self.compute_target_distribution(batch), critic.atoms)
            logits = critic(batch.observations, batch.actions, return_logits=True)
        critic_loss = self.compute_critic_loss(batch, logits, targets)
        step_optimizer(critic.optimizer, critic_loss, self.max_grad_norm, self.weight_decay)
        outputs = {"critic_loss": critic_loss.detach()}
        if self._uses_priorities:
            outputs["priorities"] = losses.compute_kl_divergence(logits.detach(), targets)

        if update_actor:
            with self._autocast():
                actions, preactivations = record_preactivations(self.actor, batch.observations)
                logits = critic(batch.observations, actions, return_logits=True)
            q_values = compute_mean_value(logits, critic.atoms)
            if actions.requires_grad:  # not frozen
                actor_loss = self.compute_actor_loss(batch, actions, preactivations, q_values)
                step_optimizer(self.actor.optimizer, actor_loss, self.max_grad_norm, self.weight_decay)
            outputs |= {"actions": actions.detach(), "q_values": q_values.detach()}

        if update_targets:
            update_target_networks(self._runner.target_pairs, self.tau)
        if isinstance(critic, CategoricalCritic):
            critic.track_fixed_points(compute_fixed_points(batch.rewards, batch.discounts))
        return outputs

    def compute_target_distribution(self, batch: Batch) -> tuple[th.Tensor, th.Tensor]:
        """Y = R + γⁿ Z'(x', π'(x')) before its projection: probabilities and their values, each [batch, n_atoms]."""
        next_actions = self.actor_target(batch.next_observations)
        if batch.target_noise is not None:
            noise = self.target_policy_noise * batch.target_noise
            next_actions = (next_actions + noise.clamp(-self.target_noise_clip, self.target_noise_clip)).clamp(-1, 1)
        atoms = self.critic_target.atoms
        probabilities = self.critic_target(batch.next_observations, next_actions, return_logits=True).softmax(dim=2)
        return combine_distributions(probabilities, atoms, self._min_weight), batch.rewards + batch.discounts * atoms

    def compute_critic_loss(self, batch: Batch, logits: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """The scalar that the critic minimizes. Override it to change the loss.

        :param batch: The transitions.
        :param logits: [n_critics, batch, n_atoms], for the batch's observations and actions.
        :param targets: [batch, n_atoms], the projected `compute_target_distribution`.
        """
        return losses.compute_cross_entropy_loss(logits, targets, batch.weights)

    def compute_actor_loss(
        self, batch: Batch, actions: th.Tensor, preactivations: th.Tensor | None, q_values: th.Tensor
    ) -> th.Tensor:
        """The scalar that the actor minimizes. Override it to change the loss.

        :param batch: The transitions.
        :param actions: [batch, n_actions], the actor's output for the batch's observations.
        :param preactivations: The input of `actor.squash`, or None if the actor does not call one.
        :param q_values: [batch], the critics' mean return for `actions`.
        """
        loss = losses.compute_dpg_loss(actions, q_values)
        if preactivations is not None:
            loss = loss + self._saturation_weight * losses.compute_saturation_loss(preactivations)
        if batch.is_demonstration is not None:
            cloning_loss = losses.compute_behavior_cloning_loss(actions, batch.actions, batch.is_demonstration)
            loss = loss + self.behavior_cloning_weight * cloning_loss
        return loss

    def _autocast(self) -> AbstractContextManager:
        return th.autocast(self.device.type, th.bfloat16, cache_enabled=False) if self._uses_bfloat16 else nullcontext()
