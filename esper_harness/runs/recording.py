"""Recorded episodes: gzipped JSON lines of states and actions. Observations and rewards are computed on reading."""

import copy
import gzip
import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import torch
from torch import Tensor

from esper_core import Action, Controller, Episode, Reward, State, UserError
from esper_harness.base.checkpoint import check_version
from esper_harness.base.files import write_atomic
from esper_harness.base.old_files import UNSAID, upgrade_state
from esper_harness.controllers.encoding import Obs, Spec, encode, growth_spec
from esper_harness.episodes.pool import Pool
from esper_harness.growth.features import Observe
from esper_harness.growth.seed_sets import SeedSet, named_set
from esper_harness.runs.prepare import own_code
from esper_harness.runs.run import Run
from esper_harness.runs.run_folder import read_record, resumed_folder
from esper_harness.tasks.presets import environment_name
from esper_harness.tasks.settings import Experiment, between, check_writable, flag
from esper_harness.tasks.task import task_id

RECORDING_VERSION = 4
MAX_LINE_BYTES = 200_000_000


@dataclass(frozen=True, slots=True)
class Recording:
    """Save episodes for bc_factored.py and iql_factored.py."""

    record: Path | None = None
    """play the final controller on training tasks, and save the states and actions to this file"""
    record_episodes: Annotated[int, between(1, 10**6)] = 500
    """how many episodes to record"""

    def check(self, args: Experiment) -> None:
        check_writable("--record", self.record)
        if self.record and self.record.exists():
            folder = resumed_folder(args)  # a resumed run may write its own recording again
            if not folder or read_record(folder)["args"].get("record") != str(self.record.resolve()):
                raise UserError(f"--record: {self.record} exists already; delete it, or pick another name")


def fields_of(record: Any) -> dict[str, Any]:
    """One level of `asdict`, which would copy every number."""
    return {item.name: getattr(record, item.name) for item in fields(record)}


def packed(episodes: Sequence[Episode]) -> bytes:
    lines = (json.dumps(episode, default=fields_of, separators=(",", ":")) + "\n" for episode in episodes)
    return gzip.compress("".join(lines).encode())


def packed_header(episodes: int, run: Run) -> bytes:
    header = {"format": "esper-recording", "format_version": RECORDING_VERSION, "episodes": episodes}
    return gzip.compress(json.dumps(header | {"environment": run.environment}).encode() + b"\n")


def write_recording(path: Path, episodes: Sequence[Episode], run: Run) -> None:
    write_atomic(path, packed_header(len(episodes), run) + packed(episodes))


def record(controller: Controller, options: Recording, run: Run, pool: Pool) -> None:
    if options.record is None:
        return
    tasks = [task_id("train", run.args.seed, n) for n in range(options.record_episodes)]
    scores = []
    controller = copy.deepcopy(controller)  # one that samples must reach the evaluation with its stream untouched
    lines = [packed_header(len(tasks), run)]
    for episodes in run.share_out(lambda mine: pool.play(controller, mine), tasks, pool.num_envs):
        lines.append(packed(episodes))
        scores += [episode.validation_score for episode in episodes]
        run.progress("recording", len(scores), len(tasks), f"validation score {fmean(scores):.1f}")
    if run.writes:
        write_atomic(options.record, b"".join(lines))
    run.say(f"Recorded {len(tasks)} episodes in {options.record}")


def check_environment(path: Path, recorded: dict[str, Any], args: Experiment) -> None:
    """Prices are part of the recorded states, and the other two decide what the learner is scored on."""
    task = args.make_task()
    prices = args.make_prices()
    recorded = UNSAID | recorded
    if recorded["price_code"] != own_code(prices):
        raise UserError(
            f"--recording: {path} was made with other prices ({recorded['price_code'] or 'the usual ones'})"
        )
    ours = {"env_id": task.name if task else environment_name(args), "epochs": args.epochs}
    for name, value in (ours | {"rent": prices.rent, "compute_rent": prices.compute_rent}).items():
        if recorded[name] != value:
            raise UserError(
                f"--recording: {path} was made with {flag(name)} {recorded[name]}, and this run has {value}; "
                "pass the environment's flags that it was recorded with"
            )


def limited_lines(file: Any, path: Path, max_gb: float) -> Iterator[bytes]:
    """A small archive can unpack to any size."""
    total = 0
    while line := file.readline(MAX_LINE_BYTES):
        total += len(line)
        if total > max_gb * 1e9 or len(line) == MAX_LINE_BYTES:
            limits = f"--max-data-gb ({max_gb:g}), or of {MAX_LINE_BYTES // 10**6} MB for one episode"
            raise UserError(f"--recording: {path} unpacks to more than the limit of {limits}")
        yield line


def read_recording(path: Path, args: Experiment | None = None) -> list[Episode]:
    """With `args`, a recording of another environment is refused."""
    if not path.is_file():
        raise UserError(f"--recording: there is no file {path}")
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            lines = limited_lines(file, path, (args or Experiment()).training.max_data_gb)
            if not (first := next(lines, None)):
                raise UserError(f"--recording: {path} is empty")
            header = json.loads(first)
            check_version(path, header["format_version"], RECORDING_VERSION)
            if args:
                check_environment(path, header["environment"], args)
            episodes = []
            for line in map(json.loads, lines):
                steps = {
                    "states": [State.from_dict(upgrade_state(state)) for state in line["states"]],
                    "actions": list(map(Action._make, line["actions"])),
                }
                episodes.append(Episode(**line | steps))
            expected = header["episodes"]
    except EOFError as error:
        raise UserError(f"--recording: {path} is cut short") from error
    except (OSError, ValueError, KeyError, TypeError, zlib.error) as error:
        raise UserError(f"--recording: {path} is damaged, cut short or not a recording: {error!r}") from error
    if not episodes or len(episodes) != expected:
        raise UserError(f"--recording: {path} is empty or cut short: it has {len(episodes)} of {expected} episodes")
    return episodes


@dataclass(frozen=True, slots=True)
class Transitions:
    """Whole episodes as [steps, episodes, ...]. The last step of each is a termination."""

    spec: Spec
    obs: Obs
    actions: Tensor
    rewards: Tensor
    tasks: Tensor  # [episodes]: equal where two episodes played the same task

    @property
    def blueprints(self) -> SeedSet | None:
        """The set that was recorded with. With other blueprints than its own, None leaves the choice to the task."""
        seeds = named_set(self.spec.seed_set)
        return seeds if tuple(seeds) == self.spec.blueprints else None


def load_transitions(
    paths: Sequence[Path], observe: Observe, reward: Reward | None = None, args: Experiment | None = None
) -> Transitions:
    if not paths:
        raise UserError("--recording: name at least one file, made with --record")
    observations = []
    actions = []
    rewards = []
    layouts = {}
    tasks: list[int] = []
    recordings = [read_recording(path, args) for path in paths]
    slots = max(len(episode.states[0].slots) for episodes in recordings for episode in episodes)
    for path, episodes in zip(paths, recordings, strict=True):
        first = episodes[0].states[0]
        spec = growth_spec(first, observe)
        # A controller of the identity seeds learns from hosts of any shape.
        names = () if named_set(first.seed_set).joins_at_once else tuple(place.name for place in first.places)
        layouts[len(episodes[0].actions), names, spec.blueprints] = path
        if len(layouts) > 1:
            files = " and ".join(map(str, layouts.values()))
            raise UserError(f"--recording: {files} differ in epochs, slots or blueprints")
        for episode in episodes:
            observations.append(encode(episode.states[:-1], observe, spec, slots))
            actions.append(torch.tensor(episode.actions))
            steps = zip(episode.states, episode.actions, episode.states[1:], strict=False)
            rewards.append(torch.tensor([float(sum(reward(*step).values())) if reward else 0.0 for step in steps]))
            tasks.append(episode.task)
    obs = Obs(*(torch.stack(part, 1) for part in zip(*observations, strict=True)))
    numbers = {task: number for number, task in enumerate(dict.fromkeys(tasks))}
    return Transitions(
        spec, obs, torch.stack(actions, 1), torch.stack(rewards, 1), torch.tensor([numbers[t] for t in tasks])
    )
