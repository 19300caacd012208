"""Growth on real models, beside what people would use instead.

pip install timm transformers peft gromo scikit-learn
python benchmarks/real_models.py --text tinyshakespeare.txt
python benchmarks/real_models.py --text tinyshakespeare.txt --timing

Each run is kept in --file, so the same command continues.
"""

import copy
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, get_args
from unittest import mock

import peft
import real_rows
import torch
import torch.nn.functional as F
from gromo.containers.growing_mlp import GrowingMLP
from gromo.utils.training_utils import compute_statistics, evaluate_model
from real_rows import Row
from results import markdown
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from esper_core import UserError, count_params, random_stream
from esper_harness import Everywhere, load_controller
from esper_harness.base import Machine, estimate, write_atomic
from esper_harness.base.checkpoint import find_checkpoint
from esper_harness.base.files import digest
from esper_harness.growth import IDENTITY_BLUEPRINTS, with_onward_offers
from esper_harness.growth.flops import flop_counter
from esper_harness.growth.measuring import Measurer
from esper_harness.growth.seed_training import MATRIX_RATE
from esper_harness.own_loop import Grower
from esper_harness.runs import cli
from esper_harness.tasks.builtin import nearest, rate_share
from esper_harness.tasks.settings import check_writable
from heuristic_baseline import Recipes

RowName = Literal["resnet-cifar10", "resnet-fashion", "distilgpt2", "vit", "resnet-tuned", "mlp", "cnn", "diabetes"]
LORA_RANK = 4
TOGETHER = "all slots at once"  # the row's fixed plan, as a controller's name
RATES = {"lr": (1e-3, 3e-3, 1e-2), "body_lr": (1e-4, 3e-4, 1e-3)}
GROMO_BATCHES = 64
GROMO_SCALES = (0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 1.0, 1.5, 2.0, 3.0)
Result = dict[str, float]


@dataclass(slots=True)
class Args:
    __doc__ = __doc__

    rows: tuple[RowName, ...] = get_args(RowName)
    """which models; the four frozen ones and diabetes were in view during development"""
    cifar10: Path | None = None
    """CIFAR-10's batches or class folders (default: download it)"""
    fashion_mnist: Path | None = None
    """the folder of IDX files (default: download them)"""
    text: Path | None = None
    """Tiny Shakespeare"""
    controller: str = "general"
    """a pretrained controller, a checkpoint, or a fixed plan such as late:low_rank_onward"""
    peers: bool = True
    """also train what growth is compared with"""
    seeds: tuple[int, ...] = (1, 2, 3)
    """each draws its own samples and new weights"""
    split: Literal["val", "test"] = "test"
    """what the table reports; every choice is made on validation data"""
    file: Path = Path("runs/real_models.json")
    """keeps every finished run"""
    timing: bool = False
    """instead of the table: the CPU time of --controller and of the fixed plan over LoRA's on the frozen rows"""


@dataclass(frozen=True, slots=True)
class Method:
    width: int
    steps: int
    lr: float = 0.0  # of all that is not frozen
    body_lr: float = 0.0  # of the rest
    lora_lr: float = 0.0
    lora_by_shape: bool = False  # each of LoRA's matrices gets the rate that a seed's would
    gromo_width: int = 0  # to grow to
    controller: str = ""


def add_lora(row: Row, model: nn.Module) -> list[nn.Parameter]:
    """It returns LoRA's weights. Those that trained before go on training."""
    head = [p for p in model.parameters() if p.requires_grad]
    peft.inject_adapter_in_model(peft.LoraConfig(r=LORA_RANK, **row.lora(model)), model)
    added = [p for p in model.parameters() if p.requires_grad]
    for parameter in head:
        parameter.requires_grad_(True)
    return added


def optimizer_groups(row: Row, model: nn.Module, method: Method) -> list[dict[str, Any]]:
    head, body = ([p for p in model.parameters() if p.requires_grad == trains] for trains in (True, False))
    groups = [{"params": head, "lr": method.lr}] if head else []
    if method.body_lr:
        groups.append({"params": [p.requires_grad_() for p in body], "lr": method.body_lr})
    if method.lora_lr:
        groups.append({"params": add_lora(row, model), "lr": method.lora_lr})
    if method.lora_by_shape:
        groups += [{"params": [p], "lr": MATRIX_RATE / math.sqrt(p.numel())} for p in add_lora(row, model)]
    return groups


def for_gromo(row: Row, model: nn.Module, width: int) -> nn.Module:
    """The same network with the same weights."""
    growing = GrowingMLP(row.side**2, len(row.data.classes), width, 2, nn.ReLU(), device=torch.device("cpu"))
    for ours, theirs in zip(growing.parameters(), model.parameters(), strict=True):
        ours.data.copy_(theirs)
    return growing


def grow_with_gromo(row: Row, model: Any, width: int, stages_left: int) -> None:
    """In each hidden layer, gromo's optimal neurons and weight update, scaled by a line search on training data."""
    x, y = map(torch.cat, zip(*row.training_batches(GROMO_BATCHES), strict=True))
    loader = torch.utils.data.DataLoader([(x, y)], batch_size=None)  # type: ignore[arg-type, var-annotated]

    def loss_at(scale: float) -> float:
        model.set_scaling_factor(scale)
        return evaluate_model(model, loader, F.cross_entropy, use_extended_model=True)[0]

    for index, layer in enumerate(model.layers[:-1]):
        if neurons := -(-(width - layer.out_features) // stages_left):
            model.set_growing_layers(index=index)
            compute_statistics(model, loader, nn.CrossEntropyLoss(reduction="sum"))
            model.compute_optimal_updates(maximum_added_neurons=neurons)
            model.reset_computation()
            model.dummy_select_update()
            model.set_scaling_factor(min(GROMO_SCALES, key=loss_at))
            model.apply_change()
    model.zero_grad()


@contextmanager
def counting_validation() -> Iterator[list[int]]:
    """The FLOPs of each of a grower's measurements, which a peer that trains longer gets too."""
    counts = []
    measure = Measurer.measure

    def counted(*arguments: Any) -> Any:
        with FlopCounterMode(display=False) as counter:
            measured = measure(*arguments)
        counts.append(counter.get_total_flops())
        return measured

    with mock.patch.object(Measurer, "measure", counted):
        yield counts


def grower_options(row: Row, method: Method, seed: int) -> dict[str, Any]:
    """The default prices and seed rate."""
    options: dict[str, Any] = {"steps": row.steps, "seed": seed}
    if method.controller == TOGETHER:
        options["controller"] = Everywhere(row.plan, at_once=True)
    elif ":" in method.controller:
        options["controller"] = Recipes({"other": method.controller})
        options["blueprints"] = with_onward_offers(IDENTITY_BLUEPRINTS)
    else:
        options["controller"] = load_controller(method.controller)
    return options


def step_flops(row: Row, model: nn.Module) -> int:
    """Of one batch, on a copy. With nothing to train, that is a forward pass."""
    with random_stream(0):
        model = copy.deepcopy(model)
        batch = next(iter(row.training_batches(1)))
        with flop_counter() as counter:
            if (loss := row.loss(model, batch)).requires_grad:
                loss.backward()
    return counter.get_total_flops()


class Loop:
    """One plain loop for every method. With one seed, all get the same data."""

    def __init__(self, row: Row, method: Method, seed: int) -> None:
        self.row = row
        self.method = method
        options = grower_options(row, method, seed) if method.controller else {}
        torch.manual_seed(seed)
        self.validation, self.test = map(row.held_out_batches, ("val", "test"))
        self.training = iter(row.training_batches(method.steps))
        torch.manual_seed(seed)
        self.model = row.model(method.width)
        if method.gromo_width:
            self.model = for_gromo(row, self.model, method.width)
        groups = optimizer_groups(row, self.model, method)
        self.optimizer = torch.optim.AdamW(groups) if groups else None
        self.rates = [group["lr"] for group in groups]
        self.gromo_params = count_params(row.model(method.gromo_width)) if method.gromo_width else 0
        self.step_flops = step_flops(row, self.model)
        self.flops = 0.0
        self.seconds = 0.0  # of the CPU, in setting the grower up and in the steps
        with self.timed():
            self.grower = Grower(self.model, self.optimizer, self.validation, **options) if options else None

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.process_time()
        yield
        self.seconds += time.process_time() - started

    def step(self, number: int) -> None:
        stages = [self.method.steps * n // 16 for n in range(1, 9)]  # four, and more if gromo finds too few neurons
        if number in stages and count_params(self.model) < self.gromo_params:
            with self.timed():
                grow_with_gromo(self.row, self.model, self.method.gromo_width, max(1, 4 - stages.index(number)))
            self.optimizer = torch.optim.AdamW(self.model.parameters())
            self.step_flops = step_flops(self.row, self.model)
        self.flops += self.step_flops
        if not (self.optimizer or self.grower):
            return
        batch = next(self.training)
        with self.timed():
            loss = self.row.loss(self.model, batch)
            loss.backward()
            if self.grower:
                self.grower.step(loss)
            if self.optimizer:
                for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
                    group["lr"] = rate * rate_share(number / self.method.steps)
                self.optimizer.step()
                self.optimizer.zero_grad()


def train(row: Row, method: Method, seed: int) -> Result:
    loop = Loop(row, method, seed)
    for number in range(method.steps):
        loop.step(number)
    flops = loop.flops
    if loop.grower:
        flops *= loop.grower.state.train_flops / loop.grower.state.twin_flops
        print(loop.grower.report(), flush=True)
    model = loop.model.eval()
    with torch.no_grad():
        metrics = {"val": row.measure(model, loop.validation), "test": row.measure(model, loop.test)}
    return metrics | {"flops": flops, "seconds": loop.seconds, "params": count_params(model)}


def times_over_lora(row: Row, controllers: Sequence[str], seed: int) -> dict[str, float]:
    """The loops take turns at each step. The rates are usual ones, since they hardly change the time."""
    plain = Method(row.width, row.steps, lr=3e-3)
    lora = Loop(row, replace(plain, lora_lr=1e-3), seed)
    loops = {controller: Loop(row, replace(plain, controller=controller), seed) for controller in controllers}
    for number in range(row.steps):
        for loop in (lora, *loops.values()):
            loop.step(number)
    return {controller: loop.seconds / lora.seconds for controller, loop in loops.items()}


class Comparison:
    def __init__(self, args: Args) -> None:
        self.args = args
        self.known: dict[str, Result] = json.loads(args.file.read_bytes()) if args.file.exists() else {}

    def run(self, row: Row, method: Method, seed: int) -> Result:
        named = asdict(method)
        if method.controller not in ("", TOGETHER) and ":" not in method.controller:
            named["controller"] = digest(find_checkpoint(method.controller).read_bytes())
        key = json.dumps([row.model.__qualname__, row.fingerprint, seed, named])
        if key not in self.known:
            with ExitStack() as stack:
                counts = stack.enter_context(counting_validation()) if "trained longer" in row.peers else []
                result = train(row, method, seed)
            self.known[key] = result | {"measuring_flops": sum(counts)}
            write_atomic(self.args.file, json.dumps(self.known, indent=1))
        return self.known[key]

    def runs(self, row: Row, methods: Sequence[Method]) -> list[Result]:
        """A method for each seed."""
        return [self.run(row, method, seed) for method, seed in zip(methods, self.args.seeds, strict=False)]

    def at_best_rate(self, row: Row, methods: Sequence[Method], name: str) -> list[Method]:
        """By the mean validation metric, since a high rate can suit one seed and ruin another."""
        rates = row.lora_rates if name == "lora_lr" else RATES[name]
        changes: list[dict[str, Any]] = [{name: rate} for rate in rates]
        candidates = [[replace(method, **change) for method in methods] for change in changes]
        return max(candidates, key=lambda tried: fmean(result["val"] for result in self.runs(row, tried)))

    def methods(self, row: Row) -> dict[str, list[Result]]:
        """Growth takes the rates that are best without it."""
        plains = self.at_best_rate(row, [Method(row.width, row.steps)] * len(self.args.seeds), "lr")
        if row.tunes_body:
            plains = self.at_best_rate(row, plains, "body_lr")
        plain = plains[0]
        twins = self.runs(row, plains)
        grown = self.runs(row, [replace(method, controller=self.args.controller) for method in plains])

        def size(width: int) -> int:
            return count_params(row.model(width))

        def peer(name: str, twin: Result, own: Result) -> Method:
            """It gets what growth took with this seed."""
            if name == "trained longer":
                return replace(plain, steps=round(row.steps * (own["flops"] + own["measuring_flops"]) / twin["flops"]))
            if name in ("widened", "gromo"):
                width = nearest(range(row.width, 8 * row.width), size, round(own["params"]))
                return replace(plain, width=width) if name == "widened" else replace(plain, gromo_width=width)
            return plain

        results = {"no growth": twins}
        if row.plan:
            results[TOGETHER] = self.runs(row, [replace(method, controller=TOGETHER) for method in plains])
        results[f"`{self.args.controller}`"] = grown
        for name in row.peers if self.args.peers else ():
            if name == real_rows.LORAS[1]:
                results[name] = self.runs(row, [replace(method, lora_by_shape=True) for method in plains])
                continue
            methods = [peer(name, twin, own) for twin, own in zip(twins, grown, strict=True)]
            flag = {"LoRA": "lora_lr", "full fine-tuning": "body_lr"}.get(name, "lr")
            methods = self.at_best_rate(row, methods, flag)
            results[f"{name}, at {getattr(methods[0], flag):g}"] = self.runs(row, methods)
        return results


def table_lines(name: str, row: Row, methods: dict[str, list[Result]], split: str) -> list[Sequence[str]]:
    def mean(results: list[Result], column: str) -> float:
        return fmean(result[column] for result in results)

    twins = methods["no growth"]
    lines: list[Sequence[str]] = []
    for method, results in methods.items():
        cells = (
            f"`{name}`: {row.metric}" if results is twins else "",
            method,
            ", ".join(f"{result[split]:.{row.digits}f}" for result in results),
            "" if results is twins else str(estimate(*([r[split] for r in side] for side in (results, twins)))),
            f"{mean(results, 'params') - mean(twins, 'params'):,.0f}",
            f"{mean(results, 'flops') / mean(twins, 'flops'):.1f}",
            f"{mean(results, 'seconds'):.1f}",
        )
        lines.append(cells)
    return lines


def main(args: Args) -> None:
    if "distilgpt2" in args.rows and not (args.text and args.text.is_file()):
        raise UserError("--text: distilgpt2 needs the file of Tiny Shakespeare; or name the other --rows")
    check_writable("--file", args.file)
    Machine().claim_process()
    cifar10 = ("cifar10", args.cifar10)
    fashion = ("fashion-mnist", args.fashion_mnist)
    makers: dict[str, Callable[[], Row]] = {
        "resnet-cifar10": lambda: real_rows.FrozenResNet(*cifar10),
        "distilgpt2": lambda: real_rows.DistilGpt2(args.text or Path()),
        "vit": lambda: real_rows.FrozenVit(*cifar10),
        "resnet-fashion": lambda: real_rows.FrozenResNet(*fashion),
        "resnet-tuned": lambda: real_rows.TunedResNet(*cifar10),
        "mlp": lambda: real_rows.PixelMlp(*fashion),
        "cnn": lambda: real_rows.Cnn(*cifar10),
        "diabetes": real_rows.Diabetes,
    }
    comparison = Comparison(args)
    rows = {name: makers[name]() for name in args.rows}  # bad data shows at once
    if args.timing:
        for name, row in rows.items():
            for seed in args.seeds if row.plan else ():
                ratios = times_over_lora(row, (args.controller, TOGETHER), seed)
                found = ", ".join(f"{controller} {ratio:.2f}" for controller, ratio in ratios.items())
                print(f"{name}, seed {seed}, CPU time over LoRA's: {found}", flush=True)
        return
    head = "Row", "Method", f"By seed ({args.split})", "Gain", "Added parameters", "FLOPs", "Seconds"
    lines: list[Sequence[str]] = [head]
    for name, row in rows.items():
        lines += table_lines(name, row, comparison.methods(row), args.split)
    print(markdown(lines))


if __name__ == "__main__":
    cli(Args, main)
