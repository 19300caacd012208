"""A grower never overrules what the user trains for."""

import copy
import io
import math
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import same
from torch import nn
from torch.utils.checkpoint import checkpoint

import esper_core as core
from esper_core import WAIT, Op, UserError
from esper_harness import Everywhere, Grower, load_grown, save_seeds, seeds_off
from esper_harness.growth import IDENTITY_BLUEPRINTS
from esper_harness.growth.host_calls import slots_of

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(512, 4, generator=GENERATOR)
SIDE = (X[:, 0] > 0).long()
RARE = (torch.rand(512, generator=GENERATOR) < 0.01 + 0.3 * (X[:, 0].abs() > 1.2)).long()  # nowhere the likelier class
WEIGHTED = nn.CrossEntropyLoss(weight=len(RARE) / RARE.bincount())


def build(*middle, head_seed=0):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(4, 16), *middle)
    torch.manual_seed(head_seed)
    return nn.Sequential(body, nn.Linear(16, 2))


def train(grower, optimizer, loss_of, steps):
    for _ in range(steps):
        (loss := loss_of()).backward()
        grower.step(loss)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()


class Ruthless(Everywhere):
    """It plants, and from the third epoch on culls whatever it is offered to."""

    may_cull = True

    def decide(self, state, memory):
        culls = (action for action in state.legal if action.op == Op.CULL and state.epoch > 1)
        return next(culls, WAIT) if state.epoch else super().decide(state, memory)


def error_rate(output, labels):
    return 100 * (output.argmax(1) != labels).float().mean()


@pytest.mark.parametrize("options", [{}, {"loss_function": WEIGHTED}, {"loss_function": F.cross_entropy}])
@pytest.mark.parametrize("controller", [Ruthless("identity.mlp"), Everywhere("transformer.mlp_small")])
def test_seeds_that_lower_the_training_loss_stay_whatever_the_accuracy_says(options, controller):
    host = build().requires_grad_(False)
    host[1].bias += torch.tensor([1.5, -1.5])
    options = options | {"validation_samples": 256}
    grower = Grower(host, None, [(X, RARE)], 12, controller, steps=180, slots=["0"], seed_lr=0.02, **options)
    train(grower, None, lambda: WEIGHTED(host(X), RARE), 180)
    trained = host(X)
    assert grower.state.slots[0].contribution_points < -3 and "The measures disagree" in grower.report()
    assert torch.equal(grower.detach()(X), trained) and trained.argmax(1)[RARE == 1].float().mean() > 0.6


@pytest.mark.parametrize(("metric", "stays"), [(error_rate, True), (lambda *both: 100 - error_rate(*both), False)])
def test_a_controller_may_cull_a_helpful_seed_only_where_the_metric_shows_that_help(metric, stays):
    host = build().requires_grad_(False)
    grower = Grower(host, None, [(X, SIDE)], 4, Ruthless("identity.mlp"), steps=40, slots=["0"], metric=metric)
    train(grower, None, lambda: F.cross_entropy(host(X), SIDE), 40)
    assert bool(slots_of(grower.detach())) == stays


@pytest.mark.parametrize("middle", [(), (nn.BatchNorm1d(16),)], ids=["plain", "norm"])
@pytest.mark.parametrize(("x", "y"), [(X, 1 - SIDE), (X + 30, SIDE), (X, RARE)], ids=["flipped", "shifted", "other"])
def test_a_new_task_is_no_ruin(middle, x, y):
    host = build(*copy.deepcopy(middle))
    optimizer = torch.optim.AdamW(host.parameters(), 0.02)
    grower = Grower(host, optimizer, [(X, SIDE)], 8, Everywhere("identity.low_rank"), steps=320, slots=["0"])
    train(grower, optimizer, lambda: F.cross_entropy(host(X), SIDE), 240)
    train(grower, optimizer, lambda: F.cross_entropy(host(x), y), 80)
    trained = copy.deepcopy(host.state_dict())
    assert grower.state.rollbacks == 0 and same(grower.detach().state_dict(), trained)


@pytest.mark.parametrize("controller", [None, Everywhere("identity.mlp")])
def test_a_jump_that_the_last_good_model_shares_is_new_data(controller):
    host, validation = build(), [(X, X[:, :2])]
    optimizer = torch.optim.SGD(host.parameters(), 1e-6)
    grower = Grower(host, optimizer, validation, 6, controller, seed_lr=1e-5)
    for scale in (1, 1, 100, 100, 100, 100):
        validation[0] = X, scale * X[:, :2]
        train(grower, optimizer, lambda: F.mse_loss(host(X), validation[0][1]), 8)
        assert grower.end_epoch().rollbacks == 0


def test_data_whose_loss_stays_far_higher_is_rolled_back_only_once():
    host = build()
    optimizer = torch.optim.SGD(host.parameters(), 1e-3)
    grower = Grower(host, optimizer, [(X, X[:, :2])], 8, steps=80)
    train(grower, optimizer, lambda: F.mse_loss(host(X), X[:, :2]), 20)
    optimizer.param_groups[0]["lr"] = 1e-4
    train(grower, optimizer, lambda: F.mse_loss(host(X), 1000 * X[:, :2]), 60)
    assert grower.state.rollbacks == 1 and grower.state.val_loss > 2 * grower.state.start_loss


def test_a_jump_that_would_pass_by_itself_does_not_keep_a_converged_model_from_training():
    host = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 2))
    targets = 100 * host(X).detach() + torch.randn(512, 2)
    optimizer = torch.optim.AdamW(host.parameters(), 0.03)
    grower = Grower(host, optimizer, [(X, targets)], 60, steps=120, loss_function=lambda y, t: F.mse_loss(100 * y, t))
    train(grower, optimizer, lambda: F.mse_loss(100 * host(X), targets), 120)
    assert 0 < grower.state.rollbacks < 9 and grower.state.val_loss < 1.1 and optimizer.state


@pytest.mark.filterwarnings("ignore:.*rolled back")
@pytest.mark.parametrize("growth", [3, 30, 1000])
def test_a_model_that_keeps_diverging_is_never_the_result(growth):
    host = build()
    optimizer = torch.optim.SGD(host.parameters(), 1e-6)
    grower = Grower(host, optimizer, [(X, RARE)], 24)
    for _ in range(24):
        for _ in range(8):
            train(grower, optimizer, lambda: F.mse_loss(host(X), X[:, :2]), 1)
            host[1].weight.data.mul_(growth ** (1 / 8))
        grower.end_epoch()
    assert F.mse_loss(grower.detach()(X), X[:, :2]) < 30


def test_a_layer_with_two_names_goes_on_training():
    host = build(nn.Tanh())
    host[0].first = nn.Identity()
    host[0].first.head = host[1]
    weights, before = list(host.parameters()), host[1].weight.clone()
    optimizer = torch.optim.AdamW(weights, 0.02)
    grower = Grower(host, optimizer, [(X, SIDE)], 2, Everywhere("identity.mlp"), steps=8, slots=["0.0"])
    train(grower, optimizer, lambda: F.cross_entropy(host(X), SIDE), 8)
    assert any(host[1].weight is weight for weight in weights) and not torch.equal(host[1].weight, before)


def test_a_metric_that_most_batches_give_alike_is_not_taken_for_a_mean(monkeypatch):
    monkeypatch.setattr("esper_harness.growth.whole_set.USUAL_BYTES", 100)
    labels = torch.zeros(512, dtype=torch.long)
    labels[17] = 1
    batches = list(zip(X.split(16), labels.split(16), strict=True))
    grower = Grower(build().requires_grad_(False), None, batches, 2, metric=lambda output, y: 100.0 * y.max())
    assert grower.state.val_accuracy == 100


@pytest.mark.parametrize("through_data", [True, False])
def test_a_plain_moving_average_of_a_frozen_model_gets_the_seeds_and_a_reference_does_not(through_data):
    host = build().requires_grad_(False)
    average, reference = copy.deepcopy(host), copy.deepcopy(host)
    grower = Grower(host, None, [(X, SIDE)], 8, Everywhere("identity.mlp"), steps=64, slots=["0"])
    for _ in range(64):
        train(grower, None, lambda: F.cross_entropy(host(X), SIDE), 1)
        for name, weight in average.named_parameters():
            target = weight.data if through_data else weight
            with torch.no_grad():
                target.copy_(0.9 * weight + 0.1 * host.get_parameter(name))
    assert F.cross_entropy(average(X), SIDE) < 1.5 * F.cross_entropy(host(X), SIDE) and not slots_of(reference)


def test_a_model_that_an_epochs_last_step_wrecks_is_not_taken_for_a_good_one():
    host = build()
    optimizer = torch.optim.AdamW(host.parameters(), 0.02)
    grower = Grower(host, optimizer, [(X, SIDE)], 8)
    for wrecked in (False, True, False):
        train(grower, optimizer, lambda: F.cross_entropy(host(X), SIDE), 10)
        if wrecked:
            host[1].weight.data.mul_(-1000)
        state = grower.end_epoch()
    assert state.rollbacks == 1 and state.val_accuracy > 90


@pytest.mark.parametrize("wild_step", [0, 3, 7])
@pytest.mark.parametrize("wild", [X + 300, X * 300], ids=["shifted", "scaled"])
def test_running_statistics_that_one_batch_ruins_go_back_alone(wild_step, wild):
    host = build(nn.BatchNorm1d(16))
    host[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(host[1].parameters(), 0.03)
    grower = Grower(host, optimizer, [(X, SIDE)], 16)
    for epoch in range(9):
        good = host[0][1].running_var.clone()
        for step in range(8):
            x = wild if (epoch, step) == (8, wild_step) else X
            train(grower, optimizer, lambda x=x: F.cross_entropy(host(x), SIDE), 1)
        head = host[1].weight.clone()
        state = grower.end_epoch()
    assert torch.equal(host[0][1].running_var, good) and torch.equal(host[1].weight, head) and optimizer.state
    assert state.rollbacks == 1 and state.val_accuracy > 95


def test_a_metric_that_cannot_be_computed_undoes_nothing_and_is_not_reported():
    host, broken = build(), False
    optimizer = torch.optim.AdamW(host.parameters(), 0.02)
    options = {"metric": lambda output, y: math.nan if broken else 1.0, "steps": 60}
    grower = Grower(host, optimizer, [(X, SIDE)], 6, Everywhere("identity.mlp"), **options)
    broken = True
    train(grower, optimizer, lambda: F.cross_entropy(host(X), SIDE), 60)
    assert (grower.state.rollbacks, grower.state.unmeasured_epochs) == (0, 6)
    assert error_rate(grower.detach()(X), SIDE) < 5 and "last figures that were measured" in grower.report()


@pytest.mark.parametrize("length", [{"steps": 32, "epochs": 2, "validation_samples": 8}, {"epochs": 2}])
def test_the_governor_goes_on_watching_after_the_last_decision(length):
    host = build()
    optimizer = torch.optim.AdamW(host.parameters(), 0.003)
    grower = Grower(host, optimizer, [(X, SIDE)], controller=Everywhere("identity.mlp"), **length)
    for epoch in range(22):
        x = X * math.nan if epoch == 21 else X
        with pytest.warns(UserWarning, match="rolled back") if epoch == 21 else torch.enable_grad():
            train(grower, optimizer, lambda x=x: F.cross_entropy(host(x), SIDE), 16)
            grower.end_epoch()
    assert F.cross_entropy(grower.detach()(X), SIDE) < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "no controller="), ({"controller": Everywhere("identity.conv")}, "none of the controller's seeds fits")],
)
def test_a_run_in_which_nothing_can_train_is_refused_early(options, message):
    host = build().requires_grad_(False)
    grower = Grower(host, None, [(X, SIDE)], steps=64, **options)
    with pytest.raises(UserError, match=message):
        train(grower, None, lambda: F.cross_entropy(host(X), SIDE), 16)


@pytest.mark.parametrize("overflowing", range(3))
@pytest.mark.parametrize("has_optimizer", [True, False])
def test_an_overflow_in_any_micro_batch_lowers_the_loss_scale(overflowing, has_optimizer):
    host, scaler = build().requires_grad_(False), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = torch.optim.SGD(host.parameters()) if has_optimizer else None
    grower = Grower(host, optimizer, [(X, SIDE)], 2, Everywhere("identity.mlp"), steps=99, seed=-7)
    for step in range(3):
        for part in range(3):
            loss = F.cross_entropy(host(X), SIDE) * (math.inf if (step, part) == (1, overflowing) else 1)
            scaler.scale(loss).backward()
            grower.step(loss, scaler)
        if optimizer:
            scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2 and host(X).isfinite().all()


class Blocks(nn.Module):
    """They may be skipped at random, or checkpointed in eval mode too, behind an input that needs a gradient."""

    def __init__(self, drop=0.0, checkpointed=False):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(4))
        self.drop, self.checkpointed, self.flattened = drop, checkpointed, False

    def forward(self, x):
        x = x.view(-1, 2, 4)
        x = x.detach().requires_grad_() if self.checkpointed else x
        for block in self.blocks:
            if self.flattened:
                x = x + nn.Sequential(*block)(x)
            elif not (self.training and torch.rand(()) < self.drop):
                x = x + (checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x))
        return x.mean(1)


def grow_blocks(host, steps=24, **options):
    plan = Everywhere("identity.bypass_low_rank", at_once=True)
    grower = Grower(host.requires_grad_(False), None, [(X, SIDE[::2])], 4, plan, steps=24, **options)
    train(grower, None, lambda: F.cross_entropy(host(X), SIDE[::2]), steps)
    return grower


def test_checkpointing_changes_neither_what_a_controller_sees_nor_the_seeds():
    plain, checkpointed = (grow_blocks(Blocks(checkpointed=on)) for on in (False, True))
    assert plain.state == checkpointed.state and plain.state.val_loss < plain.state.start_loss


def test_checkpointing_that_begins_to_skip_a_slot_is_refused():
    grower = grow_blocks(host := Blocks(), steps=0)
    host.flattened = True
    with pytest.raises(UserError, match=r"layers of blocks\.0 without calling it.*checkpointing"):
        train(grower, None, lambda: F.cross_entropy(host(X), SIDE[::2]), 6)


def test_a_bypass_whose_source_is_skipped_never_reads_that_of_another_pass():
    host = Blocks(drop=0.4)
    grower = grow_blocks(host, slots=["blocks.0.1", "blocks.1", "blocks.3"])
    assert grower.state.val_loss < grower.state.start_loss
    grower.detach()
    for rows in range(2, 60, 2):
        assert len(host(X[:rows])) == rows // 2


def test_planting_leaves_the_gradient_of_a_losss_own_weight_alone():
    scale = nn.Parameter(torch.ones(()))
    grow_blocks(Blocks(), loss_function=lambda output, y: F.cross_entropy(scale * output, y))
    assert scale.grad is None


def test_the_training_loss_under_accelerates_accumulation_is_that_of_a_step():
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=4, cpu=True)
    host = build()
    host, optimizer = accelerator.prepare(host, torch.optim.SGD(host.parameters(), 1e-9))
    grower = Grower(host, optimizer, [(X, SIDE)], 2, Everywhere("identity.mlp"), steps=4, seed_lr=1e-9)
    for _ in range(16):
        with accelerator.accumulate(host):
            accelerator.backward(loss := F.cross_entropy(host(X), SIDE))
            grower.step(loss)
            optimizer.step()
            optimizer.zero_grad()
    assert grower.state.steps == 4 and grower.state.train_loss == pytest.approx(loss.item())


class Life:
    """A model that is trained on a weighted loss, of which its grower is told nothing."""

    def __init__(self, rng):
        self.rng = rng
        self.trained = rng.choice(["nothing", "head", "all"])
        self.options = {"slots": ["0.0", "0"], "seed_lr": 0.02, "blueprints": IDENTITY_BLUEPRINTS, "steps": 48}
        self.options["metric"] = rng.choice([None, error_rate])
        self.start(self.fresh())

    def fresh(self):
        head_seed = 0 if self.trained == "nothing" else self.rng.randrange(1, 1000)  # as another process would draw it
        host = build(nn.BatchNorm1d(16), head_seed=head_seed).requires_grad_(self.trained == "all")
        host[1].requires_grad_(self.trained != "nothing")
        return host

    def start(self, host):
        self.host = host
        seeds = {p for slot in slots_of(host) for p in slot.parameters()}
        weights = [p for p in host.parameters() if p.requires_grad and p not in seeds]
        self.optimizer = torch.optim.AdamW(weights, 0.01) if weights else None
        self.grower = Grower(host, self.optimizer, [(X, RARE)], 8, Everywhere("identity.mlp"), **self.options)

    def outputs(self, host=None):
        return copy.deepcopy(host or self.host).eval()(X).detach()

    def train(self):
        train(self.grower, self.optimizer, lambda: WEIGHTED(self.host(X), RARE), self.rng.randrange(1, 16))

    def interrupt(self):
        def strike(*arguments):
            if not self.host.training:  # while it is measured
                raise KeyboardInterrupt

        before = self.outputs()
        self.grower.changed = True
        with self.host[1].register_forward_hook(strike), pytest.raises(KeyboardInterrupt):
            self.rng.choice([self.grower.detach, self.grower.report])()
        assert torch.equal(self.outputs(), before)

    def save_and_load(self):
        way = self.rng.choice(["seeds", "state", "pickle"])
        torch.save(self.host if way == "pickle" else self.host.state_dict(), "saved")
        if way == "seeds":
            save_seeds(self.host, "saved")
        loaded = torch.load("saved", weights_only=False) if way == "pickle" else load_grown("saved", self.fresh())
        assert torch.equal(self.outputs(loaded), self.outputs())
        if self.rng.random() < 0.5:
            self.start(loaded)

    def resume(self):
        before, buffer = self.outputs(), io.BytesIO()
        torch.save([part and part.state_dict() for part in (self.host, self.optimizer, self.grower)], buffer)
        self.start(self.fresh())
        states = torch.load(io.BytesIO(buffer.getvalue()))
        for part, state in zip((self.host, self.optimizer, self.grower), states, strict=True):
            if part:
                part.load_state_dict(state)
        assert torch.equal(self.outputs(), before)

    def detach(self):
        before = self.outputs()
        assert torch.equal(self.outputs(self.grower.detach()), before)
        self.start(self.host)


@pytest.mark.parametrize("seed", range(12))
def test_in_any_order_of_events_a_saved_model_comes_back_whole_and_detaching_changes_no_output(seed):
    rng = random.Random(seed)
    life = Life(rng)
    start = WEIGHTED(life.outputs(), RARE)
    life.train()
    for _ in range(30):
        rng.choice([life.train, life.train, life.interrupt, life.save_and_load, life.resume, life.detach])()
    life.detach()
    assert WEIGHTED(life.outputs(), RARE) < 0.8 * start
    grown = life.host.eval()(X)
    with seeds_off(life.host):
        assert not torch.allclose(life.host(X), grown, atol=0.1)
    assert torch.equal(life.host(X), grown)


@pytest.mark.parametrize("controller", ["general", Everywhere("identity.bypass_low_rank_conv", at_once=True)])
def test_a_transformer_gets_convolutions_over_its_tokens_only_from_a_plan_that_names_them(controller):
    model = core.gpt_host(8, 8, (96,) * 4, {}).requires_grad_(False)
    x = torch.randint(8, (32, 8))
    batch = x, x.roll(1, 1)
    grower = Grower(model, None, [batch], controller=controller, steps=32)
    for _ in range(6):
        (loss := F.cross_entropy(model(x).flatten(0, 1), batch[1].flatten())).backward()
        grower.step(loss)
    planted = {slot.blueprint for slot in grower.state.slots} - {None}
    assert planted and any(name.endswith("conv") for name in planted) == (controller != "general")
