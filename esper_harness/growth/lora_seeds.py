"""The seed that is exactly a LoRA, and so merges into its layer's weight; and the layers that can have one."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from esper_core import Branch, Layout, Place, Site, UserError, cast
from esper_harness.base.nested import all_tensors
from esper_harness.growth.batches import Example
from esper_harness.growth.host_calls import call_host, inspecting, own_modules
from esper_harness.growth.tracing import Call

LORA_RANK = 4


class LoraSeed(nn.Module):
    """`up @ down`, with no bias. Like other identity seeds it is centred and scaled, but within its matrices."""

    merges = True
    direction: Tensor  # of its input's mean, to which `down` is blind
    gain: Tensor  # the spread of the layer's output over that of its input

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.convolution = site.convolution
        shape = site.read_layout(bypass=True).width, *(site.convolution[0] if site.convolution else ())
        bound = 1 / math.sqrt(math.prod(shape))
        self.down = nn.Parameter(torch.empty(site.rank, math.prod(shape)).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(site.layout.width, site.rank))
        self.register_buffer("direction", torch.zeros(math.prod(shape)))
        self.register_buffer("gain", torch.ones(()))

    def fit(self, mean: Tensor, gain: float) -> None:
        self.direction.copy_(F.normalize(mean.repeat_interleave(len(self.direction) // len(mean)), dim=0))
        self.gain.fill_(gain)

    def matrices(self) -> tuple[Tensor, Tensor]:
        """LoRA's A and B, in the shapes of layers' weights."""
        direction = self.direction.clone()  # DDP rewrites buffers at each pass, also before the last one's backward
        down = self.down - (self.down * direction).sum(1, keepdim=True) * direction
        up = self.up * self.gain.clone()
        if self.convolution:
            return down.unflatten(1, (-1, *self.convolution[0])), up[:, :, None, None]
        return down, up

    def forward(self, grid: Tensor, positions: Sequence[int] = ()) -> Tensor:
        down, up = (cast(matrix, grid.dtype) for matrix in self.matrices())
        if not self.convolution:
            return F.linear(F.linear(grid, down), up)
        return F.conv2d(convolve(grid.movedim(-1, 1), down, self.convolution), up).movedim(1, -1)


def convolve(x: Tensor, weight: Tensor, convolution: tuple[Any, ...]) -> Tensor:
    _, stride, padding, dilation, padding_mode = convolution
    if padding_mode != "zeros":
        x = F.pad(x, (padding[1], padding[1], padding[0], padding[0]), padding_mode)
        padding = 0
    return F.conv2d(x, weight, None, stride, padding, dilation)


def is_on_a_layer(site: Site) -> bool:
    return site.rank > 0


LORA = Branch(LoraSeed, is_on_a_layer, "linear", bypass=True, nonlinear=False)


# --------------------------------------------------------------------------------------------------------------- layers


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's linear layers keep their weight as [inputs, outputs]."""
    return type(layer).__name__ == "Conv1D"


def matrix_of(layer: Any) -> Tensor:
    """[outputs, inputs, *kernel]"""
    return layer.weight.T if is_transposed(layer) else layer.weight


def geometry(layer: nn.Module) -> tuple[Any, ...]:
    """For `Site.convolution`."""
    if not isinstance(layer, nn.Conv2d):
        return ()
    return layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.padding_mode


def why_not_a_matrix(layer: Any) -> str | None:
    if not (isinstance(layer, nn.Linear | nn.Conv2d) or is_transposed(layer)):
        return "is no Linear, Conv1D or Conv2d"
    if not (isinstance(layer.weight, nn.Parameter) and layer.weight.is_floating_point()):
        return "has a weight that is computed or quantised"
    if isinstance(layer, nn.Conv2d) and layer.groups > 1:
        return "is a grouped convolution"
    if isinstance(layer, nn.Conv2d) and isinstance(layer.padding, str) and layer.padding_mode != "zeros":
        return f"has {layer.padding_mode} padding of no fixed size"
    return None


def applies_its_weight(layer: Any, like: Tensor) -> bool:
    """A subclass may do more, such as to standardise its weight or to pad its input."""
    if type(layer).forward in (nn.Linear.forward, nn.Conv2d.forward) or is_transposed(layer):
        return True
    x = torch.randn_like(like, dtype=layer.weight.dtype)
    plain = convolve(x, layer.weight, geometry(layer)) if geometry(layer) else F.linear(x, layer.weight)
    own = layer.forward(x) - layer.forward(torch.zeros_like(x))
    return own.shape == plain.shape and bool((own - plain).norm() <= 0.02 * plain.norm())


class WeightWatch(TorchFunctionMode):
    """Notes the weights with which anything but their own layer computes."""

    def __init__(self) -> None:
        super().__init__()
        self.running: list[Any] = []
        self.used_outside: set[Tensor] = set()

    def enter(self, layer: nn.Module, args: Any) -> None:
        self.running.append(layer.weight)

    def leave(self, *arguments: Any) -> None:
        self.running.pop()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        takes_only_a_dtype = function in (Tensor.to, Tensor.type_as)
        if all_tensors(result):  # and not a weight's shape, say
            used = all_tensors(args[0] if takes_only_a_dtype else [args, kwargs])
            self.used_outside |= {x for x in used if isinstance(x, nn.Parameter)}.difference(self.running)
        return result


def owners_of_weights(host: nn.Module) -> Counter[int]:
    """By address. A layer that two attributes hold counts twice, since peft would replace only one of them."""
    attributes = {}
    for name, module in host.named_modules(remove_duplicate=False):
        parent, _, attribute = name.rpartition(".")
        attributes[host.get_submodule(parent), attribute] = module
    return Counter(p.data_ptr() for module in attributes.values() for p in module.parameters(recurse=False))


@torch.no_grad()
def layer_problems(host: nn.Module, example: Example, calls: Sequence[Call]) -> dict[str, str | None]:
    """For each module, why a seed there could not be merged, or None."""
    modules = own_modules(host)
    problems = {name: why_not_a_matrix(module) for name, module in modules.items()}
    layers: dict[str, Any] = {name: modules[name] for name, problem in problems.items() if not problem}
    owners = owners_of_weights(host)
    inputs = {call.name: call.input for call in calls}
    with inspecting(host), ExitStack() as hooks:
        watch = WeightWatch()
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_pre_hook(watch.enter))
            hooks.enter_context(layer.register_forward_hook(watch.leave))
        with watch:
            call_host(host, example.small)
        for name, layer in layers.items():
            x = inputs.get(name)
            if owners[layer.weight.data_ptr()] > 1:
                problems[name] = "has a weight that is tied to another layer's"
            elif x is None or layer.weight in watch.used_outside:
                problems[name] = "is never called, or has a weight that is used without calling it"
            elif x.ndim < (4 if geometry(layer) else 2) or not x.numel():
                problems[name] = "gets no batch"
            elif not applies_its_weight(layer, x):
                problems[name] = "does more than apply its weight"
    return problems


def named_layers(names: Sequence[str], problems: Mapping[str, str | None]) -> list[str]:
    """As in peft, a name that is no module's may be the end of several."""
    found = []
    for name in names:
        meant = [name] if name in problems else [other for other in problems if other.endswith(f".{name}")]
        if not meant:
            ends = dict.fromkeys(other.rpartition(".")[2] for other, problem in problems.items() if not problem)
            raise UserError(f"slots: the model has no module {name!r}. Its layers' names end in: {' '.join(ends)}")
        if all(problems[other] for other in meant):
            raise UserError(f"slots: {meant[0]!r} {problems[meant[0]]}, so identity.lora could not be merged there")
        found += [other for other in meant if not problems[other]]
    return found


def layer_sites(names: Sequence[str], calls: Sequence[Call], samples: int, rank: int) -> list[Site]:
    """In the order in which they first run. A layer may run several times, and on tensors of any shape."""
    rows: Counter[str] = Counter()
    layers = {call.name: call for call in calls if call.name in names}
    for call in (call for call in calls if call.name in layers):
        if problem := why_not_a_matrix(call.module):
            raise UserError(f"--slots: {call.name!r} {problem}, so identity.lora could not be merged there")
        rows[call.name] += call.output.numel() // len(matrix_of(call.module))
    sites: list[Site] = []
    for name, call in layers.items():
        assert call.input is not None
        weight = matrix_of(call.module)
        convolution = geometry(call.module)
        if convolution:
            layout, source = (Layout("map2d", 0, 1, x.shape[1], tuple(x.shape[2:])) for x in (call.output, call.input))
        else:
            positions = (math.ceil(rows[name] / samples),)
            layout, source = (Layout("tokens", 0, -1, width, positions) for width in weight.shape)
        place = Place(
            name=name,
            family="cnn" if convolution else "transformer",
            depth=len(sites) / max(1, len(layers) - 1),
            width=layout.width,
            spatial_size=max(layout.positions),
            kernel_size=max(weight.shape[2:], default=1),
            normalised=False,
            block_params=weight.numel(),
            layout=layout.kind,
        )
        flags = {"channels_last": False, "masked": True, "causal": True}
        sites.append(Site(place, layout, name, name, source, **flags, rank=rank, convolution=convolution))
    return sites
