"""An optimiser for small modules, on which torch's own spend longer in Python than in arithmetic."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

BETAS, EPS, MOMENTUM = (0.9, 0.999), 1e-8, 0.9
MOMENTS = MappingProxyType({"adamw": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum_buffer",)})  # as torch names them


class Vectors(NamedTuple):
    """One parameter group's part of the flat tensors."""

    gradient: Tensor  # the step overwrites it with the update
    moments: tuple[Tensor, ...]
    pieces: dict[Tensor, Tensor]  # for each weight, its view of `gradient`


class FlatOptimizer(torch.optim.Optimizer):
    """Clipping, then AdamW or SGD with Nesterov momentum, all on one vector. It loads torch's optimisers' state.

    A group with no gradient is skipped. A `max_norm` of 0 does not clip. With a `matrix_factor`, a matrix's rate is its
    group's times that, over the root of its number of entries.
    """

    gradient: Tensor | None = None

    def __init__(
        self,
        groups: Any,
        kind: Literal["adamw", "sgd"],
        max_norm: float,
        lr: float = 0.0,
        weight_decay: float = 0.0,
        matrix_factor: float | None = None,
        betas: tuple[float, float] = BETAS,
    ) -> None:
        defaults = {"kind": kind, "max_norm": max_norm, "lr": lr, "weight_decay": weight_decay}
        super().__init__(groups, defaults | {"matrix_factor": matrix_factor, "betas": betas})

    def flatten(self, first: Tensor) -> Tensor:
        """Make the flat tensors, and turn whatever state there is into views of them."""
        names = MOMENTS[self.defaults["kind"]]
        groups = [group["params"] for group in self.param_groups]
        sizes = [sum(weight.numel() for weight in weights) for weights in groups]
        flat = first.new_zeros(1 + len(names), sum(sizes))
        self.vectors = []
        for weights, rows in zip(groups, flat.split(sizes, 1), strict=True):
            pieces = {}
            for weight, part in zip(weights, rows.split([weight.numel() for weight in weights], 1), strict=True):
                strides = torch.empty_like(weight).stride()
                state = self.state[weight]
                pieces[weight], *moments = (row.as_strided(weight.shape, strides) for row in part)
                for name, moment in zip(names, moments, strict=True):
                    state[name] = moment if state.get(name) is None else moment.copy_(state[name])
                state["step"] = int(state.get("step", 0))
            self.vectors.append(Vectors(rows[0], tuple(rows[1:]), pieces))
        self.first_state = self.state[first]
        return flat[0]

    def take(self, gradients: Mapping[Tensor, Tensor]) -> Tensor:
        """These weights' gradients as one clipped vector, for `descend`."""
        first = next(weight for group in self.param_groups for weight in group["params"])
        flat = self.gradient
        moved = flat is not None and (flat.device, flat.dtype) != (first.device, first.dtype)
        if flat is None or moved or self.state.get(first) is not self.first_state:  # it was cleared, or loaded
            flat = self.gradient = self.flatten(first)
        for vectors in self.vectors:
            for weight, piece in vectors.pieces.items():
                if weight in gradients:
                    piece.copy_(gradients[weight])
                else:
                    piece.zero_()
        if max_norm := self.defaults["max_norm"]:
            flat.div_(torch.linalg.vector_norm(flat).div_(max_norm).clamp_(min=1))
        return flat

    def descend(self, weights: Mapping[Tensor, Any]) -> None:
        """Move the weights whose gradients were taken."""
        for group, (gradient, moments, pieces) in zip(self.param_groups, self.vectors, strict=True):
            moving = [weight for weight in pieces if weight in weights]
            rate = group["lr"]
            if not moving:
                continue
            state = self.state[group["params"][0]]
            state["step"] += 1
            if self.defaults["kind"] == "sgd":
                torch.add(gradient, moments[0], alpha=MOMENTUM, out=moments[0])
                gradient.add_(moments[0], alpha=MOMENTUM).mul_(-rate)
            else:
                beta_1, beta_2 = self.defaults["betas"]
                mean, square = moments[0].lerp_(gradient, 1 - beta_1), moments[1].lerp_(gradient.square(), 1 - beta_2)
                bias_1 = 1 - beta_1 ** state["step"]
                bias_2 = math.sqrt(1 - beta_2 ** state["step"])
                gradient.zero_().addcdiv_(mean, square.sqrt().add_(EPS * bias_2), value=-rate * bias_2 / bias_1)
            for weight in moving:
                if self.defaults["matrix_factor"] and weight.ndim > 1:
                    pieces[weight].mul_(self.defaults["matrix_factor"] / math.sqrt(weight.numel()))
                torch.add(pieces[weight], weight, alpha=1 - rate * group["weight_decay"], out=weight)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        gradients = {p: p.grad for group in self.param_groups for p in group["params"] if p.grad is not None}
        self.take(gradients)
        self.descend(gradients)
