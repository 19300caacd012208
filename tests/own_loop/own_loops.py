"""Loops that the tests run in other processes: python own_loops.py FUNCTION [ARGUMENT]"""

import math
import sys
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from esper_core import WAIT, Action, Op
from esper_harness import Everywhere
from esper_harness.own_loop.grower import Grower
from ppo_lstm_factored import load_controller


def resumable(name, stop=math.inf, resume=False):
    """Gradient accumulation, dropout and a schedule, with a ruined step after the stop."""
    torch.manual_seed(0)
    x = torch.randn(64, 1, 6, 6)
    y = (x[:, 0, 0, 0] * x[:, 0, 0, 1] > 0).long()
    layers = nn.Conv2d(1, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.Dropout(0.1), nn.Tanh()
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(144, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 48)
    controller = Everywhere("identity.bypass_conv") if name == "plan" else load_controller("shapes", sample=True)
    grower = Grower(model, optimizer, [(x, y)], controller=controller, steps=48)
    parts = {"grower": grower, "model": model, "optimizer": optimizer, "schedule": schedule}
    first = 0
    if resume:
        saved = torch.load(f"{name}.pt", weights_only=True)
        for key in list(parts)[:: 1 if name == "plan" else -1]:
            parts[key].load_state_dict(saved[key])
        first = saved["pass"]
    for number in range(first, 96):
        if number == stop:
            torch.save({key: part.state_dict() for key, part in parts.items()} | {"pass": number}, f"{name}.pt")
            return None
        torch.manual_seed(number)
        loss = F.cross_entropy(model(x[number % 2 :: 2]), y[number % 2 :: 2]) / 2
        (loss * (math.nan if number == 44 else 1)).backward()
        grower.step(loss)
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return {"weights": model.state_dict(), "events": grower.events, "done": grower.state.done}


def resume():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.save({name: resumable(name, resume=True) for name in ("plan", "learned")}, "resumed.pt")


class Script:
    """Only rank 0's wishes are to count."""

    def act(self, states, memory):
        assert dist.get_rank() == 0
        plan = {0: Action(Op.GERMINATE, 0, 2), 1: Action(Op.GERMINATE, 1, 8), 2: Action(Op.FOSSILIZE, 0)}
        plan |= {3: Action(Op.CULL, 1), 4: Action(Op.GERMINATE, 1, 1)}
        return [plan.get(states[0].epoch, WAIT)], memory


def rank():
    from esper_harness.growth.seed_sets import IDENTITY_BLUEPRINTS

    dist.init_process_group("gloo")
    me = dist.get_rank()
    torch.manual_seed(me)
    x = torch.randn(64 + 32 * me, 4)
    y = (x[:, 0] * x[:, 1] > 0).long()
    host = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    model = nn.parallel.DistributedDataParallel(host)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    options = {"blueprints": IDENTITY_BLUEPRINTS, "seed_lr": 0.02, "seed": me, "slots": ["module.0", "1"]}
    grower = Grower(model, optimizer, [(x, y)], 9, Script(), **options)
    for epoch in range(9):
        for _ in range(12):
            with model.no_sync():
                (loss := F.cross_entropy(model(x[::2]), y[::2])).backward()
                grower.step(loss)
            (loss := F.cross_entropy(model(x[1::2]), y[1::2])).backward()
            grower.step(loss)
            optimizer.step()
            optimizer.zero_grad()
        if epoch == 5 and me == 1:
            host[2].bias.data.fill_(math.nan)
        grower.end_epoch()
    result = {"weights": grower.detach().state_dict(), "events": grower.events, "metric": grower.state.val_accuracy}
    torch.save(result | {"hits": int((host(x).argmax(1) == y).sum())}, f"rank{me}.pt")
    if me == 0:  # a grower on a bare model never communicates, so this cannot hang
        Grower(host, optimizer, [(x, y)], 2).end_epoch()
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
