"""Fit new identity seeds to the activations in their slots.

After a ReLU most of a tensor is its mean, and a seed that reads it spends its first steps on moving a bias. So a seed
subtracts each channel's mean from its input. It reads and writes in units of the spread that is left, so that one
rule for its rates suits any host.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import esper_core as core
from esper_core import SeedSlot
from esper_harness.base.nested import all_tensors, map_tensors
from esper_harness.growth.batches import has_rows, unpack
from esper_harness.growth.flops import backward_only_to
from esper_harness.growth.grown_model import GrownModel
from esper_harness.growth.host_calls import call_host, muting, without_cudnn
from esper_harness.growth.lora_seeds import LoraSeed

MIN_ROWS = 32  # samples, or positions of them, that each mean needs
MAX_BATCHES = 32
ENOUGH_SAMPLES = 32  # of a batch, where its tensors in all the slots have more than `FEW_NUMBERS`
FEW_NUMBERS = 1 << 20
MAX_NUMBERS = 16 << 20
# A language model keeps huge values at its first token. Scaled to those, a seed's output would drown every other token.
OUTLIER_NORM = 10.0  # times the median token's
SEQUENCES = ("tokens", "map1d")  # the layouts that may be padded


def counted_positions(
    model: GrownModel, slots: Sequence[SeedSlot], batch: core.Batch, loss: core.LossFunction
) -> dict[SeedSlot, Tensor]:
    """[batch, *positions]: whether the loss depends on each. It never does on padding, however the host masks that."""
    inputs, labels = map_tensors(usable_by_autograd, unpack(batch, model.device))
    counted: dict[SeedSlot, Tensor] = {}
    probes: set[Tensor] = set()  # no gradient goes to anything else

    def note(slot: SeedSlot, gradient: Tensor | None) -> None:
        if gradient is not None and gradient.any():
            counted[slot] = slot.site.layout.to_grid(gradient).ne(0).any(-1)

    def at_slot(slot: SeedSlot, module: nn.Module, args: Any, output: Any) -> Any:
        probes.add(probe := core.main_output(output).new_zeros((), requires_grad=True))
        x = core.main_output(output) + probe
        if x.requires_grad:
            x.register_hook(functools.partial(note, slot))
        return core.with_main_output(output, x)

    with ExitStack() as hooks, torch.enable_grad(), weights_held(model.host):
        for slot in slots:
            place = model.host.get_submodule(slot.site.place.name)
            hooks.enter_context(place.register_forward_hook(functools.partial(at_slot, slot)))
        if (value := loss(call_host(model.host, inputs), labels).float().mean()).requires_grad:
            backward_only_to(probes, [value])
    return counted


@contextmanager
def weights_held(host: nn.Module) -> Iterator[None]:
    trainable = [p for p in host.parameters() if p.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def moments(grid: Tensor, counted: Tensor | None, without_outliers: bool) -> Tensor:
    """[3, width]: for each channel the number of rows, their sum, and the sum of their squares."""
    is_padded = counted is not None and counted.shape == grid.shape[:-1]
    rows = (grid[counted] if is_padded else grid.flatten(0, -2)).float()
    if not len(rows):
        return torch.zeros(3, grid.shape[-1])
    if without_outliers:
        norms = rows.norm(dim=1)
        rows = rows[~(norms > OUTLIER_NORM * norms.median())]
    variance, mean = (x.cpu().double() for x in torch.var_mean(rows, 0, correction=0))
    return len(rows) * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])


def usable_by_autograd(x: Tensor) -> Tensor:
    return x.clone() if x.is_inference() else x


def cut_down(batches: core.Batches, slots: Sequence[SeedSlot]) -> Iterator[core.Batch]:
    """Few enough rows of each batch that a backward pass takes little memory."""
    numbers = sum(slot.site.layout.width * math.prod(slot.site.layout.positions) for slot in slots)
    most = max(2, FEW_NUMBERS // numbers, min(ENOUGH_SAMPLES, MAX_NUMBERS // numbers))
    for batch in batches:
        stride = math.ceil(len(all_tensors(batch)[0]) / most) if has_rows(batch) else 1
        yield map_tensors(operator.itemgetter(slice(None, None, stride)), batch) if stride > 1 else batch


def sample_moments(
    model: GrownModel, slots: Sequence[SeedSlot], batches: core.Batches, loss: core.LossFunction
) -> list[Tensor]:
    """The `moments` of each slot's source and of its target in turn, from as few batches as give enough rows."""
    widths = [layout.width for slot in slots for layout in (slot.site.read_layout(slot.bypass), slot.site.layout)]
    sums = [torch.zeros(3, width, dtype=torch.float64) for width in widths]
    sequences = [slot for slot in slots if slot.site.layout.kind in SEQUENCES]

    def note(index: int, slot: SeedSlot, grid: Tensor) -> None:
        if index not in noted:  # a user's step may run the model twice
            noted.add(index)
            has_own_units = slot.site.layout.kind == "tokens" and not slot.merges  # a LoRA takes only a ratio
            sums[index] += moments(grid, counted.get(slot), without_outliers=has_own_units)

    def at_source(i: int, module: nn.Module, args: Any, kwargs: Any) -> None:
        source = core.first_tensor(args, kwargs)
        assert source is not None
        note(2 * i, slots[i], slots[i].site.read_layout(bypass=True).to_grid(source))

    def at_slot(i: int, module: nn.Module, args: Any, output: Any) -> None:
        grid = slots[i].site.layout.to_grid(core.main_output(output))
        note(2 * i + 1, slots[i], grid)
        if not slots[i].bypass:
            note(2 * i, slots[i], grid)

    for batch in itertools.islice(batches, MAX_BATCHES):
        noted: set[int] = set()
        counted = counted_positions(model, sequences, batch, loss) if sequences else {}
        with ExitStack() as hooks, torch.no_grad():
            for i, slot in enumerate(slots):
                place = model.host.get_submodule(slot.site.place.name)
                hooks.enter_context(place.register_forward_hook(functools.partial(at_slot, i)))
                if slot.bypass:
                    source = model.host.get_submodule(slot.site.source or "")
                    hook = functools.partial(at_source, i)
                    hooks.enter_context(source.register_forward_pre_hook(hook, with_kwargs=True))
            call_host(model.host, unpack(batch, model.device)[0])
        if min(float(own[0, 0]) for own in sums) >= MIN_ROWS:
            break
    return sums


def mean_and_spread(sums: Tensor) -> tuple[Tensor, float]:
    """Each channel's mean, and the root of the channels' mean variance; for a tensor that never varies, its RMS."""
    mean, square = sums[1:] / sums[0]
    spread = float((square - mean.square()).mean().clamp(min=0).sqrt())
    rms = float(square.mean().sqrt())
    return mean, spread if spread > 1e-4 * rms else rms


def centre_seeds(
    model: GrownModel, slots: Sequence[SeedSlot], batches: core.Batches, loss: core.LossFunction, ranks: Any
) -> None:
    """Set each slot's `centre` and `scales`. The `ranks` of a process group pool their data."""
    with (
        torch.compiler.set_stance("force_eager"),
        core.evaluating(model),
        core.random_stream(0, model.device),
        muting(slots),
        without_cudnn(),
    ):
        sums = sample_moments(model, slots, batches, loss)
    if ranks is not None:
        pooled = torch.cat(sums, 1).to(model.device)
        dist.all_reduce(pooled, group=ranks)
        sums = list(pooled.cpu().split([own.shape[1] for own in sums], 1))
    for slot, source, target in zip(slots, sums[::2], sums[1::2], strict=True):
        mean, source_spread = mean_and_spread(source)
        _, target_spread = mean_and_spread(target)
        slot.scales = (1.0, 1.0)
        if not all(1e-6 < spread < 1e6 for spread in (source_spread, target_spread)):  # it is dead, or NaN
            continue
        if isinstance(slot.seed, LoraSeed):
            slot.seed.fit(mean, target_spread / source_spread)
        elif slot.centre is not None:
            slot.centre.copy_(mean)
            slot.scales = (1 / source_spread, target_spread)
