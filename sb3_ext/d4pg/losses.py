"""D4PG's losses (Barth-Maron et al. 2018, https://arxiv.org/abs/1804.08617), as pure functions of tensors."""

import torch as th


def compute_cross_entropy_loss(logits: th.Tensor, targets: th.Tensor, weights: th.Tensor | None = None) -> th.Tensor:
    """The critic's loss d(Y, Z(x, a)) of Algorithm 1, averaged over the critics and the batch.

    :param logits: [n_critics, batch, n_atoms], the predicted distributions Z.
    :param targets: [batch, n_atoms], the projected target distributions Y.
    :param weights: [batch], the importance weights of prioritized replay.
    """
    weighted_targets = targets if weights is None else weights[:, None] * targets
    return (weighted_targets * logits.log_softmax(dim=2)).sum() / -(len(logits) * len(targets))


def compute_kl_divergence(logits: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """[batch] priorities: unlike the cross-entropy, KL(Y ‖ Z) is 0 for a correct prediction."""
    return (th.xlogy(targets, targets) - targets * logits.log_softmax(dim=2)).sum(dim=2).mean(dim=0)


def compute_dpg_loss(actions: th.Tensor, q_values: th.Tensor) -> th.Tensor:
    """A loss whose gradient is the deterministic policy gradient -E[∇θ π(x) ∇a Q(x, a)] of Algorithm 1.

    ∇a Q is divided by its mean absolute value in the batch, so the weights of other terms of the actor's loss do not
    depend on the scale of the rewards.

    :param actions: [batch, n_actions], π(x).
    :param q_values: [batch], computed from `actions`.
    """
    (dq_da,) = th.autograd.grad(q_values.sum(), actions, retain_graph=True)
    mean_abs_dq_da = dq_da.abs().mean().clamp(min=1e-30)
    return (dq_da / (mean_abs_dq_da * -len(actions)) * actions).sum()


def compute_saturation_loss(preactivations: th.Tensor) -> th.Tensor:
    """The mean squared norm of the actor's output before the tanh, [batch, n_actions]."""
    return (preactivations * preactivations).sum() / len(preactivations)


def compute_behavior_cloning_loss(actions: th.Tensor, stored_actions: th.Tensor, mask: th.Tensor) -> th.Tensor:
    """The mean squared distance to the demonstrated actions.

    :param actions: [batch, n_actions], π(x).
    :param stored_actions: [batch, n_actions], from the replay buffer.
    :param mask: [batch], true for demonstrations.
    """
    return (mask * (actions - stored_actions).square().sum(dim=1)).sum() / mask.sum().clamp(min=1)
