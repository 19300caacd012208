"""Rollbacks, interruptions and resumes, alone and in any order."""

import copy
import io
import math
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import planting, same
from torch import nn

from esper_core import WAIT, Action, Op, UserError
from esper_harness import Everywhere, Grower
from esper_harness.growth.seed_sets import IDENTITY_BLUEPRINTS

X = torch.randn(128, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] * X[:, 1] > 0).long()  # no linear host can learn this


def adamw(host):
    return torch.optim.AdamW(host.parameters(), 0.01)


class Loop:
    def __init__(self, make=adamw, epochs=16, **options):
        torch.manual_seed(0)
        self.host = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2)).requires_grad_(make is not None)
        self.optimizer = make and make(self.host)
        options = {"slots": ["0", "1"], "seed_lr": 0.01, "blueprints": IDENTITY_BLUEPRINTS} | options
        self.grower = Grower(self.host, self.optimizer, [(X, Y)], epochs, **options)

    def backward(self, factor=1.0):
        (loss := F.cross_entropy(self.host(X * factor), Y)).backward()
        return loss

    def update(self):
        if self.optimizer:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def steps(self, count, factor=1.0):
        for _ in range(count):
            self.grower.step(self.backward(factor))
            self.update()

    def epoch(self, factor=1.0, steps=15):
        self.steps(steps, factor)
        return self.grower.end_epoch()

    def plant(self, slot):
        self.grower.act(planting(self.grower.state, slot, "identity.mlp"))

    def parts(self):
        return [part for part in (self.host, self.optimizer, self.grower) if part]

    def save(self):
        buffer = io.BytesIO()
        torch.save([part.state_dict() for part in self.parts()], buffer)
        return buffer.getvalue()

    def load(self, saved):
        for part, state in zip(self.parts(), torch.load(io.BytesIO(saved), weights_only=True), strict=True):
            part.load_state_dict(state)
        return self

    def seeds(self):
        return [slot.state.blueprint is not None for slot in self.grower.model.slots]

    def everything(self):
        grower = self.grower.state_dict()
        del grower["seconds"]
        gradients = [p.grad for p in self.host.parameters()]
        return plain([self.host.state_dict(), self.optimizer and self.optimizer.state_dict(), grower, gradients])


def plain(value):
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return repr(value.tolist() if isinstance(value, torch.Tensor) else value)


def with_a_good_seed(**options):
    loop = Loop(**options)
    loop.plant(0)
    for _ in range(4):
        loop.epoch()
    assert loop.grower.state.val_accuracy > 90
    return loop


def test_every_rollback_brings_back_the_last_good_model_with_its_seeds():
    loop = with_a_good_seed()
    good = loop.host(X)
    loop.plant(1)
    assert loop.epoch(math.nan).rollbacks == 1 and loop.seeds() == [True, False] and torch.equal(loop.host(X), good)
    loop.epoch()
    good = loop.host(X)
    loop.grower.act(Action(Op.CULL, 0))
    assert loop.epoch(math.nan).rollbacks == 2 and loop.seeds() == [True, False] and torch.equal(loop.host(X), good)
    assert loop.epoch(math.nan).rollbacks == 3 and loop.seeds() == [True, False] and torch.equal(loop.host(X), good)


def test_the_loss_that_a_cull_brings_is_no_blow_up():
    loop = with_a_good_seed(make=None)
    for _ in range(5):
        loop.epoch()
    loop.grower.act(Action(Op.CULL, 0))
    assert loop.epoch().rollbacks == 0 and loop.seeds() == [False, False]


class Lookahead:
    def __init__(self, host):
        self.inner = adamw(host)
        self.param_groups, self.zero_grad = self.inner.param_groups, self.inner.zero_grad
        self.state = {p: {"slow": p.detach().clone()} for p in host.parameters()}

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for p, state in self.state.items():
            p.copy_(state["slow"].lerp_(p, 0.8))


def test_a_rollback_reaches_the_state_of_a_wrapper_optimiser_and_of_the_one_inside():
    loop = with_a_good_seed(make=Lookahead)
    loop.epoch(math.nan)
    state = loop.epoch()
    assert state.rollbacks == 1 and state.val_accuracy > 90


@pytest.mark.parametrize(("loss", "rollbacks"), [(1.2, 0), (1200, 1)])
def test_a_training_loss_may_rise_but_not_far_above_its_start(loss, rollbacks):
    loop = with_a_good_seed()
    while F.cross_entropy(loop.host(X), Y) < loss:
        loop.host[2].bias.data[0] += 0.1 * loss
    assert loop.epoch(steps=1).rollbacks == rollbacks


def test_without_the_governor_nothing_is_rolled_back_or_copied():
    loop = with_a_good_seed(governor=False)
    assert not loop.grower.state_dict()["snapshot"]
    with pytest.warns(UserWarning, match="not finite"):
        assert loop.epoch(math.nan).rollbacks == 0 and loop.host(X).isnan().all()


def test_detach_after_a_nan_gives_the_last_good_model():
    loop = with_a_good_seed()
    good = loop.host(X)
    loop.steps(2, math.nan)
    with pytest.warns(UserWarning, match="the last steps were rolled back"):
        assert torch.equal(loop.grower.detach()(X), good)


def interrupted(call, line):
    """Whether Ctrl-C struck, at this line of the work that the call does."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        name = frame.f_code.co_filename
        if "esper_core" not in name and "esper_harness/growth" not in name:
            return None
        if frame.f_code.co_flags & 0x20:  # a context manager's own cleanup cannot be guarded
            return None
        lines += event == "line"
        if lines == line and frame.f_code.co_name not in ("restore", "stand_in"):
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("make", [adamw, None], ids=["training", "frozen"])
@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_steps_saves_loads_nans_and_interruptions_ends_like_the_run_without_them(seed, make):
    rng = random.Random(seed)

    def build():
        return Loop(make, 8, controller=Everywhere("identity.mlp"))

    def with_interruptions(call, lines):
        before = loop.everything()
        while interrupted(call, rng.randrange(1, lines)):
            assert loop.everything() == before
            lines *= 4

    calm, loop = build(), build()
    for epoch in range(8):
        ruined = epoch % 2 and rng.random() < 0.7
        seeds_before, output_before = loop.seeds(), loop.host(X)
        for step in range(3):
            factor = math.nan if ruined and step == 1 else 1.0
            calm.steps(1, factor)
            loss = loop.backward(factor)
            with_interruptions(lambda: loop.grower.step(loss), 200)  # noqa: B023
            loop.update()
            if rng.random() < 0.2:
                saved = loop.save()
                loop = build()
                with_interruptions(lambda: loop.grower.load_state_dict(torch.load(io.BytesIO(saved))[-1]), 50)  # noqa: B023
                loop.load(saved)
        calm.grower.end_epoch()
        with_interruptions(loop.grower.end_epoch, 1500)
        state = loop.grower.state
        assert state == calm.grower.state and same(loop.host.state_dict(), calm.host.state_dict())
        assert state.val_loss == pytest.approx(F.cross_entropy(loop.host(X), Y).item())
        if ruined and make:
            assert loop.seeds() == seeds_before and torch.equal(loop.host(X), output_before)
    with_interruptions(loop.grower.detach, 30)
    assert same(loop.host.state_dict(), calm.grower.detach().state_dict()) and any(loop.seeds())


def test_a_grower_that_cannot_be_made_leaves_the_host_and_its_grower_as_they_were():
    loop = with_a_good_seed()
    before = loop.everything()
    with pytest.raises(UserError, match="not finite"):
        Grower(loop.host, loop.optimizer, [(X * math.nan, Y)], 4)
    assert loop.everything() == before and loop.epoch().epoch == 5


def test_a_model_and_a_grower_from_different_checkpoints_are_named():
    loop = with_a_good_seed()
    model = copy.deepcopy(loop.host.state_dict())
    loop.epoch()
    Loop().load(loop.save()).steps(1)
    other = Loop().load(loop.save())
    other.host.load_state_dict(model)
    with pytest.raises(UserError, match="do not belong together"):
        other.steps(1)


def test_a_resumed_grower_keeps_its_own_seed_rate():
    saved = with_a_good_seed(make=None).save()
    slow = Loop(None, seed_lr=1e-7).load(saved)
    before = slow.host(X)
    slow.steps(3)
    assert 0 < (slow.host(X) - before).abs().max() < 1e-2


class Counting:
    def act(self, states, memory):
        return [WAIT], (memory or 0) + 1


def test_a_growers_memory_and_state_do_not_grow_with_the_run():
    loop = Loop(None, 64, controller=Counting())
    losses = [loop.backward().item()]
    loop.steps(300)
    assert len(loop.grower.progress.train_losses) < 130
    assert loop.grower.end_epoch().train_loss == pytest.approx(losses[0], rel=1e-4)
    early = len(loop.save())
    for _ in range(30):
        loop.epoch(steps=1)
    assert len(loop.save()) < early + 1500 and Loop(None, 64).load(loop.save()).grower.asker.memory == 31


def test_a_grower_under_inference_mode_is_like_any_other():
    with torch.inference_mode():
        validation = [(X.clone(), Y.clone())]
    usual, loop = Loop(controller=Everywhere("identity.mlp")), Loop()
    with torch.inference_mode():
        options = {"slots": ["0", "1"], "seed_lr": 0.01}
        loop.grower = Grower(loop.host, loop.optimizer, validation, 16, Everywhere("identity.mlp"), **options)
        loop.grower.end_epoch()
    usual.grower.end_epoch()
    assert loop.epoch() == usual.epoch()


def test_seeds_follow_a_compiled_optimiser_step():
    usual, loop = with_a_good_seed(), with_a_good_seed()
    step = torch.compile(loop.optimizer.step, backend="eager")
    for _ in range(3):
        loop.grower.step(loop.backward())
        step()
        loop.optimizer.zero_grad()
    usual.steps(3)
    assert loop.grower.progress.steps == usual.grower.progress.steps
    torch.testing.assert_close(loop.host(X), usual.host(X), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("optimizer", [None, "empty"])
def test_an_overflow_in_a_frozen_hosts_seeds_lowers_the_loss_scale(optimizer):
    host = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 2)).requires_grad_(False)
    optimizer = optimizer and torch.optim.AdamW([{"params": []}])
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**26)
    grower = Grower(host, optimizer, [(X, Y)], 4, Everywhere("identity.mlp"), steps=60, slots=["0"], seed_lr=0.02)
    for _ in range(80):
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(host(X).float(), Y)
        scaler.scale(loss).backward()
        grower.step(loss, scaler)
        if optimizer:
            scaler.step(optimizer)
        scaler.update()
    assert grower.state.val_accuracy > 90 and scaler.get_scale() < 2**24
    assert not optimizer or optimizer.state_dict()["param_groups"][0]["params"] == []


def test_the_report_says_why_nothing_was_planted_and_what_is_noise_and_describes_the_model_as_it_stands():
    def report(**options):
        loop = Loop(**options)
        loop.epoch(steps=2)
        return loop.grower.report()

    assert "has no controller" in report()
    assert "chose to wait in each of 1 epochs, at rent=2" in report(controller=Counting())
    assert "there is room for 10 (max_params)" in report(controller=Everywhere("identity.mlp"), max_params=10)
    assert "within the noise of 128 validation labels" in report(controller=Everywhere("identity.mlp"), seed_lr=1e-6)
    loop = Loop(controller=Everywhere("identity.mlp"))
    loop.steps(60)
    accuracy = 100 * (loop.host(X).argmax(1) == Y).float().mean()
    gain, cost, *rest = loop.grower.report().splitlines()
    assert gain.startswith(f"The validation accuracy went from 55.47 to {accuracy:.2f},") and "noise" not in str(rest)
    assert cost.startswith("Cost: 280 more parameters (+215.4%)")


@pytest.mark.parametrize(("max_params", "seeds"), [(279, 0), (280, 1), (559, 1), (560, 2)])
def test_max_params_caps_the_added_parameters_exactly(max_params, seeds):
    loop = Loop(controller=Everywhere("identity.mlp"), max_params=max_params)
    for _ in range(3):
        loop.epoch(steps=1)
    assert sum(slot.params for slot in loop.grower.state.slots) == 280 * seeds


def test_one_epoch_in_which_the_controller_would_only_wait_points_to_steps():
    with pytest.raises(UserError, match="steps="):
        Loop(epochs=1, controller=Counting())
    assert Loop(epochs=1, controller=Everywhere("identity.mlp")).epoch().slots[1].blueprint
