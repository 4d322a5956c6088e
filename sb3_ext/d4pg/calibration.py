"""Fits the observation normalizers and the critic's support to the data, between updates."""

import warnings
from collections.abc import Callable

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_ext.d4pg.batch import Batch
from sb3_ext.d4pg.distribution import project_distribution
from sb3_ext.d4pg.networks import CategoricalCritic, Network
from sb3_ext.d4pg.policies import D4PGPolicy
from sb3_ext.d4pg.support import (
    compute_fixed_points,
    expand_support,
    make_initial_support,
    recenter_support,
    shrink_support,
)

NORMALIZER_INTERVAL = 256
NORMALIZER_SAMPLE_COUNT = 2048
RECENTER_INTERVAL = 50
# The support shrinks to the fixed points of a window in which each stored transition is sampled this often on average.
WINDOW_PASSES = 5
MIN_WINDOW_UPDATES = 1000


def is_normalizer_due(update_count: int) -> bool:
    """Often at first, while the replay buffer changes quickly."""
    return update_count % NORMALIZER_INTERVAL == 0 or update_count in (8, 32, 96)


def is_support_due(update_count: int) -> bool:
    return update_count % (10 if update_count < 500 else RECENTER_INTERVAL) == 0


def fit_normalizers(policy: D4PGPolicy, sample_observations: Callable[[int], PyTorchObs], is_first: bool) -> None:
    """Update the statistics of each network and its target, unless the network cannot learn to follow them.

    :param policy: Holds the networks.
    :param sample_observations: Samples a given number of observations from the replay buffer.
    :param is_first: Whether no update has been made yet.
    """
    observations = None
    for network, target in ((policy.actor, policy.actor_target), (policy.critic, policy.critic_target)):
        if not isinstance(network, Network) or not isinstance(target, Network):
            continue
        if is_first and not network.has_initial_weights():
            _protect_pretrained_network(network, target)
        if network.normalizer is None or target.normalizer is None:
            continue
        if _is_learning(network) or not network.normalizer.has_statistics:
            observations = sample_observations(NORMALIZER_SAMPLE_COUNT) if observations is None else observations
            network.update_normalizer(observations)
        target.normalizer.load_state_dict(network.normalizer.state_dict())


@th.no_grad()
def fit_support(
    policy: D4PGPolicy,
    batch: Batch,
    edges: tuple[float | None, float | None],
    compute_targets: Callable[[Batch], tuple[th.Tensor, th.Tensor]],
    update_count: int,
    transition_count: int,
) -> None:
    """Move the atoms of the critic and its target, if they no longer suit the returns.

    :param policy: Holds the networks.
    :param batch: The next batch. Predictions for inputs like these are preserved.
    :param edges: `v_min` and `v_max`, each None if it adapts.
    :param compute_targets: `D4PG.compute_target_distribution`.
    :param update_count: Updates so far.
    :param transition_count: Transitions in the replay buffer.
    """
    critic = policy.critic
    if not isinstance(critic, CategoricalCritic):  # any other module keeps its atoms
        return
    fixed_points = compute_fixed_points(batch.rewards, batch.discounts)
    support = critic.support
    if support is None or policy.critic_target.support != support:  # set_parameters can make them differ
        _start_window(critic, fixed_points)
        support = make_initial_support(fixed_points.numpy(force=True), *edges)
        for network in (critic, policy.critic_target):
            network.initialize_support(support)
        return

    critic.track_fixed_points(fixed_points)
    extremes = np.array(critic.fixed_point_range.tolist())
    new_support = support
    if update_count % RECENTER_INTERVAL == 0 and None in edges and critic.output_layers:
        targets = project_distribution(*compute_targets(batch), critic.atoms)
        new_support = recenter_support(new_support, targets.mean(dim=0).numpy(force=True))
        window_length = max(MIN_WINDOW_UPDATES, WINDOW_PASSES * transition_count / len(batch.actions))
        if critic.window_progress.add_(RECENTER_INTERVAL / window_length) >= 1:
            new_support = shrink_support(new_support, extremes, *edges)
            _start_window(critic, fixed_points)
    new_support = expand_support(new_support, extremes, *edges)
    if new_support != support:
        for network in (critic, policy.critic_target):
            network.remap_support(new_support, batch.observations, batch.actions)


def _start_window(critic: CategoricalCritic, fixed_points: th.Tensor) -> None:
    critic.fixed_point_range.copy_(th.stack(fixed_points.aminmax()))
    critic.window_progress.zero_()


def _is_learning(network: Network) -> bool:
    groups = network.optimizer.param_groups
    return any(group["lr"] > 0 and parameter.requires_grad for group in groups for parameter in group["params"])


def _protect_pretrained_network(network: Network, target: Network) -> None:
    """Keep the inputs that the network was trained on."""
    if network.normalizer is not None and not network.normalizer.is_frozen:
        network.normalizer.is_frozen.fill_(True)
        if not network.normalizer.has_statistics:
            warnings.warn(
                f"the weights of the {type(network).__name__} were changed before the first update, so its "
                "observations stay unnormalized. To normalize them, call its update_normalizer(observations) first",
                stacklevel=2,
            )
    if target.has_initial_weights():
        target.load_state_dict(network.state_dict())
