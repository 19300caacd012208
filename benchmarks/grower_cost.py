"""The time that a `Grower` adds to a user's loop, on random data. It needs: pip install transformers peft

python benchmarks/grower_cost.py --model resnet18
python benchmarks/grower_cost.py --model gpt2 --frozen
python benchmarks/grower_cost.py --model gpt2 --frozen --large --amp --steps 500
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import peft
import torch
import torchvision
import transformers
from torch import nn

import esper_core as core
from esper_core import WAIT, Action, Op, State
from esper_harness import Everywhere
from esper_harness.base import Machine, RunFailure
from esper_harness.growth import IDENTITY_BLUEPRINTS
from esper_harness.growth.batches import unpack
from esper_harness.growth.host_calls import call_host, cross_entropy
from esper_harness.own_loop import Grower
from esper_harness.runs import cli

SAMPLES = 4096  # of each split
LORA_RANK = 4
TURN_STEPS = 10
PLAIN_EVERY = 4  # the loop with no grower takes every fourth turn
Method = Literal["plain", "idle", "adapters", "plan", "lora"]


@dataclass(slots=True)
class Args:
    __doc__ = __doc__

    model: Literal["resnet18", "gpt2"] = "resnet18"
    """torchvision's, on 32x32 images in batches of 32; or 4 blocks of width 128, on batches of 16 x 32 tokens"""
    large: bool = False
    """for a GPU: 224x224 images in batches of 128; or all of GPT-2, on batches of 16 x 512 tokens"""
    frozen: bool = False
    """train only the last layer, with the rest in eval mode; it also times the fixed plan beside LoRA"""
    steps: int = 2000
    """optimiser steps in each loop"""
    cuda: bool = True
    """use the GPU if there is one"""
    amp: bool = False
    """every loop runs in bf16"""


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
        sizes = {} if args.large else {"vocab_size": 256, "n_positions": 32, "n_embd": 128, "n_layer": 4, "n_head": 4}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=False)
        model = transformers.GPT2LMHeadModel(config)
        last = model.lm_head
        slots = [f"transformer.h.{i}" for i in range(4)]
    if args.frozen:
        model.requires_grad_(False).eval()
        last.requires_grad_(True)
    return model, slots


def random_batches(args: Args) -> list[core.Batch]:
    """On the device already, so that loading is no part of any loop's time."""
    with Machine(cuda=args.cuda).device:
        if args.model == "resnet18":
            side, batch_size = (224, 128) if args.large else (32, 32)
            labels = torch.randint(10, (SAMPLES,))
            images = torch.randn(SAMPLES, 3, side, side) + 0.02 * labels[:, None, None, None]
            return list(zip(images.split(batch_size), labels.split(batch_size), strict=True))
        tokens = torch.randint(256, (SAMPLES, 512 if args.large else 32)).sort()[0]
        return [{"input_ids": rows, "labels": rows} for rows in tokens.split(16)]


def add_lora(model: nn.Module) -> None:
    """In every convolution, or in GPT-2's attention. The last layer goes on training."""
    last = [p for p in model.parameters() if p.requires_grad]
    convolutions = [name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d)]
    config = peft.LoraConfig(r=LORA_RANK, target_modules=convolutions or ["c_attn"], fan_in_fan_out=not convolutions)
    peft.inject_adapter_in_model(config, model)
    for parameter in last:
        parameter.requires_grad_(True)


def grower_options(args: Args, method: Method, slots: list[str]) -> dict[str, Any]:
    if method == "plan":
        blueprint = "identity.bypass_low_rank_conv" if args.model == "resnet18" else "identity.bypass_low_rank"
        return {"controller": Everywhere(blueprint, at_once=True)}
    return {"controller": Adapters(4 if method == "adapters" else 0), "slots": slots, "blueprints": IDENTITY_BLUEPRINTS}


class Loop:
    def __init__(self, args: Args, validation: list[core.Batch], method: Method) -> None:
        self.machine = Machine(cuda=args.cuda, amp=args.amp)
        self.model, slots = build(args)
        if method == "lora":
            add_lora(self.model)
        self.optimizer = torch.optim.AdamW(self.model.to(self.machine.device).parameters(), 3e-4, fused=True)
        self.machine.synchronize()
        began = time.perf_counter()
        self.grower = None
        if method not in ("plain", "lora"):
            options = grower_options(args, method, slots)
            with self.machine.autocast():
                self.grower = Grower(self.model, self.optimizer, validation, steps=args.steps, **options)
        self.seconds = time.perf_counter() - began
        self.steps = 0

    def turn(self, batches: Sequence[core.Batch]) -> None:
        """Several steps, with no wait for the device between them."""
        began = time.perf_counter()
        for batch in batches:
            inputs, labels = unpack(batch, self.machine.device)
            with self.machine.autocast():
                output = call_host(self.model, inputs)
                loss = output.loss if isinstance(batch, dict) else cross_entropy(output, labels)
            loss.backward()
            if self.grower:
                self.grower.step(loss)
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.machine.synchronize()
        self.seconds += time.perf_counter() - began
        self.steps += len(batches)


def main(args: Args) -> None:
    validation, batches = random_batches(args), random_batches(args)
    methods = get_args(Method) if args.frozen else ("plain", "idle", "adapters")
    for method in methods:  # torch's lazy imports and kernels are no cost of a loop's
        Loop(replace(args, steps=4), validation[:2], method).turn(batches[:4])
    loops = {method: Loop(args, validation, method) for method in methods}
    for number, first in enumerate(range(0, args.steps, TURN_STEPS)):
        turn = [batches[step % len(batches)] for step in range(first, min(first + TURN_STEPS, args.steps))]
        for method, loop in loops.items():
            if method != "plain" or number % PLAIN_EVERY == 0:
                loop.turn(turn)
    if any(loop.grower and loop.grower.state.rollbacks for loop in loops.values()):
        raise RunFailure("a rollback removed the seeds, so they were not measured throughout")

    plain, idle, growing = (loops[method] for method in ("plain", "idle", "adapters"))
    assert idle.grower and growing.grower
    seconds = plain.seconds / plain.steps * args.steps
    print(f"{args.model}{', frozen' * args.frozen}, on {plain.machine.device}: {seconds:.1f} s with no grower")
    measuring = idle.grower.own_seconds
    print(f"planting nothing: {idle.seconds / seconds - 1:+.1%} in all; measuring adds {measuring / seconds:.1%}")
    measuring = growing.grower.own_seconds
    print(
        f"four live seeds: {growing.seconds / seconds - 1:+.1%} in all; measuring adds {measuring / seconds:.1%} of "
        f"the plain loop's time, and {measuring / (growing.seconds - measuring):.1%} of this loop's"
    )
    if args.frozen:
        print(f"the fixed plan takes {loops['plan'].seconds / loops['lora'].seconds:.2f} times LoRA's time")


if __name__ == "__main__":
    cli(Args, main)
