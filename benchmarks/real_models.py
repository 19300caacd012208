"""Growth on two frozen pretrained models, beside LoRA. It needs: pip install timm transformers peft

python benchmarks/real_models.py --cifar10 cifar10_folder --text tinyshakespeare.txt

Each run is kept in --file, so the same command continues.
"""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import peft
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from esper_core import Batch, UserError, count_params
from esper_harness.checkpoint import find_checkpoint
from esper_harness.cli import cli
from esper_harness.data import Data, prepare_data
from esper_harness.files import digest, write_atomic
from esper_harness.grower import Grower
from esper_harness.identity import IDENTITY_BLUEPRINTS, IDENTITY_RULES
from esper_harness.machine import Machine
from esper_harness.readers import ImageOptions
from esper_harness.stats import estimate
from heuristic_baseline import Recipes
from ppo_lstm_factored import load_controller

LORA_RANK, LORA_RATES = 4, (1e-3, 3e-3, 1e-2)
Result = dict[str, Any]


@dataclass(slots=True)
class Args:
    __doc__ = __doc__

    rows: tuple[Literal["resnet", "distilgpt2"], ...] = ("resnet", "distilgpt2")
    """which models"""
    cifar10: Path | None = None
    """CIFAR-10's batches or class folders (default: download it)"""
    text: Path | None = None
    """Tiny Shakespeare"""
    controllers: tuple[str, ...] = ("general",)
    """each a pretrained controller, a checkpoint, or a fixed plan such as all:low_rank"""
    lora: bool = True
    """also train LoRA, at the rate that is best on validation data for the first seed"""
    seeds: tuple[int, ...] = (1, 2, 3)
    """each draws its own training samples and new weights; distilgpt2 takes only the first"""
    split: Literal["val", "test"] = "val"
    """what the table reports"""
    file: Path = Path("runs/real_models.json")
    """keeps every finished run"""


class ResNet:
    """An ImageNet ResNet-18 in eval mode, with a new head, on 1,024 images of CIFAR-10."""

    metric, head_lr, images, steps, batch_size, held_out = "accuracy", 3e-3, 1024, 128, 32, 5000

    def __init__(self, args: Args) -> None:
        self.data = Data(prepare_data("cifar10", args.cifar10, ImageOptions(32, 3), 0), torch.device("cpu"))

    def model(self) -> nn.Module:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(self.data.classes))
        model.requires_grad_(False).eval().fc.requires_grad_(True)
        return model

    def lora(self, model: nn.Module) -> dict[str, Any]:
        return {"target_modules": [name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d)]}

    def batches(self, split: str) -> list[Batch]:
        chosen = torch.randperm(self.data.count(split))
        if split != "train":
            return list(self.data.batches(split, chosen[: self.held_out], 128, channels_last=False))
        passes = [chosen[torch.randperm(self.images)] for _ in range(self.steps * self.batch_size // self.images)]
        return list(self.data.batches(split, torch.cat(passes), self.batch_size, channels_last=False))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(model(batch[0]), batch[1])

    def measure(self, model: nn.Module, batches: Sequence[Batch]) -> float:
        return 100 * torch.cat([model(x).argmax(1) == y for x, y in batches]).float().mean().item()


class DistilGpt2:
    """Wholly frozen, on Tiny Shakespeare. Higher is better, so its metric is the negative loss."""

    metric, head_lr, context, steps, batch_size, held_out = "-loss", 0.0, 32, 64, 4, 128

    def __init__(self, args: Args) -> None:
        if args.text is None:
            raise UserError("--text: distilgpt2 needs Tiny Shakespeare; or name the other --rows")
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        tokens = torch.tensor(tokenizer(args.text.read_text("utf-8-sig"), verbose=False)["input_ids"])
        windows = tokens.unfold(0, self.context, self.context)
        parts = windows.tensor_split([len(windows) * 18 // 20, len(windows) * 19 // 20])
        self.windows = dict(zip(("train", "val", "test"), parts, strict=True))

    def model(self) -> nn.Module:
        return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").requires_grad_(False).eval()

    def lora(self, model: nn.Module) -> dict[str, Any]:
        return {"target_modules": ["c_attn"], "fan_in_fan_out": True}  # peft's own choice for GPT-2

    def batches(self, split: str) -> list[Batch]:
        count, windows = self.steps * self.batch_size if split == "train" else self.held_out, self.windows[split]
        chosen = windows[torch.randperm(len(windows))[:count]]
        return [{"input_ids": x, "labels": x} for x in chosen.split(self.batch_size)]

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(**batch).loss

    def measure(self, model: nn.Module, batches: Sequence[Batch]) -> float:
        return -fmean(self.loss(model, batch).item() for batch in batches)


Row = ResNet | DistilGpt2


def add_lora(row: Row, model: nn.Module) -> list[nn.Parameter]:
    """It returns LoRA's weights. Those that trained before go on training."""
    head = [p for p in model.parameters() if p.requires_grad]
    peft.inject_adapter_in_model(peft.LoraConfig(r=LORA_RANK, **row.lora(model)), model)
    added = [p for p in model.parameters() if p.requires_grad]
    for parameter in head:
        parameter.requires_grad_(True)
    return added


def make_grower(row: Row, model: nn.Module, optimizer: Any, validation: list[Batch], name: str, seed: int) -> Grower:
    """With the default prices and seed rate, and no more room than LoRA takes."""
    room = sum(p.numel() for p in add_lora(row, row.model()))
    rules = replace(IDENTITY_RULES, max_growth=1 + room / count_params(model))
    controller = Recipes({"other": name}) if ":" in name else load_controller(name)
    options: dict[str, Any] = {"steps": row.steps, "blueprints": IDENTITY_BLUEPRINTS, "rules": rules, "seed": seed}
    return Grower(model, optimizer, validation, controller=controller, **options)


def train(row: Row, seed: int, lora_lr: float = 0.0, controller: str = "") -> Result:
    torch.manual_seed(seed)
    model = row.model()
    training, validation, test = map(row.batches, ("train", "val", "test"))
    host_params, head = count_params(model), [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": head, "lr": row.head_lr}] if head else []
    if lora_lr:
        groups.append({"params": add_lora(row, model), "lr": lora_lr})
    optimizer = torch.optim.AdamW(groups) if groups else None
    decay = optimizer and torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1.0, (1 - n / row.steps) / 0.4))
    started = time.perf_counter()
    grower = make_grower(row, model, optimizer, validation, controller, seed) if controller else None
    for batch in training if optimizer or grower else ():
        loss = row.loss(model, batch)
        loss.backward()
        if grower:
            grower.step(loss)
        if optimizer and decay:
            optimizer.step()
            optimizer.zero_grad()
            decay.step()
    result = {"seconds": time.perf_counter() - started, "added": count_params(model) - host_params}
    if grower:
        print(grower.report(), flush=True)
    with torch.no_grad():
        return result | {"val": row.measure(model, validation), "test": row.measure(model, test)}


def run_row(args: Args, name: str, remembered: Callable[[str, Callable[[], Result]], Result]) -> None:
    row, seeds = (ResNet(args), args.seeds) if name == "resnet" else (DistilGpt2(args), args.seeds[:1])

    def run(seed: int, lora_lr: float = 0.0, controller: str = "") -> Result:
        weights = digest(find_checkpoint(controller).read_bytes()) if controller and ":" not in controller else ""
        key = f"{name} {seed} {lora_lr} {weights or controller}"
        return remembered(key, lambda: train(row, seed, lora_lr, controller))

    methods = {"no growth": [run(seed) for seed in seeds]}
    methods |= {controller: [run(seed, controller=controller) for seed in seeds] for controller in args.controllers}
    if args.lora:
        rate = max(LORA_RATES, key=lambda rate: run(seeds[0], rate)["val"])
        methods[f"LoRA at {rate:g}"] = [run(seed, rate) for seed in seeds]
    print(f"\n{name}: {row.metric} on {args.split} data")
    for method, results in methods.items():
        metrics, plain = ([result[args.split] for result in side] for side in (results, methods["no growth"]))
        added, seconds = (fmean(result[column] for result in results) for column in ("added", "seconds"))
        by_seed = ", ".join(f"{metric:.3f}" for metric in metrics)
        print(f"{method}: {by_seed}; gain {estimate(metrics, plain)}; {added:,.0f} parameters; {seconds:.0f} s")


def main(args: Args) -> None:
    Machine().claim_process()
    known = json.loads(args.file.read_bytes()) if args.file.exists() else {}

    def remembered(key: str, compute: Callable[[], Result]) -> Result:
        if key not in known:
            known[key] = compute()
            write_atomic(args.file, json.dumps(known, indent=1))
        return known[key]

    for name in args.rows:
        run_row(args, name, remembered)


if __name__ == "__main__":
    cli(Args, main)
