"""Measure a finished episode on held-out data, and train its twin and its controls. This runs in the workers."""

import inspect
import io
import json
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

import esper_core as core
from esper_core import WAIT, Usage
from esper_harness.base.files import cache_folder, digest, write_atomic
from esper_harness.growth.batches import unpack
from esper_harness.growth.host_calls import call_host, muting
from esper_harness.growth.metrics import Tallies
from esper_harness.growth.whole_set import NeedsMoreRoom
from esper_harness.tasks.environment import Environment, Setup


class Outcome(NamedTuple):
    """What a score is made from."""

    metric: float
    usage: Usage


class Finish(NamedTuple):
    grown: Outcome
    loss: float
    by_class: dict[str, float]
    controls: dict[str, Outcome]
    weights: bytes | None


@torch.no_grad()
def held_out(env: Environment, split: str) -> tuple[float, float, dict[str, float]]:
    """The metric, the loss and each image class's accuracy. In float32, so that an export gives the same figure."""
    objective = env.growth.objective
    classes = env.task.reported_classes()
    tallies = Tallies(objective)
    answers = []
    with env.on_device(), core.evaluating(env.host), core.random_stream(0, env.device), env.machine.full_precision():
        for batch in env.setup.batches(env.number, split):
            inputs, labels = unpack(batch, env.device)
            output = call_host(env.host, inputs)
            tallies.add(output, labels)
            if classes:
                answers.append(torch.stack([labels, output.argmax(-1) == labels]))
        try:
            tally = tallies.rows().cpu().double().sum(0).tolist()
        except NeedsMoreRoom:
            return held_out(env, split)
        by_class = {}
        if classes:
            labels, hits = torch.cat(answers, 1).cpu()
            shares = labels.bincount(hits.double(), len(classes)) / labels.bincount(minlength=len(classes))
            by_class = dict(zip(classes, (100 * shares).tolist(), strict=True))
    return objective.points(tally, env.growth.state.start_loss), objective.mean_loss(tally), by_class


def finish(env: Environment, split: str, with_controls: bool, keep_weights: bool) -> Finish:
    growth = env.growth
    metric, loss, by_class = held_out(env, split)
    grown = Outcome(metric, growth.usage())
    weights = None
    if keep_weights:
        buffer = io.BytesIO()
        with env.on_device():
            torch.save(growth.model.state_dict(), buffer)
        weights = buffer.getvalue()
    controls = {"proven": without_unproven(env, split, grown)}
    if with_controls:
        controls |= train_controls(env, split, grown.usage)
    return Finish(grown, loss, by_class, controls, weights)


def without_unproven(env: Environment, split: str, grown: Outcome) -> Outcome:
    """Their parameters are given back. The FLOPs that they took in training are spent."""
    growth = env.growth
    slots = env.growth.model.slots
    unproven = [slot for slot in slots if slot.state.stage in core.LIVE]
    if not unproven:
        return grown
    fossils = {i: seed for i, seed in growth.model.present_seeds().items() if slots[i] not in unproven}
    params = grown.usage.params - sum(slot.state.params for slot in unproven)
    with muting(unproven):
        metric = held_out(env, split)[0]
    return Outcome(metric, replace(grown.usage, params=params, inference_flops=growth.flops.cost(fossils).inference))


def train_alone(env: Environment) -> list[float]:
    """With no controller. It returns the validation curve."""
    return [env.growth.state.val_accuracy] + [env.play_epoch(WAIT).val_accuracy for _ in range(env.setup.epochs)]


def train_controls(grown: Environment, split: str, usage: Usage) -> dict[str, Outcome]:
    """Three other ways to spend what growth spent. Each is charged for what it really took, against the same twin."""

    def outcome(env: Environment) -> Outcome:
        train_alone(env)
        own = env.growth.usage()
        taken = replace(usage, params=own.params, train_flops=own.train_flops, inference_flops=own.inference_flops)
        return Outcome(held_out(env, split)[0], taken)

    env = Environment(grown.setup, grown.stream)
    number = grown.number
    env.reset(number)
    with env.on_device():
        for i, seed in enumerate(grown.growth.state.slots):
            if seed.blueprint and seed.blend:
                env.growth.build_in(i, seed.blueprint, seed.blend)
    controls = {"scratch": outcome(env)}
    env.reset(number, steps=round(grown.steps * usage.train_flops / usage.twin_train_flops))
    controls["longer"] = outcome(env)
    if wider := grown.task.widened(number, usage.params):
        env = Environment(replace(grown.setup, task=wider), grown.stream)
        env.reset(number)
        controls["wider"] = outcome(env)
    return controls


def code_files(setup: Setup, host: torch.nn.Module) -> set[Path]:
    """All of Esper; the files that define the host's layers and the task; and what those import from beside them."""
    classes = {type(module) for module in host.modules()} | set(type(setup.task).__mro__)
    classes = {kind for kind in classes if not kind.__module__.startswith("torch.")}
    methods = [inspect.unwrap(f) for kind in classes for f in vars(kind).values() if inspect.isfunction(f)]
    esper = {Path(core.__file__), *Path(__file__).parents[1].rglob("*.py")}
    own = {Path(method.__code__.co_filename) for method in methods} - esper
    own = {file.resolve() for file in own | setup.task.host_files() if file.is_file()}
    if not own:
        return esper
    loaded = [Path(name) for m in list(sys.modules.values()) if (name := getattr(m, "__dict__", {}).get("__file__"))]
    loaded = [file for file in loaded if "site-packages" not in file.parts and file.is_file()]
    return esper | own | {file for file in loaded if any(file.is_relative_to(other.parent) for other in own)}


def twin_key(setup: Setup, number: int, split: str) -> str:
    host = setup.build_host(number)
    code = sorted({file.read_bytes() for file in code_files(setup, host)})
    tensors = [*host.parameters(), *host.buffers()]
    weights = [t.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data for t in tensors]
    on_gpu = setup.machine.device.type == "cuda"  # kernels, and so rounding, follow the hardware
    hardware = torch.cuda.get_device_name() if on_gpu else torch.backends.cpu.get_cpu_capability()
    machine = setup.machine, hardware, str(torch.__version__), setup.slots if setup.machine.compile else ()
    task = setup.task.describe(), [t.requires_grad for t in tensors], repr(host), setup.epochs
    return digest(number, split, task, machine, setup.task.undescribed_state(), *code, *weights)


def twin(setup: Setup, number: int, split: str, stream: Any = None) -> dict[str, Any]:
    """The never-grown twin's held-out metric and loss, and its validation curve."""
    setup = setup.variant(number)
    file = cache_folder() / "twins" / f"{twin_key(setup, number, split)}.json" if setup.task.fingerprint else None
    if file and file.exists():
        with suppress(ValueError, KeyError, TypeError):  # a damaged file is made again
            cached = json.loads(file.read_bytes())
            if cached["digest"] == digest(cached["twin"]):
                return cached["twin"]
    env = Environment(setup, stream)
    env.reset(number)
    curve = train_alone(env)
    metric, loss, _ = held_out(env, split)
    result = {"metric": metric, "loss": loss, "curve": curve}
    if file:
        write_atomic(file, json.dumps({"twin": result, "digest": digest(result)}))
    return result
