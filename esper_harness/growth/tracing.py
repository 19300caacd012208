"""Trace a host's forward pass, to learn the `Site` of each slot: its layout, its block and its source."""

import functools
import inspect
import itertools
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from esper_core import CausalAttention, Inputs, Layout, Place, Site, UserError, count_params, first_tensor, main_output
from esper_harness.growth.batches import Example, as_example
from esper_harness.growth.host_calls import call_host, inspecting, model_output, own_modules

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d)
MATRIX_LAYERS = (*CONVOLUTIONS, nn.Linear, nn.Embedding)
ATTENTIONS = (CausalAttention, nn.MultiheadAttention)
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm, nn.InstanceNorm2d, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
WEIGHTED = (*CONVOLUTIONS, nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.RNNBase)
MASK_WORDS = re.compile("mask|cache|past")


@dataclass(frozen=True, slots=True)
class Call:
    """One run of one module, in a forward pass of an `Example`."""

    name: str
    module: nn.Module
    started: int  # on a clock that ticks whenever a module starts or finishes
    finished: int
    input: Tensor | None  # the first tensor
    tensor_inputs: int
    output: Any
    input_batch_axis: int | None = None  # None unless exactly one axis follows the batch size
    output_batch_axis: int | None = None


def record_calls(host: nn.Module, inputs: Inputs) -> list[Call]:
    """The host's own comes last. A user's step may call only its parts. If it calls one again, that is left out."""
    calls: list[Call] = []
    running: list[tuple[int, nn.Module]] = []
    outermost: set[nn.Module] = set()  # that have run
    clock = itertools.count()

    def finish(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        is_repeat = running[0][1] in outermost or host in outermost
        started, _ = running.pop()
        tensors = {id(value) for value in (*args, *kwargs.values()) if isinstance(value, Tensor)}
        if not is_repeat:
            calls.append(Call(name, module, started, next(clock), first_tensor(args, kwargs), len(tensors), output))
        if not running:
            outermost.add(module)

    with ExitStack() as hooks, torch.no_grad(), inspecting(host):
        for name, module in own_modules(host).items():
            hooks.enter_context(module.register_forward_pre_hook(lambda it, _: running.append((next(clock), it))))
            hooks.enter_context(module.register_forward_hook(functools.partial(finish, name), with_kwargs=True))
        output = call_host(host, inputs)
    if host not in outermost:
        calls.append(Call("", host, -1, next(clock), None, 0, model_output(output)))
    return calls


def batch_axis(small: Any, large: Any) -> int | None:
    if not (isinstance(small, Tensor) and isinstance(large, Tensor)):
        return None
    axes = [axis for axis, (a, b) in enumerate(zip(small.shape, large.shape, strict=False)) if a != b]
    return axes[0] if len(axes) == 1 else None


def trace(host: nn.Module, inputs: Inputs | Example) -> list[Call]:
    """Every submodule's run, in the order in which they finish. A pass with more samples finds the batch axes."""
    example = as_example(inputs)
    if example.large is None:
        return [replace(call, input_batch_axis=0, output_batch_axis=0) for call in record_calls(host, example.small)]
    larger = {call.name: call for call in record_calls(host, example.large)}
    calls = record_calls(host, example.small)
    for i, call in enumerate(calls):
        other = larger.get(call.name, call)
        output_axis = batch_axis(main_output(call.output), main_output(other.output))
        calls[i] = replace(call, input_batch_axis=batch_axis(call.input, other.input), output_batch_axis=output_axis)
    return calls


def is_activation(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.ndim in (2, 3, 4)


def slot_problems(host: nn.Module, calls: Sequence[Call]) -> dict[str, str | None]:
    """For each module, why it cannot have a slot, or None."""
    problems: dict[str, str | None] = dict.fromkeys(own_modules(host), "never fires")
    runs = Counter(call.name for call in calls)
    for call in calls:
        y = main_output(call.output)
        problem = None
        if runs[call.name] > 1:
            problem = f"fires {runs[call.name]} times in one forward pass"
        elif not isinstance(y, Tensor):
            problem = f"returns a {type(y).__name__}"
        elif not is_activation(y):
            problem = f"returns a {y.dtype} tensor with {y.ndim} axes"
        elif call.output_batch_axis is None:
            problem = "returns a tensor without exactly one batch axis"
        problems[call.name] = problem
    del problems[""]
    return problems


def check_slot_names(names: Sequence[str], problems: Mapping[str, str | None]) -> None:
    for name in names:
        if name not in problems:
            valid = " ".join(other for other, problem in problems.items() if not problem)
            raise UserError(f"--slots: the host has no module {name!r}. Valid names: {valid}")
        if names.count(name) > 1:
            raise UserError(f"--slots: {name!r} is listed twice")
        if problems[name]:
            raise UserError(f"--slots: {name!r} {problems[name]}; a slot must fire once and get one float tensor")


def find_layout(x: Tensor, batch: int, features_last: bool, width: int) -> Layout:
    """The features are at whichever end has `width` of them; if both have, or neither, as `features_last` says."""
    others = [axis for axis in range(x.ndim) if axis != batch]
    ends = (others[-1], others[0]) if features_last else (others[0], others[-1])
    features = next((axis for axis in ends if x.shape[axis] == width), ends[0])
    positions = tuple(x.shape[axis] for axis in others if axis != features)
    kind = ("vector", "tokens" if features == others[-1] else "map1d", "map2d")[len(positions)]
    return Layout(kind, batch, features, x.shape[features], positions)


def output_layout(call: Call, calls: Sequence[Call]) -> Layout:
    """The last layer with weights tells where the features are."""
    y = main_output(call.output)
    layers = [c for c in calls if isinstance(c.module, WEIGHTED)]
    writer = next((c for c in reversed(layers) if c.finished <= call.finished), None)
    if writer is None:
        return find_layout(y, call.output_batch_axis or 0, y.ndim < 4, 0)
    written = main_output(writer.output)
    first = isinstance(writer.module, CONVOLUTIONS)
    width = written.shape[1 if first else -1]
    if isinstance(writer.module, nn.LayerNorm) and type(writer.module) is not nn.LayerNorm:  # such as a LayerNorm2d
        first = written.ndim == 4
        width = writer.module.normalized_shape[-1]
    first |= y.ndim == 4 and written.ndim != 4  # tokens that were folded into a map
    return find_layout(y, call.output_batch_axis or 0, not first, width)


def input_layout(call: Call, calls: Sequence[Call]) -> Layout:
    """The next layer with weights tells where the features are."""
    assert call.input is not None
    reader = next((c for c in calls if isinstance(c.module, WEIGHTED) and c.started >= call.started), call)
    convolves = isinstance(reader.module, CONVOLUTIONS)
    width = 0 if reader.input is None else reader.input.shape[1 if convolves else -1]
    if isinstance(reader.module, nn.LayerNorm):  # a subclass may take its channels first
        width = reader.module.normalized_shape[-1]
    return find_layout(call.input, call.input_batch_axis or 0, not convolves and call.input.ndim < 4, width)


def follow_a_feature(
    host: nn.Module, inputs: Inputs, calls: Sequence[Call], call: Call, of_input: bool
) -> Tensor | None:
    """How a call's input or output changes when the last matrix layer before it changes its first feature."""
    moment = call.started if of_input else call.finished
    writers = [c for c in calls if isinstance(c.module, MATRIX_LAYERS) and c.finished <= moment]
    if not writers:
        return None

    def raise_first_feature(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        output = output.clone()
        output.select(1 if isinstance(module, CONVOLUTIONS) else -1, 0).add_(1 + 2 * output.abs().max())
        return output

    with writers[-1].module.register_forward_hook(raise_first_feature):
        other = next((c for c in record_calls(host, inputs) if c.name == call.name), call)
    before, after = (c.input if of_input else main_output(c.output) for c in (call, other))
    assert before is not None and after is not None
    return (after - before).abs().float()


def checked_layout(layout: Layout, change: Callable[[], Tensor | None]) -> Layout:
    """Where a tensor is as long at both ends, as a square map may be, the `change` of one feature shows their axis."""
    axes = [axis for axis in range(2 + len(layout.positions)) if axis != layout.batch_axis]
    other = axes[0] if layout.feature_axis == axes[-1] else axes[-1]
    if not layout.positions or layout.positions[0 if other == axes[0] else -1] != layout.width:
        return layout
    seen = change()
    if seen is None or not seen.select(other, 0).sum() > 1.2 * seen.select(layout.feature_axis, 0).sum():
        return layout
    return find_layout(seen, layout.batch_axis, other == axes[-1], layout.width)


def find_source(call: Call, since: int, calls: Sequence[Call]) -> Call | None:
    """Where the block begins that ends in `call`. The previous slot finished at `since`; for the first slot, at -1."""
    root = calls[-1]
    runs = Counter(c.name for c in calls)
    usable = [c for c in calls if runs[c.name] == 1 and is_activation(c.input) and c.input_batch_axis is not None]
    usable = sorted((c for c in usable if c.started <= call.started), key=lambda c: c.started)
    if since < 0 and usable and usable[0] is root:  # the data itself, at a submodule if one gets it unchanged
        return next((c for c in usable[1:] if c.input is root.input), root)
    if count_params(call.module):
        return next((c for c in usable if c is call), None)
    return next((c for c in usable if c is not root and c.started > since and count_params(c.module)), None)


def find_holder(call: Call, calls: Sequence[Call], modules: Mapping[str, nn.Module]) -> str:
    """The last plain layer with weights up to this call, or else the next one, or else any module with weights."""
    weighted = [name for name, module in modules.items() if list(module.parameters(recurse=False))]
    runs = Counter(c.name for c in calls)
    parents = {name.rpartition(".")[0] for name in modules if name}
    layers = [c for c in calls if c.name in weighted and c.name not in parents and runs[c.name] == 1]
    before = [c.name for c in reversed(layers) if c.finished <= call.finished]
    return [*before, *(c.name for c in layers), *weighted][0]


def may_use_masks(calls: Sequence[Call]) -> bool:
    """Whether the host takes more than its data, or takes a sequence and has a part that takes a mask or a cache."""
    root = calls[-1]
    if len(inspect.signature(root.module.forward).parameters) > 1:
        return True
    if root.input is not None and root.input.ndim == 4:
        return False
    kinds = {type(call.module) for call in calls}
    named = any(MASK_WORDS.search(name) for kind in kinds for name in inspect.signature(kind.forward).parameters)
    return named or any(call.tensor_inputs > 1 for call in calls)


def describe_place(name: str, depth: float, layout: Layout, block: Sequence[nn.Module]) -> Place:
    size = max(layout.positions, default=1)
    kernels = [max(module.kernel_size) for module in block if isinstance(module, CONVOLUTIONS)]
    kernels += [size for module in block if isinstance(module, ATTENTIONS)]
    return Place(
        name=name,
        family="cnn" if layout.kind == "map2d" else "transformer",
        depth=depth,
        width=layout.width,
        spatial_size=size,
        kernel_size=max([1, *kernels]),
        normalised=any(isinstance(module, NORMS) for module in block),
        block_params=sum(p.numel() for module in set(block) for p in module.parameters(recurse=False)),
        layout=layout.kind,
    )


def opening_norm(block: Call, calls: Sequence[Call]) -> Call | None:
    """In a pre-norm transformer block, the norm through which its attention reads the block's input."""
    inside = (c for c in calls if block.started < c.started < block.finished and count_params(c.module))
    first = min(inside, key=lambda c: c.finished, default=None)
    if first is None or block.input is None or block.input.ndim != 3 or first.input is not block.input:
        return None
    is_norm = isinstance(first.module, nn.LayerNorm) or type(first.module).__name__.endswith(("RMSNorm", "LayerNorm"))
    return first if is_norm else None


def paired_names(names: Sequence[str], calls: Sequence[Call]) -> set[str]:
    """The blocks among these whose opening norm is among them too, and those norms."""
    norms = {call.name: opening_norm(call, calls) for call in calls if call.name in names}
    return {name for block, norm in norms.items() if norm and norm.name in names for name in (block, norm.name)}


def probe(
    host: nn.Module, names: Sequence[str], example: Inputs | Example, calls: Sequence[Call], pairs: bool = False
) -> list[Site]:
    """The site of each named module, in the order in which they run. With `pairs`, some may be `Site.paired`."""
    modules = own_modules(host)
    check_slot_names(names, slot_problems(host, calls))
    masked = may_use_masks(calls)
    causal = calls[-1].input is None or calls[-1].input.ndim < 4
    channels_last = any(p.ndim == 4 and p.stride(3) != 1 for p in host.parameters())
    paired = paired_names(names, calls) if pairs else set()
    follow = functools.partial(follow_a_feature, host, as_example(example).small, calls)
    sites: list[Site] = []
    since = -1
    for call in (call for call in calls if call.name in names):
        layout = checked_layout(output_layout(call, calls), functools.partial(follow, call, of_input=False))
        source = call if call.name in paired else find_source(call, since, calls)
        block = [c.module for c in calls if since < c.finished <= call.finished]
        place = describe_place(call.name, len(sites) / max(1, len(names) - 1), layout, block)
        holder = find_holder(call, calls, modules)
        source_layout = None
        if source:
            change = functools.partial(follow, source, of_input=True)
            source_layout = checked_layout(input_layout(source, calls), change)
        site = Site(
            place, layout, holder, source.name if source else None, source_layout, channels_last, masked, causal
        )
        sites.append(replace(site, paired=call.name in paired))
        since = call.finished
    return sites
