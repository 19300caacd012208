"""Growth on real models, beside a tuned LoRA.

pip install timm transformers peft scikit-learn
python benchmarks/real_models.py --text tinyshakespeare.txt
python benchmarks/real_models.py --text tinyshakespeare.txt --costs

Each run is kept in --file, so the same command continues.
"""

import json
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, get_args

import peft
import real_rows
import torch
from real_rows import Row
from torch import nn

from esper_core import UserError, count_params
from esper_harness import Everywhere, Grower
from esper_harness.base import Machine, estimate, write_atomic
from esper_harness.base.checkpoint import find_checkpoint
from esper_harness.base.files import digest
from esper_harness.growth.lora_seeds import LORA_RANK, is_transposed, why_not_a_matrix
from esper_harness.runs import cli
from esper_harness.tasks.builtin import rate_share
from esper_harness.tasks.settings import check_writable

RowName = Literal["distilgpt2", "smollm2", "distilbert", "vit", "resnet", "resnet-tuned", "mlp", "cnn", "diabetes"]
MERGING = "identity.lora"
HEAD_RATES = (1e-3, 3e-3, 1e-2)
BODY_RATES = (1e-4, 3e-4, 1e-3)
LORA_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
Result = dict[str, float]


@dataclass(slots=True)
class Args:
    __doc__ = __doc__

    rows: tuple[RowName, ...] = get_args(RowName)
    """which models"""
    cifar10: Path | None = None
    """CIFAR-10's batches or class folders (default: download it)"""
    fashion_mnist: Path | None = None
    """the folder of IDX files (default: download them)"""
    text: Path | None = None
    """Tiny Shakespeare"""
    controllers: tuple[str, ...] = (MERGING, "general")
    """each is a shipped controller, a checkpoint, or an identity blueprint to plant in all slots at once"""
    peers: bool = True
    """also tune LoRA"""
    seeds: tuple[int, ...] = (1, 2, 3)
    """each draws its own samples and new weights"""
    split: Literal["val", "test"] = "test"
    """what the table reports; every choice is made on validation data"""
    file: Path = Path("runs/real_models.json")
    """keeps every finished run"""
    costs: bool = False
    """instead of the table: each controller's CPU time and peak memory over one LoRA run's, with the first seed"""


@dataclass(frozen=True, slots=True)
class Method:
    lr: float = 0.0  # of all that is not frozen
    body_lr: float = 0.0  # of the rest
    lora_lr: float = 0.0
    controller: str = ""


def add_lora(model: nn.Module) -> list[nn.Parameter]:
    """peft's, on the layers that get `identity.lora`, and at its rank. It returns LoRA's weights."""
    head = [p for p in model.parameters() if p.requires_grad]
    layers: dict[str, Any] = {name: layer for name, layer in model.named_modules() if not why_not_a_matrix(layer)}
    targets = [name for name, layer in layers.items() if not layer.weight.requires_grad and name != "lm_head"]
    transposed = any(map(is_transposed, layers.values()))
    peft.inject_adapter_in_model(peft.LoraConfig(r=LORA_RANK, target_modules=targets, fan_in_fan_out=transposed), model)
    added = [p for p in model.parameters() if p.requires_grad]
    for parameter in head:
        parameter.requires_grad_(True)
    return added


def optimizer_groups(model: nn.Module, method: Method) -> list[dict[str, Any]]:
    head, body = ([p for p in model.parameters() if p.requires_grad == trains] for trains in (True, False))
    groups = [{"params": head, "lr": method.lr}] if head else []
    if method.body_lr:
        groups.append({"params": [p.requires_grad_() for p in body], "lr": method.body_lr})
    if method.lora_lr:
        groups.append({"params": add_lora(model), "lr": method.lora_lr})
    return groups


class Loop:
    """One plain loop for every method. With one seed, all get the same data."""

    def __init__(self, row: Row, method: Method, seed: int) -> None:
        self.row = row
        torch.manual_seed(seed)
        self.validation, self.test = map(row.held_out_batches, ("val", "test"))
        self.training = iter(row.training_batches(row.steps))
        torch.manual_seed(seed)
        self.model = row.model()
        self.seconds = 0.0  # of the CPU, in setting up and in the steps
        self.grower = None
        with self.timed():
            groups = optimizer_groups(self.model, method)
            self.optimizer = torch.optim.AdamW(groups) if groups else None
            self.rates = [group["lr"] for group in groups]
            if name := method.controller:
                controller = Everywhere(name, at_once=True) if name.startswith("identity.") else name
                self.grower = Grower(
                    self.model, self.optimizer, self.validation, controller=controller, steps=row.steps, seed=seed
                )

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.process_time()
        yield
        self.seconds += time.process_time() - started

    def step(self, number: int) -> None:
        batch = next(self.training)
        with self.timed():
            loss = self.row.loss(self.model, batch)
            loss.backward()
            if self.grower:
                self.grower.step(loss)
            if self.optimizer:
                for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
                    group["lr"] = rate * rate_share(number / self.row.steps)
                self.optimizer.step()
                self.optimizer.zero_grad()


def train(row: Row, method: Method, seed: int) -> Result:
    loop = Loop(row, method, seed)
    for number in range(row.steps if loop.optimizer or loop.grower else 0):
        loop.step(number)
    if loop.grower:
        print(loop.grower.report(), flush=True)
    model = loop.model.eval()
    with torch.no_grad():
        metrics = {"val": row.measure(model, loop.validation), "test": row.measure(model, loop.test)}
    return metrics | {"params": count_params(model)}


def peak_memory(row: Row, method: Method, seed: int) -> int:
    """Of a fresh process, over the first quarter of the run and a last measurement."""
    torch.set_num_threads(1)
    loop = Loop(row, method, seed)
    for number in range(row.steps // 4):
        loop.step(number)
    if loop.grower:
        loop.grower.detach()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def print_costs(name: str, row: Row, args: Args) -> None:
    """The loops take turns at each step. The rates are usual ones, since they hardly change the time."""
    methods = [Method(1e-3, lora_lr=1e-3), *(Method(1e-3, controller=name) for name in args.controllers)]
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        peaks = [fresh.submit(peak_memory, row, method, args.seeds[0]).result() for method in methods]
    loops = [Loop(row, method, args.seeds[0]) for method in methods]
    for number in range(row.steps):
        for loop in loops:
            loop.step(number)
    for controller, loop, peak in zip(args.controllers, loops[1:], peaks[1:], strict=True):
        assert loop.grower
        print(
            f"{name}, {controller}: {loop.seconds / loops[0].seconds:.2f} of LoRA's time and {peak / peaks[0]:.2f} of "
            f"its memory; setting up and measuring take {loop.grower.own_seconds / loop.seconds:.0%}",
            flush=True,
        )


class Comparison:
    def __init__(self, args: Args, row: Row) -> None:
        self.args = args
        self.row = row
        self.known: dict[str, Result] = json.loads(args.file.read_bytes()) if args.file.exists() else {}

    def runs(self, method: Method, seeds: Sequence[int]) -> list[Result]:
        named = asdict(method)
        if method.controller and not method.controller.startswith("identity."):
            named["controller"] = digest(find_checkpoint(method.controller).read_bytes())
        keys = [json.dumps([type(self.row).__name__, self.row.fingerprint, seed, named]) for seed in seeds]
        for key, seed in zip(keys, seeds, strict=True):
            if key not in self.known:
                self.known[key] = train(self.row, method, seed)
                write_atomic(self.args.file, json.dumps(self.known, indent=1))
        return [self.known[key] for key in keys]

    def at_best_rate(self, method: Method, name: str, rates: Sequence[float]) -> Method:
        """The first seed tries each. All try its best two, since a high rate can suit one seed and ruin another."""

        def score(seeds: Sequence[int]) -> Callable[[Method], float]:
            return lambda tried: fmean(result["val"] for result in self.runs(tried, seeds))

        changes: list[dict[str, Any]] = [{name: rate} for rate in rates]
        ranked = sorted((replace(method, **change) for change in changes), key=score(self.args.seeds[:1]))
        return max(ranked[-2:], key=score(self.args.seeds))

    def methods(self) -> dict[str, Method]:
        """All take the rates that are best without growth."""
        plain = Method()
        if any(p.requires_grad for p in self.row.model().parameters()):
            plain = self.at_best_rate(plain, "lr", HEAD_RATES)
        if self.row.tunes_body:
            plain = self.at_best_rate(plain, "body_lr", BODY_RATES)
        methods = {"no growth": plain}
        if self.row.is_adapted and self.args.peers:
            lora = self.at_best_rate(plain, "lora_lr", LORA_RATES)
            methods[f"LoRA at {lora.lora_lr:g}"] = lora
        controllers = [name for name in self.args.controllers if self.row.is_adapted or name != MERGING]
        return methods | {f"`{name}`": replace(plain, controller=name) for name in controllers}

    def print_lines(self, name: str) -> None:
        """Each method is set against the LoRA if there is one, or else against no growth."""
        results = {label: self.runs(method, self.args.seeds) for label, method in self.methods().items()}
        values = {label: [result[self.args.split] for result in own] for label, own in results.items()}
        reference = next((label for label in results if label.startswith("LoRA")), "no growth")
        for label, own in values.items():
            by_seed = ", ".join(f"{value:.{self.row.digits}f}" for value in own)
            difference = "" if label == reference else estimate(own, values[reference])
            added = fmean(result["params"] for result in results[label]) - results["no growth"][0]["params"]
            print(f"| {name}: {self.row.metric} | {label} | {by_seed} | {difference} | {added:,.0f} |", flush=True)


def main(args: Args) -> None:
    text = args.text or Path()
    if {"distilgpt2", "smollm2", "distilbert"} & set(args.rows) and not text.is_file():
        raise UserError("--text: the language models need the file of Tiny Shakespeare; or name the other --rows")
    check_writable("--file", args.file)
    Machine().claim_process()
    cifar10 = ("cifar10", args.cifar10)
    makers: dict[str, Callable[[], Row]] = {
        "distilgpt2": lambda: real_rows.LanguageModel("distilbert/distilgpt2", text),
        "smollm2": lambda: real_rows.LanguageModel("HuggingFaceTB/SmolLM2-135M", text),
        "distilbert": lambda: real_rows.TextEncoder("distilbert/distilbert-base-uncased", text),
        "vit": lambda: real_rows.FrozenVit(*cifar10),
        "resnet": lambda: real_rows.FrozenResNet(*cifar10),
        "resnet-tuned": lambda: real_rows.TunedResNet(*cifar10),
        "mlp": lambda: real_rows.PixelMlp("fashion-mnist", args.fashion_mnist),
        "cnn": lambda: real_rows.Cnn(*cifar10),
        "diabetes": real_rows.Diabetes,
    }
    rows = {name: makers[name]() for name in args.rows}  # bad data shows at once
    for name, row in rows.items():
        if not args.costs:
            Comparison(args, row).print_lines(name)
        elif row.is_adapted:
            print_costs(name, row, args)


if __name__ == "__main__":
    cli(Args, main)
