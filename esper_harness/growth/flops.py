"""Count the FLOPs of a training step: convolutions and matrix products, as far back as the gradient really goes."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.module_tracker import ModuleTracker

import esper_core as core
from esper_harness.base.nested import all_tensors, to_device
from esper_harness.growth.batches import as_example
from esper_harness.growth.grown_model import GrownModel, Seed
from esper_harness.growth.host_calls import call_host, inspecting, output_part, own_parameters, without_cudnn
from esper_harness.growth.seed_sets import KNOWN_BLUEPRINTS

SAMPLES = 2  # in a seed's counted pass


def convolution_backward(grad: Any, x: Any, weight: Any, *options: Any, out_shape: Any) -> int:
    """Each gradient costs what the forward pass did. Torch's own formula ignores groups in the weight's gradient."""
    transposed, wanted = options[4], options[7]
    positions = math.prod((x if transposed else grad)[2:])
    return 2 * x[0] * positions * math.prod(weight) * sum(wanted[:2])


@contextmanager
def flop_counter() -> Iterator[FlopCounterMode]:
    """Torch's counter, corrected. It is blind to fused attention and RNN kernels, so those run as matrix products."""
    aten = torch.ops.aten
    formulas = {
        aten.convolution_backward: convolution_backward,
        aten.mv: lambda matrix, vector, out_shape: 2 * math.prod(matrix),
    }
    fused = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with (
            without_cudnn(),
            sdpa_kernel(SDPBackend.MATH),
            FlopCounterMode(display=False, custom_mapping=formulas) as counter,
        ):
            yield counter
    finally:
        torch.backends.mkldnn.enabled = fused


class Cost(NamedTuple):
    """For one sample."""

    inference: float
    training: float


def shapes_only(site: core.Site) -> core.Site:
    """All that Esper's own seeds depend on. Hosts share those costs, which take long to count."""
    place = replace(site.place, name="", depth=0.0, kernel_size=1, normalised=False, block_params=0)
    return replace(site, place=place, holder="", source=None)


@functools.lru_cache(maxsize=16384)
def seed_cost(blueprint: core.Blueprint | core.Branch, site: core.Site, input_gradient: bool) -> Cost:
    with core.random_stream(0), core.sizing_device(site), torch.enable_grad():
        seed = core.build_seed(blueprint, site).eval()
        if isinstance(blueprint, core.Branch):
            layout = site.read_layout(blueprint.bypass)
            x = layout.to_grid(layout.noise(SAMPLES))
            more = [site.layout.positions]
        else:
            x = site.layout.to_seed(site.layout.noise(SAMPLES))
            more = []
        forward = 0
        with flop_counter() as counter, suppress(Exception):  # a seed that cannot run here fails if it is planted
            y = seed(x.contiguous().requires_grad_(input_gradient).clone(), *more)
            forward = counter.get_total_flops()
            if isinstance(y, Tensor) and y.requires_grad:
                y.sum().backward()
    return Cost(forward / SAMPLES, counter.get_total_flops() / SAMPLES)


class HostPass(NamedTuple):
    cost: Cost
    output_has_gradient: tuple[bool, ...]  # for each slot, before its own seed
    source_has_gradient: tuple[bool, ...]


WEIGHTS = -1  # among the slots' numbers, it stands for the host's trainable weights
Origins = frozenset[int]  # where a gradient is bound for


class PassCount(NamedTuple):
    """One pass of one sample, with each of its backward FLOPs booked to the origins that it works for."""

    forward: float
    backward: dict[Origins, float]
    output_origins: tuple[Origins, ...]  # for each slot, before its own seed
    source_origins: tuple[Origins, ...]

    def reaching(self, origins: set[int]) -> HostPass:
        """The pass in which only these need a gradient."""
        backward = sum(flops for served, flops in self.backward.items() if served & origins)
        outputs = tuple(bool(own & origins) for own in self.output_origins)
        sources = tuple(bool(own & origins) for own in self.source_origins)
        return HostPass(Cost(self.forward, self.forward + backward), outputs, sources)


def origins_by_node(roots: Iterable[Node | None], leaves: Mapping[Tensor, int]) -> dict[Node | None, Origins]:
    """For every node of autograd's graph under these, the numbers of the `leaves` that its gradient goes on to."""
    origins: dict[Node | None, Origins] = {None: frozenset()}
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node is None or node in origins:
            continue
        following = [other for other, _ in node.next_functions]
        if unknown := [other for other in following if other not in origins]:
            waiting += [node, *unknown]
        elif hasattr(node, "variable") and node.variable in leaves:
            origins[node] = frozenset({leaves[node.variable]})
        else:
            origins[node] = frozenset().union(*(origins[other] for other in following))
    return origins


def backward_only_to(wanted: Collection[Tensor], roots: Sequence[Tensor]) -> None:
    """Other leaves, such as a loss's own weights, keep their gradients. Reentrant checkpointing refuses `inputs=`."""
    leaves = (getattr(node, "variable", None) for node in origins_by_node([x.grad_fn for x in roots], {}))
    gradients = {leaf: leaf.grad for leaf in leaves if leaf is not None and leaf not in wanted}
    try:
        for leaf in gradients:
            leaf.grad = None
        torch.autograd.backward(roots)
    finally:
        for leaf, gradient in gradients.items():
            leaf.grad = gradient


def leave_out_repeats(counter: FlopCounterMode) -> None:
    """From now on it counts a backward pass, but not what checkpointing repeats in it, which runs under autograd."""

    def unless_repeated(formula: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        return 0 if torch.is_grad_enabled() else formula(*args, **kwargs)

    formulas = counter.flop_registry.items()
    counter.flop_registry = {op: functools.partial(unless_repeated, formula) for op, formula in formulas}


class Step(nn.Module):
    """A forward and a backward pass as one call, so that both can run on stand-ins for the host's weights."""

    def __init__(self, host: nn.Module, sites: Sequence[core.Site], probed: bool) -> None:
        super().__init__()
        self.host = host
        self.sites = sites
        self.probed = probed  # whether every slot needs a gradient, as it would with a seed
        self.probes: dict[Tensor, int] = {}
        self.outputs: list[Node | None] = [None] * len(sites)
        self.sources: list[Node | None] = [None] * len(sites)

    def at_source(self, i: int, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not ModuleTracker().is_bw:
            self.sources[i] = getattr(core.first_tensor(args, kwargs), "grad_fn", None)

    def at_slot(self, i: int, module: nn.Module, args: Any, output: Any) -> Any:
        x = core.main_output(output)
        if not ModuleTracker().is_bw:
            self.outputs[i] = x.grad_fn
        if not self.probed:
            return output
        probe = x.new_zeros((), requires_grad=True)
        self.probes[probe] = i
        return core.with_main_output(output, x + probe)

    def forward(self, inputs: core.Inputs, samples: int) -> PassCount:
        backward: dict[Origins, float] = defaultdict(float)
        # The hooks stay for the backward pass, in which activation checkpointing runs the host's blocks again.
        with flop_counter() as counter, ExitStack() as hooks:
            for i, site in enumerate(self.sites):
                place = self.host.get_submodule(site.place.name)
                hooks.enter_context(place.register_forward_hook(functools.partial(self.at_slot, i)))
                if site.source is not None:
                    source, hook = self.host.get_submodule(site.source), functools.partial(self.at_source, i)
                    hooks.enter_context(source.register_forward_pre_hook(hook, with_kwargs=True))
            output = call_host(self.host, inputs)
            logits = output_part(output, "logits")
            sums = [x.float().sum() for x in all_tensors(output if logits is None else logits) if x.requires_grad]
            forward = booked = counter.get_total_flops()
            leave_out_repeats(counter)

            def book(served: Origins, *gradients: Any) -> None:
                nonlocal booked
                backward[served] += (counter.get_total_flops() - booked) / samples
                booked = counter.get_total_flops()

            leaves = dict.fromkeys(self.host.parameters(), WEIGHTS) | self.probes
            origins = origins_by_node([*(x.grad_fn for x in sums), *self.outputs, *self.sources], leaves)
            for node, served in origins.items():
                if node is not None:
                    hooks.enter_context(node.register_hook(functools.partial(book, served)))
            backward_only_to(leaves, sums)
        outputs, sources = (tuple(origins[node] for node in nodes) for nodes in (self.outputs, self.sources))
        return PassCount(forward / samples, dict(backward), outputs, sources)


class FlopMeter:
    """The cost of `model` with any seeds. Meters of equal hosts may share `counts`."""

    def __init__(self, model: GrownModel, example: core.Inputs, counts: dict[Any, PassCount]) -> None:
        self.model = model
        self.example = as_example(example)
        self.counts = counts
        self.passes: dict[Any, HostPass] = {}
        self.costs: dict[Any, Cost] = {}
        self.additions: dict[Any, Cost] = {}
        self.parameters = own_parameters(model.host)
        self.trainable = b""
        self.note_trainable()

    def note_trainable(self) -> bool:
        """A user may freeze or thaw weights at any time. It returns whether they have."""
        earlier = self.trainable
        self.trainable = bytes(p.requires_grad for p in self.parameters)
        return earlier != self.trainable

    def host_pass(self, seeded: tuple[int, ...]) -> HostPass:
        """The host's own cost when the gradient must reach these slots. Two counted passes serve for any slots."""
        key = self.trainable, seeded
        if key not in self.passes:
            self.passes[key] = self.count_host(probed=bool(seeded)).reaching({WEIGHTS, *seeded})
        return self.passes[key]

    def count_host(self, probed: bool) -> PassCount:
        """No weight's gradient is touched."""
        key = self.trainable, probed
        if key not in self.counts:
            host = self.model.host
            step = Step(host, [slot.site for slot in self.model.slots], probed)
            detached = {p: p.detach().requires_grad_(p.requires_grad) for p in step.parameters()}
            # Each layer once. Torch would swap one with two names twice, and leave the stand-in in it.
            stand_ins = {
                name: detached[p]
                for prefix, layer in step.named_modules()
                for name, p in layer.named_parameters(prefix, recurse=False, remove_duplicate=False)
            }
            inputs = to_device(self.example.small, next(host.parameters()).device)
            arguments = inputs, self.example.samples
            with inspecting(host), torch.enable_grad():
                self.counts[key] = torch.func.functional_call(step, stand_ins, arguments, tie_weights=False)
        return self.counts[key]

    def cost(self, seeds: Mapping[int, Seed]) -> Cost:
        """With these seeds, by slot. With none, the twin's."""
        key = self.trainable, *seeds.items()
        if key not in self.costs:
            self.costs[key] = self.count(seeds)
        return self.costs[key]

    def count(self, seeds: Mapping[int, Seed]) -> Cost:
        seeded: tuple[int, ...] = ()
        for i in sorted(seeds):  # a slot that the gradient passes anyway needs no count of its own
            if seeds[i].learns and not self.host_pass(seeded).output_has_gradient[i]:
                seeded += (i,)
        host = self.host_pass(seeded)
        costs = [host.cost]
        for i, seed in seeds.items():
            bypass = self.model.slots[i].blueprints[seed.blueprint].bypass
            key = i, seed, (host.source_has_gradient if bypass else host.output_has_gradient)[i]
            if key not in self.additions:
                self.additions[key] = self.added(*key)
            costs.append(self.additions[key])
        return Cost(*map(sum, zip(*costs, strict=True)))

    def added(self, i: int, seed: Seed, has_gradient: bool) -> Cost:
        site = self.model.slots[i].site
        blueprint = self.model.slots[i].blueprints[seed.blueprint]
        known = blueprint == KNOWN_BLUEPRINTS.get(seed.blueprint)
        cost = seed_cost(blueprint, shapes_only(site) if known else site, seed.joined and has_gradient)
        if not seed.learns:
            return Cost(cost.inference, cost.inference * (1 + has_gradient))
        if not seed.joined:
            return Cost(0.0, cost.training)
        gate = seed.gated * 2 * site.place.width * (site.place.spatial_size if site.place.family != "cnn" else 1)
        return Cost(cost.inference + gate, cost.training + gate * (2 + has_gradient))
