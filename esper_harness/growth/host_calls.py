"""Call a host of any kind, read its output, and see it without its seeds."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper_core import Inputs, SeedSlot, evaluating, main_output, random_stream
from esper_harness.growth.batches import Keywords, Through

MOSTLY_FROZEN = 0.5  # the trainable share of a host


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """For [batch, classes] and for [batch, tokens, classes]."""
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


@dataclass(frozen=True, slots=True)
class Outcome:
    output: Any  # the model's
    loss: Tensor


def model_output(output: Any) -> Any:
    return output.output if isinstance(output, Outcome) else output


def call_host(host: nn.Module, inputs: Inputs) -> Any:
    if isinstance(inputs, Through):
        return inputs.run(inputs.batch)
    if not isinstance(inputs, Mapping):
        return host(inputs) if isinstance(inputs, Tensor) else host(*inputs)
    takes_labels = isinstance(inputs, Keywords) or "labels" in inspect.signature(host.forward).parameters
    return host(**{key: value for key, value in inputs.items() if key != "labels" or takes_labels})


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
