"""Small real things for the tests to share."""

import csv
import functools
import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from warm_python import WarmPython

import esper_core as core
import ppo_lstm_factored as ppo
from esper_core import Action, Blueprint, Op, Rules
from esper_harness.base.checkpoint import load_checkpoint
from esper_harness.controllers.encoding import encode, growth_spec
from esper_harness.controllers.saved_agents import gumbel_noise
from esper_harness.episodes.episode_log import Finished
from esper_harness.episodes.vector import Step, flat_obs, flat_spec
from esper_harness.growth.host_calls import cross_entropy
from esper_harness.growth.observe_blended import observe
from esper_harness.own_loop.grower import Grower
from esper_harness.runs import command_line
from esper_harness.runs.prepare import prepare
from esper_harness.runs.run import Run
from esper_harness.tasks.environment import Environment
from esper_harness.tasks.settings import Experiment, flatten, unflatten

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "tests" / "samples"
TINY = (
    "--epochs 4 --host-batches 1 --host-batch-size 16 --host-val-size 16 --num-envs 4 --num-workers 0 "
    "--eval-episodes 2 --eval-every 0 --no-cuda"
)
TINY_PPO = "--group-size 2 --total-timesteps 32 --update-epochs 2 --num-minibatches 2 --hidden-size 16"


def words(*flags):
    """Strings are split at spaces, and paths are kept whole. A later flag overrides an earlier one."""
    return [word for flag in flags for word in (flag.split() if isinstance(flag, str) else [str(flag)])]


def take_settings(kind, arguments):
    """Tests write a setting that has no flag as `name=value`. It returns the flags, and the settings."""
    known = flatten(kind())
    pairs = [word.split("=") for word in arguments if "=" in word and word.split("=")[0] in known]
    flags = [word for word in arguments if word.split("=") not in pairs]
    return flags, {name: json.loads(value) for name, value in pairs}


def parse(kind, arguments):
    flags, settings = take_settings(kind, arguments)
    return unflatten(command_line.parse(kind, flags), settings)


def backdate_event_files():
    """They are read in the order of the second in their name, so a resumed run would wait for the next one."""
    for file in sorted(Path().glob("*/events.out.tfevents.*")):
        start, second, rest = re.split(r"(?<=tfevents\.)(\d+)", file.name)
        os.utime(file, (0, file.stat().st_mtime - 2))
        file.rename(file.with_name(f"{start}{int(second) - 2}{rest}"))


def run(script, *flags, tiny=True):
    """A script's command line, in this process."""
    defaults = [TINY, TINY_PPO if hasattr(script, "ppo_loss") else ""] if tiny else []
    defaults += ["--num-workers 0"] * hasattr(script.Args(), "num_workers")
    if "--resume" in words(*flags):
        backdate_event_files()
    flags, settings = take_settings(script.Args, words(*defaults, *flags))
    command_line.cli(script.Args, lambda args: script.main(unflatten(args, settings) if settings else args), flags)


def start(*arguments, env=None, cold=False, fork_workers=True):
    """Python in a process group of its own, so that a test can signal or count all that it starts.

    A `cold` one is a new interpreter, for what has to be set before torch is imported.
    """
    env = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"} | (env or {})
    if not cold:
        return WarmPython(words(*arguments), env, fork_workers)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *words(*arguments)], env=env, start_new_session=True, **pipes)


def finish(process, status=0):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == status, output
    return output


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def processes(session=None, parent=None):
    """The command line of each live process in this session, or with this parent."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, its_parent, _, its_session = (folder / "stat").read_text().rpartition(")")[2].split()[:4]
            if state != "Z" and (int(its_session) == session or int(its_parent) == parent):
                found[int(folder.name)] = (folder / "cmdline").read_text()
    return found


def rows(folder, name="eval.csv"):
    return list(csv.DictReader((Path(folder) / name).read_text().splitlines()))


def growth_lines(folder):
    return [json.loads(line) for line in (Path(folder) / "growth.jsonl").read_text().splitlines()]


def events(folder):
    return EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()


def curve(folder, tag):
    return [point.value for point in events(folder).Scalars(tag)]


def weights(folder):
    return load_checkpoint(folder)["agent"]


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def environment(*flags, blueprints=None):
    return Environment(prepare(parse(Experiment, words(TINY, *flags)), blueprints))


def planting(state, slot, blueprint, blend="linear"):
    return Action(Op.GERMINATE, slot, [b.name for b in state.blueprints].index(blueprint), core.BLENDS.index(blend))


class Garden:
    """A grower, in a loop that trains on one batch and validates on the same."""

    def __init__(self, family="cnn", host=None, epochs=12, lr=0.05, slots=("block1", "block2"), data=None, **options):
        torch.manual_seed(0)
        if family == "cnn":
            self.y = torch.arange(32) % 4
            self.x = torch.randn(32, 1, 6, 6) + torch.randn(4, 1, 6, 6)[self.y]
            self.host = host or core.cnn_host(1, 4, (8, 8), {})
        else:
            self.x = torch.randint(4, (8, 6))
            self.y = self.x.roll(1, 1)
            self.host = host or core.gpt_host(6, 4, (8, 8), {})
        self.x, self.y = data or (self.x, self.y)
        self.optimizer = torch.optim.SGD(self.host.parameters(), lr, momentum=0.9)
        self.grower = Grower(self.host, self.optimizer, [(self.x, self.y)], epochs, slots=slots, **options)
        self.model = self.grower.model

    def backward(self):
        self.optimizer.zero_grad()
        loss = cross_entropy(self.host(self.x), self.y)
        if loss.requires_grad:
            loss.backward()
        return loss

    def epoch(self, action=core.WAIT, batches=1):
        self.grower.act(action)
        for _ in range(batches):
            self.grower.step(self.backward())
            self.optimizer.step()
        return self.grower.end_epoch()

    def plant(self, slot, blueprint, blend="linear", wait=0, batches=1):
        state = self.epoch(planting(self.grower.state, slot, blueprint, blend), batches)
        for _ in range(wait):
            state = self.epoch(batches=batches)
        return state


class Recall:
    """A cue of -1 or 1, then blanks; the last action is paid if it names the cue. Episodes end out of step."""

    spec = flat_spec(2, 2)

    def __init__(self, num_envs, pay=lambda reward, step: reward, truncate=False, seed=0):
        self.num_envs, self.pay, self.truncate, self.seed = num_envs, pay, truncate, seed
        self.length = 3 + torch.arange(num_envs) % 2

    def reset(self, steps_done):
        self.generator, self.steps = torch.Generator().manual_seed(self.seed + steps_done), 0
        self.time, self.cue = torch.zeros(self.num_envs), self.draw()
        return self.observe()

    def draw(self):
        return torch.randint(2, (self.num_envs,), generator=self.generator)

    def observe(self):
        return flat_obs(torch.stack([(2 * self.cue - 1) * (self.time == 0), self.time / self.length], 1), 2)

    def step(self, actions):
        self.time, self.steps = self.time + 1, self.steps + 1
        done, final = self.time == self.length, self.observe()
        reward = (done & (actions[:, 0] == self.cue)).float()
        finished = [Finished(i, reward[i].item(), int(self.length[i])) for i in done.nonzero()[:, 0].tolist()]
        self.time, self.cue = self.time * ~done, torch.where(done, self.draw(), self.cue)
        ends = done & (not self.truncate), done & self.truncate
        return Step(self.observe(), self.pay(reward, self.steps), *ends, finished, final)


def train_on(make_envs=Recall, *flags, updates=2, folder="run", script=ppo):
    """`train` for this many updates of 16 environments and 8 steps."""
    defaults = f"--no-cuda --num-envs 16 --num-steps 8 --group-size 1 --hidden-size 16 --run-dir {folder}"
    defaults += " --learning-rate 2e-3 --num-minibatches 2 --update-epochs 6 --clip-coef 0.4 --ent-coef 0.04"
    args = parse(script.Args, words(defaults, f"--total-timesteps {128 * updates}", *flags))
    with Run(args, script.__file__) as logs:
        return script.train(args, make_envs(args.num_envs), logs)


LENIENT = Rules(min_gradient_ratio=0.0, min_contribution_points=-100.0)


class Scaled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(x, self.weight, self.training)


def only(function):
    return {"cnn.test": Blueprint(lambda width: Scaled(function), "linear")}


class Parasite(nn.Module):
    """Shuffles the channels and silences most: the host must adapt to it, and ends up worse."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x.roll(1, 1) * (torch.arange(x.shape[1]) < 3)[:, None, None] * self.weight


def parasitised():
    torch.manual_seed(0)
    y = torch.arange(256) % 4
    x = torch.randn(256, 1, 6, 6) + 0.6 * torch.randn(4, 1, 6, 6)[y]
    table = {"cnn.parasite": Blueprint(Parasite, "linear")}
    garden = Garden(data=(x, y), blueprints=table, rules=Rules(min_gradient_ratio=0.0))
    garden.epoch(batches=100)
    return garden.plant(1, "cnn.parasite", wait=3, batches=40)


@functools.cache
def growth_batch(steps=6):
    """One real episode in which every op is legal at some point, as [steps, 4 envs]."""
    garden = Garden()
    states = [garden.grower.state, garden.plant(0, "cnn.conv_light", batches=8)]
    states += [garden.epoch(batches=8) for _ in range(4)]
    spec = growth_spec(states[0], observe)
    obs = encode(states, observe, spec)
    return spec, obs.apply(lambda x: x[torch.arange(steps) % 6, None].expand(-1, 4, *x.shape[1:])), states


def replay(agent, obs, **options):
    return agent(obs, agent.initial_memory(4), torch.zeros(len(obs.legal), 4, dtype=torch.bool), **options)


def noise_for(obs, seed=0):
    return gumbel_noise(len(obs.legal), 4, obs.legal, torch.Generator().manual_seed(seed))


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start_ranks(*arguments):
    """Two processes, with the variables that torchrun would give them."""
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [start(*arguments, env=shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
