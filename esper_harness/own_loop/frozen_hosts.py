"""Let a user's usual loop run on a host in which only seeds train: its backward pass, and its loss scaling."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from esper_harness.base.nested import all_tensors, map_tensors
from esper_harness.growth.host_calls import output_part


def allow_backward(host: nn.Module, args: Any, output: Any) -> Any:
    """A forward hook for a wholly frozen host, whose output has no gradient until a seed is planted."""
    named = all_tensors([output_part(output, "logits"), output_part(output, "loss")])
    if not torch.is_grad_enabled() or any(part.requires_grad for part in (*named, *all_tensors(output))):
        return output
    if all_tensors(output):  # as copies, since a leaf could not be changed in place
        return map_tensors(lambda x: x.detach().requires_grad_().clone() if x.is_floating_point() else x, output)
    for part in named:
        part.requires_grad_(part.is_floating_point())
    return output


class OverflowSignal:
    """Tells a loss scaler of an overflow in the seeds' gradients, which it never sees.

    A scaler looks only at optimisers' gradients, and refuses an optimiser that has none. So this is one weight, with an
    infinite gradient after an overflow. It joins an optimiser that has no gradients, and stays out of its saved state.
    """

    def __init__(self, optimizer: Any, device: torch.device) -> None:
        self.weight = nn.Parameter(torch.zeros((), device=device))
        self.messengers = [torch.optim.SGD([self.weight])]  # a scaler hears each only once between two updates
        self.sent = 0  # since its last update
        self.optimizer = optimizer
        self.hooks: list[Any] = []

    def send(self, overflows: list[Tensor], scaler: torch.amp.GradScaler, host_trains: bool) -> None:
        self.weight.grad = torch.zeros_like(self.weight)
        for overflow in overflows:
            self.weight.grad.masked_fill_(overflow.to(self.weight.device), math.inf)
        try:
            scaler.unscale_(self.messengers[0])
            self.sent = 1
        except RuntimeError:  # no update has come since the last pass, as under accumulation
            if self.sent == len(self.messengers):
                self.messengers.append(torch.optim.SGD([self.weight]))
            scaler.unscale_(self.messengers[self.sent])
            self.sent += 1
        if host_trains or self.optimizer is None:
            return
        weights = self.optimizer.param_groups[0]["params"]
        if not any(weight is self.weight for weight in weights):
            weights.append(self.weight)
        if not self.hooks:
            self.hooks = [
                self.optimizer.register_state_dict_pre_hook(self.leave),
                self.optimizer.register_load_state_dict_pre_hook(self.leave),
            ]

    def leave(self, *arguments: Any) -> None:
        if self.hooks:
            group = self.optimizer.param_groups[0]
            group["params"] = [weight for weight in group["params"] if weight is not self.weight]
            self.optimizer.state.pop(self.weight, None)
