"""From flags, and a script's own task or prices, to the checked `Setup` that environments are made from."""

import ast
import inspect
import pickle
import textwrap
from dataclasses import asdict, replace
from typing import Any

import torch

import esper_core as core
from esper_core import UserError
from esper_harness.base.errors import describe
from esper_harness.base.files import digest
from esper_harness.base.nested import all_tensors
from esper_harness.growth.batches import unpack
from esper_harness.growth.host_calls import call_host, inspecting
from esper_harness.growth.seed_sets import SeedSet, seed_set
from esper_harness.growth.tracing import probe, trace
from esper_harness.own_loop.slot_picking import pick_slots
from esper_harness.runs.run_folder import read_record, resumed_folder
from esper_harness.tasks.environment import Setup
from esper_harness.tasks.presets import task_from_flags
from esper_harness.tasks.settings import Experiment
from esper_harness.tasks.task import Task, plain_attributes


def prepare(args: Experiment, blueprints: core.Blueprints | None = None, usual: SeedSet | None = None) -> Setup:
    """Decode the data and find the slots, so that a mistake shows before any long work.

    The seeds are the first that is given of: `blueprints`, those of a user's task, the script's `usual`, the task's.
    """
    own = args.make_task()
    if own is not None and not isinstance(own, Task):
        raise UserError(f"make_task must return an instance of a Task, not {own!r}")
    task = own or task_from_flags(args)
    seeds = seed_set(blueprints or (own and own.blueprints) or usual or task.blueprints)
    task.suit_seeds(seeds)
    given = {name: value for name, value in asdict(args.lifecycle).items() if value is not None}
    rules = replace(task.rules or seeds.rules, **given)
    setup = Setup(task, args.epochs, (), seeds, rules, args.make_prices(), args.machine)
    if own is not None:
        check_own_task(setup.variant(0))
    if task.has_variants():
        return replace(setup, slots=tuple(task.slots))
    host = setup.build_host(0)
    example = setup.example()
    slots = args.slots or task.slots
    if not slots and (folder := resumed_folder(args)):  # another release may have picked others
        slots = read_record(folder)["environment"]["slots"]
    calls = trace(host, example)
    sites = probe(host, slots or pick_slots(host, calls, seeds), example, calls)
    return replace(setup, slots=tuple(site.place.name for site in sites))


def check_own_task(setup: Setup) -> None:
    """A score is a difference from a twin, so one task number has to give one host and one stream of batches."""
    task = setup.task
    if isinstance(task.slots, str) or task.steps_per_epoch < 1:
        raise UserError(f"the task {task.name} needs a tuple of names as its slots, and steps_per_epoch of 1 or more")

    def instance() -> tuple[torch.nn.Module, list[Any]]:
        host = setup.build_host(0)
        batch = next(setup.batches(0, "train"))
        inputs, labels = unpack(batch, setup.machine.device)
        if not all_tensors(inputs):
            raise UserError(f"the task {task.name} must give batches of tensors")
        with inspecting(host):
            task.loss(call_host(host, inputs), labels)
        return host, [host.state_dict(), batch, setup.validation(0)]

    try:
        (host, first), (other, second) = instance(), instance()
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"the task {task.name} fails on its first batch with {describe(error)}") from error
    if {p.data_ptr() for p in host.parameters()} & {p.data_ptr() for p in other.parameters() if p.requires_grad}:
        raise UserError(f"the task {task.name} hands out the same weights twice; build_host must return a new host")
    for what, ours, theirs in zip(("hosts", "batches", "validation batches"), first, second, strict=True):
        pairs = zip(all_tensors(ours), all_tensors(theirs), strict=False)
        if not all(a.shape == b.shape and torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in pairs):
            raise UserError(
                f"the task {task.name} gives different {what} for one task number. Draw them from torch's own random "
                "stream, or from a generator that is seeded with that number"
            )


def check_picklable(setup: Setup) -> None:
    for what, part in (("a blueprint", setup.blueprints), ("the task", setup.task), ("the prices", setup.prices)):
        try:
            pickle.dumps(part)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UserError(
                f"{what} cannot be sent to the workers ({error}). Build it with a top-level function or class"
            ) from error


def own_code(thing: Any) -> str | None:
    """The name of a script's own class, and a digest of its code that comments and layout do not change."""
    classes = [
        c for c in type(thing).__mro__ if not c.__module__.startswith(("esper_core", "esper_harness", "builtins"))
    ]
    if not classes:
        return None
    try:
        code = [ast.dump(ast.parse(textwrap.dedent(inspect.getsource(kind)))) for kind in classes]
    except (OSError, TypeError) as error:
        raise UserError(f"define {classes[0].__name__} in a file, so that the run can record its code") from error
    return f"{classes[0].__name__} {digest(*code)[:8]}"


def describe_environment(setup: Setup) -> dict[str, Any]:
    """What makes two runs' scores the same thing; and the rules, which a comparison may vary."""
    task: Task = setup.task
    own = {"task_code": own_code(task), "price_code": own_code(setup.prices)}
    shared = {"epochs": setup.epochs, "slots": list(setup.slots), "rules": asdict(setup.rules)}
    return task.describe() | plain_attributes(setup.prices) | own | shared
