"""What a controller is not offered in a user's loop.

It may not remove seeds that a loss speaks for, where the metric does not. The metric may be a guess, or lower may be
better, and the validation loss may not be the one that is trained on.
"""

from esper_core import Action, Op
from esper_harness.growth.epoch_cycle import Growth, noise_points
from esper_harness.growth.grown_model import Group, contribution_of
from esper_harness.growth.host_calls import MOSTLY_FROZEN
from esper_harness.growth.observe_identity import group_contribution, rent_of_keeping

CLEAR_FALL = 0.1  # a share of the training loss


def only_training_has_gained(growth: Growth, group: Group) -> bool:
    """Since these seeds joined. Then the validation does not measure what the user trains, or the model overfits."""
    progress = growth.progress
    joined = max(0, progress.epoch - group[0].state.age)
    if not progress.epoch:
        return False
    earlier = progress.epoch_train_losses[max(1, joined)]  # none is known from before the first epoch
    has_fallen = progress.epoch_train_losses[-1] < earlier - CLEAR_FALL * abs(earlier)
    return has_fallen and progress.losses[-1] >= progress.losses[joined]


def is_spared(growth: Growth, group: Group, loss_decides: bool) -> bool:
    """`loss_decides` says that the user has chosen a loss, and no metric."""
    if group[0].state.alpha == 0:
        return False
    if growth.progress.unmeasured_epochs:
        return True
    seen = growth.measured
    metric_agrees = not loss_decides and contribution_of(group) > noise_points(seen.labels)
    lowers_loss = seen.slots[growth.model.slots.index(group[0])].lowers_loss
    return not metric_agrees and (lowers_loss or only_training_has_gained(growth, group))


def spared_slots(growth: Growth, loss_decides: bool) -> set[int]:
    groups = (group for group in growth.model.groups() if is_spared(growth, group, loss_decides))
    return {growth.model.slots.index(slot) for group in groups for slot in group}


def is_wasteful(growth: Growth, action: Action) -> bool:
    """Plantings that agents learn to choose on the zoo's small hosts, and that real ones gain nothing from.

    Beside a block's attention, a convolution does what a low-rank seed does, at four times the size. Beside a group in
    a frozen host, any seed triples the cost of measuring.
    """
    if action.op != Op.GERMINATE:
        return False
    state = growth.state
    convolves_tokens = growth.model.slots[action.slot].site.paired and state.blueprints[action.blueprint].kind == "conv"
    return convolves_tokens or (bool(state.groups) and state.trainable_share < MOSTLY_FROZEN)


def offered_actions(growth: Growth, loss_decides: bool, to_an_agent: bool) -> tuple[Action, ...]:
    spared = spared_slots(growth, loss_decides)
    legal = [action for action in growth.state.legal if action.op != Op.CULL or action.slot not in spared]
    return tuple(action for action in legal if not (to_an_agent and is_wasteful(growth, action)))


def has_seeds_in_doubt(growth: Growth, loss_decides: bool) -> bool:
    """Those that may be culled, and do not earn their rent. Only they need to be measured for each decision."""
    state = growth.state
    slots = (action.slot for action in offered_actions(growth, loss_decides, False) if action.op == Op.CULL)
    return any(group_contribution(state, slot) <= rent_of_keeping(state, slot) for slot in slots)
