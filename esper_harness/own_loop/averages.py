"""Keep copies of a host, such as a moving average of its weights, supplied with its seeds."""

import gc
import warnings
import weakref

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

import esper_core as core
from esper_harness.growth.grown_model import GrownModel
from esper_harness.growth.host_calls import first_numbers, own_parameters, to_device
from esper_harness.own_loop.anchoring import lift_anchors
from esper_harness.own_loop.wrappers import unwrap

__all__: list[str] = []


def find_copies(host: nn.Module) -> tuple[bool, list[nn.Module]]:
    """Whether the host's class has an `AveragedModel`, and its other instances that no optimiser trains.

    One that was made before the grower has no link to it, so it has to be looked for.
    """
    kinds = (AveragedModel, type(host), torch.optim.Optimizer)
    found = [item for item in gc.get_objects() if issubclass(type(item), kinds) and item is not host]
    found = [item for item in found if vars(item)]  # not one whose making has failed
    averaged = any(type(getattr(item, "module", None)) is type(host) for item in found)
    trained = {p for item in found for group in vars(item).get("param_groups", ()) for p in group["params"]}
    shapes = [p.shape for p in own_parameters(host)]
    alike = [item for item in found if type(item) is type(host) and [p.shape for p in item.parameters()] == shapes]
    return averaged, [item for item in alike if trained.isdisjoint(item.parameters())]


class Mirrors:
    def __init__(self, model: GrownModel) -> None:
        self.model = model
        self.copies: list[GrownModel] = []
        self.looked_for_averages = False
        self.suspects: weakref.WeakKeyDictionary[nn.Module, Tensor] = weakref.WeakKeyDictionary()

    def add(self, other: nn.Module, example: core.Inputs, blueprints: core.Blueprints) -> None:
        other = unwrap(other.module if isinstance(other, AveragedModel) else other).host
        lift_anchors(other)
        example = to_device(example, next(other.parameters()).device)
        names = [slot.site.place.name for slot in self.model.slots]
        self.copies.append(GrownModel(other, names, example, blueprints, self.model.rules))
        self.follow()

    def follow(self) -> None:
        """Each copy gets the host's stages, and the weights of the seeds that are new to it."""
        for mirror in self.copies:
            for ours, theirs in zip(self.model.slots, mirror.slots, strict=True):
                earlier = theirs.seed
                theirs.become(ours.describe(), mirror.neighbour(theirs))
                if theirs.seed is not None and theirs.seed is not earlier:
                    theirs.load_state_dict(ours.state_dict(), strict=False)

    def warn_of_an_average_left_out(self, planted: bool) -> None:
        """A plain copy shows itself as one when its weights move, though nothing trains them."""
        if self.copies:
            return
        left_out = any(not torch.equal(first_numbers(other), numbers) for other, numbers in self.suspects.items())
        if planted and not self.looked_for_averages:
            self.looked_for_averages = True
            left_out, others = find_copies(self.model.host)
            self.suspects.update({other: first_numbers(other) for other in others})
        if left_out:
            self.suspects.clear()
            warnings.warn(
                "a copy of this model does not get the seeds that are planted after it was made. If it is a moving "
                "average, such as an AveragedModel, call grower.mirror(average) once, or the average will be wrong",
                stacklevel=3,
            )
