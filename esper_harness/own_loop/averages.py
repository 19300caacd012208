"""Keep copies of a host, such as a moving average of its weights, supplied with its seeds."""

import gc
import warnings

from torch import nn
from torch.optim.swa_utils import AveragedModel

import esper_core as core
from esper_harness.growth.grown_model import GrownModel
from esper_harness.growth.host_calls import map_tensors, own_parameters
from esper_harness.own_loop.wrappers import unwrap

__all__: list[str] = []


def is_average_of(host: nn.Module, other: nn.Module) -> bool:
    """Whether a module of the host's class looks like a copy that does not train."""
    ours, theirs = own_parameters(host), own_parameters(other)
    idle = not other.training or not any(p.requires_grad for p in theirs)
    return idle and [p.shape for p in ours] == [p.shape for p in theirs]


def has_an_average(host: nn.Module) -> bool:
    """One that was made before the grower has no link to it, so it has to be looked for."""
    modules = [item for item in gc.get_objects() if type(item) in (AveragedModel, type(host)) and item is not host]
    wrapped = any(type(getattr(item, "module", None)) is type(host) for item in modules)
    return wrapped or any(type(item) is type(host) and is_average_of(host, item) for item in modules)


class Mirrors:
    def __init__(self, model: GrownModel) -> None:
        self.model = model
        self.copies: list[GrownModel] = []
        self.looked_for_averages = False

    def add(self, other: nn.Module, example: core.Inputs, blueprints: core.Blueprints) -> None:
        other = unwrap(other.module if isinstance(other, AveragedModel) else other).host
        example = map_tensors(lambda x: x.to(next(other.parameters()).device), example)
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

    def warn_of_an_average_left_out(self) -> None:
        if self.copies or self.looked_for_averages:
            return
        self.looked_for_averages = True
        if has_an_average(self.model.host):
            warnings.warn(
                "a copy of this model does not get the seeds that are planted after it was made. If it is a moving "
                "average, such as an AveragedModel, call grower.mirror(average) once, or the average will be wrong",
                stacklevel=3,
            )
