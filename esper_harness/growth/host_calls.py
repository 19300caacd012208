"""Call a host of any kind: batches in, outputs out, and the host without its seeds."""

import copy
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper_core import Batch, Inputs, SeedSlot, UserError, evaluating, main_output, random_stream

__all__: list[str] = []

MOSTLY_FROZEN = 0.5  # the trainable share of a host


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """For [batch, classes] and for [batch, tokens, classes]."""
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


LABEL_NAME = re.compile(r".*label.*|(start|end)_positions|targets?|y")


class Keywords(dict[str, Any]):
    """Inputs that the host gets whole, with any labels among them."""


class Through(NamedTuple):
    """Inputs that reach the host through a trainer's own step. `run(batch)` gives an `Outcome`."""

    run: Callable[[Any], Any]
    batch: Any


@dataclass(frozen=True, slots=True)
class Outcome:
    output: Any  # the model's
    loss: Tensor


def model_output(output: Any) -> Any:
    return output.output if isinstance(output, Outcome) else output


class Example(NamedTuple):
    """One input in two sizes, which show where a model's tensors have their samples."""

    small: Inputs
    large: Inputs | None  # None if it cannot be resized. Every tensor's first axis then counts as its samples
    samples: int = 2  # in the small one


def is_record(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type)


def parts_of(value: Any) -> list[Any] | None:
    """What a container holds, or None for anything else."""
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.values())
    return [getattr(value, item.name) for item in fields(value)] if is_record(value) else None


def with_parts(container: Any, parts: list[Any]) -> Any:
    """A container of the same class, which holds these instead."""
    if isinstance(container, tuple | list):
        return container._make(parts) if hasattr(container, "_make") else type(container)(parts)
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return dict(zip(container, parts, strict=True))
    other = copy.copy(container)
    if isinstance(container, Mapping):
        for key, part in zip(container, parts, strict=True):
            other[key] = part
    else:
        for item, part in zip(fields(container), parts, strict=True):
            object.__setattr__(other, item.name, part)
    return other


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    parts = parts_of(value)
    return value if parts is None else with_parts(value, [map_tensors(function, part) for part in parts])


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):  # elsewhere than on CUDA, a copy that does not block can outlive its source
        return value.to(device, non_blocking=device.type == "cuda")
    if hasattr(value, "to") and not isinstance(value, Mapping):  # such as a packed sequence, or a graph
        return value.to(device)
    parts = parts_of(value)
    return value if parts is None else with_parts(value, [to_device(part, device) for part in parts])


def all_tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [x for part in parts_of(value) or () for x in all_tensors(part)]


def leaves(value: Any) -> list[Any]:
    parts = parts_of(value)
    return [value] if parts is None else [leaf for part in parts for leaf in leaves(part)]


def has_rows(batch: Batch) -> bool:
    """Whether it is all tensors, with one row for each sample."""
    parts = [part for part in leaves(batch) if part is not None and not callable(part)]
    return all(isinstance(x, Tensor) and x.ndim and len(x) == len(parts[0]) for x in parts)


def label_names(batch: Mapping[str, Any]) -> list[str]:
    return ["labels"] if "labels" in batch else [name for name in batch if LABEL_NAME.fullmatch(name)]


def labels_of(batch: Mapping[str, Any]) -> Any:
    """One entry; a dict of several, such as an answer's start and end; or None."""
    found = {name: batch[name] for name in label_names(batch)}
    return found if len(found) > 1 else next(iter(found.values()), None)


def unpack(batch: Batch, device: torch.device) -> tuple[Inputs, Any]:
    """A batch's inputs and labels, on the device."""
    if isinstance(batch, Mapping):
        batch = to_device(batch, device)
        return batch, labels_of(batch)
    if not (isinstance(batch, tuple | list) and len(batch) == 2):
        raise UserError("a batch must be (inputs, labels), or a mapping that the model takes as keywords, of tensors")
    return to_device(batch[0], device), to_device(batch[1], device)


def call_host(host: nn.Module, inputs: Inputs) -> Any:
    if isinstance(inputs, Through):
        return inputs.run(inputs.batch)
    if not isinstance(inputs, Mapping):
        return host(inputs) if isinstance(inputs, Tensor) else host(*inputs)
    takes_labels = isinstance(inputs, Keywords) or "labels" in inspect.signature(host.forward).parameters
    return host(**{key: value for key, value in inputs.items() if key != "labels" or takes_labels})


def repeat_first(inputs: Inputs, samples: int) -> Inputs:
    """A batch of the first sample alone. A tensor of another length than the first, such as a mask, stays whole."""
    rows = all_tensors(inputs)[0].shape[:1]
    return map_tensors(lambda x: x[[0] * samples] if x.shape[:1] == rows else x, inputs)


def as_example(inputs: Inputs | Example) -> Example:
    return inputs if isinstance(inputs, Example) else Example(repeat_first(inputs, 2), repeat_first(inputs, 3))


def concatenated(batches: Sequence[Any], filler: float = 0) -> Any:
    """Batches of one structure as one. Shorter sequences are padded with `filler`, and single numbers are stacked."""

    def join(tensors: Sequence[Tensor]) -> Tensor:
        tensors = torch.atleast_1d(tensors)
        shape = [max(sizes) for sizes in zip(*(x.shape[1:] for x in tensors), strict=True)]
        whole = tensors[0].new_full((sum(map(len, tensors)), *shape), filler)
        for x, rows in zip(tensors, whole.split([len(x) for x in tensors]), strict=True):
            rows[tuple(map(slice, x.shape))] = x
        return whole

    columns = iter(list(zip(*map(all_tensors, batches), strict=True)))
    return map_tensors(lambda _: join(next(columns)), batches[0])


def first_numbers(weights: Iterable[Tensor]) -> Tensor:
    """A few of each: enough to tell whether they have changed."""
    return torch.cat([p.detach().flatten()[:4].to("cpu", torch.float32) for p in weights])


def output_part(output: Any, name: Literal["logits", "loss"]) -> Tensor | None:
    """An output is the logits, a tuple that starts with them, or a mapping or object that names its parts."""
    if isinstance(output, Outcome):
        return output.loss if name == "loss" else output_part(output.output, name)
    if isinstance(output, Mapping):
        return output.get(name)
    if isinstance(main_output(output), Tensor) and not hasattr(output, name):
        return main_output(output) if name == "logits" else None
    return getattr(output, name, None)


def slots_of(host: nn.Module) -> list[SeedSlot]:
    return [module for module in host.modules() if isinstance(module, SeedSlot)]


def own_modules(host: nn.Module) -> dict[str, nn.Module]:
    """The host's modules by name, without its slots and seeds."""
    return dict(host.named_modules(memo=set(slots_of(host))))


def own_parameters(host: nn.Module) -> list[nn.Parameter]:
    return list(dict.fromkeys(p for module in own_modules(host).values() for p in module.parameters(recurse=False)))


@contextmanager
def muting(slots: Iterable[SeedSlot]) -> Iterator[None]:
    """For a while, the host runs as if these slots were empty."""
    slots = [slot for slot in slots if not slot.muted]
    for slot in slots:
        slot.muted = True
    try:
        yield
    finally:
        for slot in slots:
            slot.muted = False


@contextmanager
def inspecting(host: nn.Module) -> Iterator[None]:
    """The bare host in eval mode, with every submodule really called. It leaves no trace on the random stream."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    device = next(host.parameters()).device
    try:
        with (
            torch.compiler.set_stance("force_eager"),
            evaluating(host),
            muting(slots_of(host)),
            random_stream(0, device),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """For a backward pass in eval mode, which cuDNN refuses through an RNN."""
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def trainable_share(host: nn.Module) -> float:
    weights = own_parameters(host)
    return sum(p.numel() for p in weights if p.requires_grad) / sum(p.numel() for p in weights)


def is_mostly_frozen(host: nn.Module) -> bool:
    return trainable_share(host) < MOSTLY_FROZEN
