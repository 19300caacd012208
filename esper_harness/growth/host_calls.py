"""Call a host of any kind: batches in, outputs out, and the host without its seeds."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper_core import Batch, Inputs, SeedSlot, UserError, evaluating, main_output, random_stream

__all__: list[str] = []


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """For [batch, classes] and for [batch, tokens, classes]."""
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: map_tensors(function, part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [map_tensors(function, part) for part in value]
    return function(value) if isinstance(value, Tensor) else value


def all_tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping | tuple | list):
        return [x for part in (value.values() if isinstance(value, Mapping) else value) for x in all_tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def unpack(batch: Batch, device: torch.device) -> tuple[Inputs, Any]:
    """A batch's inputs and labels, on the device."""
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    if not (is_pair or isinstance(batch, Mapping)) or not all_tensors(batch[0] if is_pair else batch):
        raise UserError("a batch must be (inputs, labels), or a mapping that the model takes as keywords, of tensors")
    # Elsewhere than on CUDA, a copy that does not block can outlive its source.
    batch = map_tensors(lambda x: x.to(device, non_blocking=device.type == "cuda"), batch)
    return (batch, batch.get("labels")) if isinstance(batch, Mapping) else (batch[0], batch[1])


def call_host(host: nn.Module, inputs: Inputs) -> Any:
    if not isinstance(inputs, Mapping):
        return host(inputs) if isinstance(inputs, Tensor) else host(*inputs)
    takes_labels = "labels" in inspect.signature(host.forward).parameters
    return host(**{key: value for key, value in inputs.items() if key != "labels" or takes_labels})


def repeat_first(inputs: Inputs, samples: int) -> Inputs:
    """A batch of the first sample alone. A tensor of another length than the first, such as a mask, stays whole."""
    rows = all_tensors(inputs)[0].shape[:1]
    return map_tensors(lambda x: x[[0] * samples] if x.shape[:1] == rows else x, inputs)


def output_part(output: Any, name: Literal["logits", "loss"]) -> Tensor | None:
    """An output is the logits, a tuple that starts with them, or a mapping or object that names its parts."""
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
        eager = torch.compiler.set_stance("force_eager")
        with eager, evaluating(host), muting(slots_of(host)), random_stream(0, device):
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
