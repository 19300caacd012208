"""The time that a `Grower` adds to a user's loop, on random data. GPT-2 needs: pip install transformers

python benchmarks/grower_cost.py --model resnet18
python benchmarks/grower_cost.py --model gpt2 --frozen
"""

import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torchvision
from torch import nn
from torch.utils.data import DataLoader

import esper_core as core
from esper_core import WAIT, Action, Op, State
from esper_harness.base import Machine, RunFailure
from esper_harness.growth import IDENTITY_BLUEPRINTS
from esper_harness.growth.host_calls import call_host, cross_entropy, unpack
from esper_harness.own_loop import Grower
from esper_harness.runs import cli

VALIDATION_SAMPLES, VOCABULARY, CONTEXT = 4096, 256, 32
PLAIN_EVERY = 4  # the loop with no grower takes a turn at every fourth step


@dataclass(slots=True)
class Args:
    __doc__ = __doc__

    model: Literal["resnet18", "gpt2"] = "resnet18"
    """torchvision's, on 32x32 images in batches of 32; or 4 blocks of width 128, on batches of 16 x 32 tokens"""
    frozen: bool = False
    """train only the last layer, with the rest in eval mode"""
    steps: int = 2000
    """optimiser steps in each loop"""
    cuda: bool = True
    """use the GPU if there is one"""


@dataclass(slots=True)
class Adapters:
    """Plants one in each of the first slots, and leaves them live, so that each is measured at every decision."""

    count: int

    def act(self, states: Sequence[State], memory: Any) -> tuple[list[Action], Any]:
        adapter = list(IDENTITY_BLUEPRINTS).index("identity.adapter")
        epoch = states[0].epoch
        return [Action(Op.GERMINATE, epoch, adapter) if epoch < self.count else WAIT], None


def build(args: Args) -> tuple[nn.Module, list[str]]:
    torch.manual_seed(0)
    if args.model == "resnet18":
        model = torchvision.models.resnet18(num_classes=10)
        last = model.fc
        slots = [f"layer{i + 1}" for i in range(4)]
    else:
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"vocab_size": VOCABULARY, "n_positions": CONTEXT, "n_embd": 128, "n_layer": 4, "n_head": 4}
        model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=False))
        last = model.lm_head
        slots = [f"transformer.h.{i}" for i in range(4)]
    if args.frozen:
        model.requires_grad_(False).eval()
        last.requires_grad_(True)
    return model, slots


def loader(args: Args, samples: int) -> DataLoader:
    data: Any
    if args.model == "resnet18":
        labels = torch.randint(10, (samples,))
        data = list(zip(torch.randn(samples, 3, 32, 32) + 0.02 * labels[:, None, None, None], labels, strict=True))
        return DataLoader(data, 32)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(VOCABULARY, (samples, CONTEXT)).sort()[0]]
    return DataLoader(data, 16)


class Loop:
    def __init__(self, args: Args, validation: DataLoader, seeds: int | None) -> None:
        self.machine = Machine(cuda=args.cuda)
        self.model, slots = build(args)
        self.optimizer = torch.optim.AdamW(self.model.to(self.machine.device).parameters(), 3e-4, fused=True)
        self.machine.synchronize()
        began = time.perf_counter()
        self.grower = None
        if seeds is not None:
            options: dict[str, Any] = {"steps": args.steps, "slots": slots, "blueprints": IDENTITY_BLUEPRINTS}
            self.grower = Grower(self.model, self.optimizer, validation, controller=Adapters(seeds), **options)
        self.seconds = time.perf_counter() - began
        self.steps = 0

    def step(self, batch: core.Batch) -> None:
        began = time.perf_counter()
        inputs, labels = unpack(batch, self.machine.device)
        output = call_host(self.model, inputs)
        loss = output.loss if isinstance(batch, dict) else cross_entropy(output, labels)
        loss.backward()
        if self.grower:
            self.grower.step(loss)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.machine.synchronize()
        self.seconds += time.perf_counter() - began
        self.steps += 1


def main(args: Args) -> None:
    warnings.filterwarnings("ignore", "a copy of this model")  # the other loops' models are no moving averages
    validation = loader(args, VALIDATION_SAMPLES)
    batches = list(loader(args, 4096))
    Loop(args, validation, 0).step(batches[0])  # torch's lazy imports and kernels are no cost of the loop's
    plain, idle, growing = (Loop(args, validation, seeds) for seeds in (None, 0, 4))
    for step in range(args.steps):
        for loop in (plain, idle, growing) if step % PLAIN_EVERY == 0 else (idle, growing):
            loop.step(batches[step % len(batches)])
    assert idle.grower and growing.grower
    if growing.grower.state.rollbacks:
        raise RunFailure("a rollback removed the seeds, so they were not measured throughout")
    seconds = plain.seconds / plain.steps * args.steps
    print(f"{args.model}{', frozen' * args.frozen}, on {plain.machine.device}: {seconds:.1f} s with no grower")
    measuring = idle.grower.own_seconds
    print(f"planting nothing: {idle.seconds / seconds - 1:+.1%} in all; measuring adds {measuring / seconds:.1%}")
    measuring = growing.grower.own_seconds
    print(
        f"four live seeds: {growing.seconds / seconds - 1:+.1%} in all; measuring adds {measuring / seconds:.1%} of "
        f"the plain loop's time, and {measuring / (growing.seconds - measuring):.1%} of this loop's"
    )


if __name__ == "__main__":
    cli(Args, main)
