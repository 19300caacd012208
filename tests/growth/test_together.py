"""Identity seeds are centred, learn at rates from their shapes, and can be planted and measured together."""

import copy
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import planting, rows, run, same
from torch import nn

import heuristic_baseline as baselines
from esper_core import WAIT, Action, Op, Stage, UserError
from esper_harness import Everywhere, load_controller
from esper_harness.growth import IDENTITY_BLUEPRINTS, rent_of_keeping, with_onward_offers
from esper_harness.growth.host_calls import muting
from esper_harness.growth.identity_seeds import IDENTITY_RULES
from esper_harness.own_loop import Grower, load_grown

X = 3 + torch.randn(512, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > X[:, 1]).long()
TABLE = with_onward_offers(IDENTITY_BLUEPRINTS)
SEED = "identity.bypass_low_rank"


def frozen(width=32):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(inputs, width), nn.ReLU()) for inputs in (4, width, width)]
    return nn.Sequential(*blocks, nn.Linear(width, 2)).requires_grad_(False)


def train(host, grower, steps, optimizer=None, factor=1.0):
    for _ in range(steps):
        (loss := factor * F.cross_entropy(host(X), Y)).backward()
        grower.step(loss)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()


def planted(slot=0, name=SEED + "_onward", **options):
    host = frozen()
    grower = Grower(host, None, [(X, Y)], 8, **{"blueprints": TABLE} | options)
    grower.act(planting(grower.state, slot, name))
    return host, grower


def batches():
    return list(zip(X.split(32), Y.split(32), strict=True))


# ------------------------------------------------------------------------------------------------- centring and rates


def test_a_seed_reads_its_input_centred_with_a_spread_of_one():
    host, grower = planted(1, SEED)
    slot, seen = grower.model.slots[1], []
    slot.seed.register_forward_pre_hook(lambda seed, args: seen.append(args[0]))
    host(X)
    assert seen[0].mean(0).abs().max() < 1e-4 and seen[0].square().mean().item() == pytest.approx(1, rel=1e-3)
    assert slot.scales[1] == pytest.approx(host[:2](X).var(0, correction=0).mean().sqrt().item(), rel=1e-3)
    assert "centre" in dict(slot.named_buffers())


class Padded(nn.Module):
    """It finds its padding by itself, so no input says where that is."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 8), nn.Linear(8, 2)
        self.block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def forward(self, ids):
        return self.head(self.block(self.embed(ids), src_key_padding_mask=ids == 0)[:, 0])


def test_padding_does_not_count_in_the_centre():
    host, ids = Padded().requires_grad_(False), torch.randint(1, 9, (16, 3))
    for padding in (0, 20):
        grower = Grower(host, None, [(F.pad(ids, (0, padding)), ids[:, 1] % 2)], 2, slots=["embed"], blueprints=TABLE)
        grower.act(planting(grower.state, 0, "identity.low_rank"))
        slot = grower.model.slots[0]
        torch.testing.assert_close(slot.centre, host.embed.weight[ids].mean((0, 1)))
        slot.cull("test", "")


def test_batches_of_one_sample_give_a_centre_from_several():
    host = frozen()
    grower = Grower(host, None, list(zip(X.split(1), Y.split(1), strict=True))[:40], 2, blueprints=TABLE)
    grower.act(planting(grower.state, 0, SEED))
    torch.testing.assert_close(grower.model.slots[0].centre, X[:32].mean(0))


@pytest.mark.parametrize("seed_lr", [None, 0.006])
def test_a_matrix_steps_by_a_rate_from_its_shape_and_seed_lr_scales_all_rates(seed_lr):
    host, grower = planted(1, SEED, seed_lr=seed_lr)
    train(host, grower, 1)
    out, scale = grower.model.slots[1].seed.out, 2 if seed_lr else 1
    assert out.weight.abs().max().item() == pytest.approx(scale * 0.2 / math.sqrt(8 * 32), rel=1e-3)
    assert out.bias.abs().max().item() == pytest.approx(scale * 0.003, rel=1e-3)


def test_in_a_host_that_trains_a_matrix_steps_a_quarter_as_far():
    host = frozen().requires_grad_(True)
    optimizer = torch.optim.AdamW(host.parameters())
    grower = Grower(host, optimizer, [(X, Y)], 8, blueprints=TABLE)
    grower.act(planting(grower.state, 1, SEED))
    train(host, grower, 1, optimizer)
    step = grower.model.slots[1].seed.out.weight.abs().max().item()
    assert step == pytest.approx(0.05 / math.sqrt(8 * 32), rel=1e-3)


def test_the_centre_is_saved_exported_and_kept_through_half_precision():
    host, grower = planted()
    train(host, grower, 20)
    expected = grower.detach()(X)
    assert not torch.allclose(expected, frozen()(X), atol=0.1)
    assert torch.equal(load_grown(host.state_dict(), frozen())(X), expected)
    torch.testing.assert_close(torch.export.export(host, (X,)).module()(X), expected)
    torch.testing.assert_close(host.half()(X.half()).float(), expected, atol=0.1, rtol=0.02)


# -------------------------------------------------------------------------------------------------- planted together


def test_one_action_plants_in_every_later_free_slot_at_the_price_of_all_its_seeds():
    host, grower = planted(1, "identity.mlp", compute_rent=2.0)
    before = grower.end_epoch()
    action = planting(before, 0, SEED + "_onward")
    offer, single = before.blueprints[action.blueprint], before.blueprints[planting(before, 0, SEED).blueprint]
    grower.act(action)
    state = grower.end_epoch()
    assert [slot.blueprint for slot in state.slots] == [SEED, "identity.mlp", SEED] and state.groups == ((0, 2),)
    assert offer.params[0] == single.params[0] + single.params[2] == state.slots[0].params + state.slots[2].params
    size_rent = offer.rent_points[0] - offer.compute_rent_points[0]
    assert size_rent == pytest.approx(state.rent_points - before.rent_points)
    assert offer.flops_share[0] > single.flops_share[0] and torch.equal(host(X), frozen()(X))


def test_a_group_that_does_not_fit_is_not_offered_and_the_plan_then_starts_later():
    rules = replace(IDENTITY_RULES, max_growth=1.5)
    host = frozen()
    grower = Grower(host, None, [(X, Y)], 4, Everywhere(SEED, at_once=True), rules=rules)
    assert planting(grower.state, 0, SEED + "_onward") not in grower.state.legal
    assert [grower.end_epoch().groups for _ in range(4)] == [(), ((1, 2),), ((1, 2),), ((1, 2),)]


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("beside", [False, True])
def test_the_members_shares_sum_to_the_groups_contribution_which_the_report_gives_once(first, beside):
    host = frozen()
    grower = Grower(host, None, batches(), 8, blueprints=TABLE)
    if beside:
        grower.act(planting(grower.state, 1 - first, "identity.adapter"))
        grower.end_epoch()
    grower.act(planting(grower.state, first, SEED + "_onward"))
    train(host, grower, 20)
    state = grower.end_epoch()
    (group,) = state.groups
    with muting(grower.model.slots[i] for i in group):
        without = 100 * (host(X).argmax(1) == Y).float().mean().item()
    contribution = state.val_accuracy - without
    assert contribution > 1 and sum(state.slots[i].contribution_points for i in group) == pytest.approx(contribution)
    assert grower.report().count(f"together they contribute {contribution:+.2f}") == 1
    assert grower.report().count(f"planted {SEED}") == 1


@pytest.mark.parametrize(("op", "stage"), [(Op.CULL, Stage.EMBARGOED), (Op.FOSSILIZE, Stage.FOSSILIZED)])
def test_a_group_is_culled_or_made_permanent_as_one(op, stage):
    host, grower = planted()
    train(host, grower, 20)
    state = grower.end_epoch()
    assert rent_of_keeping(state, 1) == pytest.approx(state.rent_points)
    grower.act(Action(op, 1))
    assert [slot.state.stage for slot in grower.model.slots] == [stage] * 3


def test_the_plan_names_what_it_needs_and_runs_from_the_command_line():
    with pytest.raises(UserError, match="with_onward_offers"):
        Grower(frozen(), None, [(X, Y)], 2, Everywhere(SEED, at_once=True), blueprints=IDENTITY_BLUEPRINTS).end_epoch()
    run(baselines, "--policy everywhere --at-once --controls --export model.pt2 --run-dir run")
    assert rows("run")[0]["plan"] == " ".join(f"1:block{i}:identity.adapter:linear" for i in (1, 2, 3))


def test_a_pre_norm_block_gets_two_slots_that_share_the_rank_and_other_tables_keep_one():
    def host():
        torch.manual_seed(0)
        blocks = [nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True, norm_first=True) for _ in range(2)]
        return nn.Sequential(nn.Linear(1, 16), *blocks, nn.Flatten(), nn.Linear(64, 2)).requires_grad_(False)

    model, x = host(), X[:, :, None]
    assert [place.name for place in Grower(model, None, [(x, Y)], 2, Everywhere(SEED)).state.places] == ["1", "2"]
    grower = Grower(model, None, [(x, Y)], controller=Everywhere(SEED, at_once=True), steps=32)
    for _ in range(32):
        (loss := F.cross_entropy(model(x), Y)).backward()
        grower.step(loss)
    assert [place.name for place in grower.state.places] == ["1.norm1", "1", "2.norm1", "2"]
    assert [slot.params for slot in grower.state.slots] == [2 * 4 * 16 + 16] * 4
    assert all(slot.seed.out.weight.any() for slot in grower.model.slots)
    with torch.no_grad():  # where torch has a fast path through these layers
        assert torch.allclose(load_grown(model.state_dict(), host()).eval()(x), model.train()(x), atol=1e-4)


# -------------------------------------------------------------------------------------------------- cheap measuring


class Counted:
    """A run of the fixed plan, and the validation samples that have passed the host's first layer."""

    def __init__(self, head=False, steps=128, **options):
        self.host, self.samples = frozen(), 0
        self.host[3].requires_grad_(head)
        self.optimizer = torch.optim.AdamW(self.host[3].parameters()) if head else None
        self.host[0][0].register_forward_pre_hook(self.count)
        plan = Everywhere(SEED, at_once=True)
        self.grower = Grower(self.host, self.optimizer, batches(), controller=plan, steps=steps, **options)

    def count(self, layer, args):
        self.samples += len(args[0]) * (not torch.is_grad_enabled())

    def train(self, steps, factor=1.0):
        train(self.host, self.grower, steps, self.optimizer, factor)
        return self.grower.state


@pytest.mark.parametrize("head", [False, True])
def test_a_whole_run_of_the_plan_on_a_frozen_host_costs_under_four_passes_and_ends_measured(head):
    counted = Counted(head, validation_samples=256)
    middle = counted.train(64)
    assert middle.unmeasured_epochs == 6
    state = counted.train(64)
    assert state.validation_labels == 256 and counted.samples < 4 * 256
    x, y = (torch.cat(part) for part in zip(*counted.grower.growth.measurer.validation, strict=True))
    assert state.unmeasured_epochs == 0 and state.val_accuracy == 100 * (counted.host(x).argmax(1) == y).float().mean()
    with muting(counted.grower.model.slots):
        without = 100 * (counted.host(x).argmax(1) == y).float().mean().item()
    assert sum(slot.contribution_points for slot in state.slots) == pytest.approx(state.val_accuracy - without)


def test_a_settled_model_is_validated_when_its_training_loss_rises_and_rolled_back_when_a_weight_is_not_finite():
    counted = Counted(head=True)
    counted.train(16)
    validated = copy.deepcopy(counted.host[3].state_dict())
    assert counted.train(16).unmeasured_epochs == 2
    counted.host[3].bias.data.fill_(math.nan)
    assert counted.train(8).rollbacks == 1 and same(counted.host[3].state_dict(), validated)
    assert counted.train(24).unmeasured_epochs > 0
    assert counted.train(8, factor=1e5).unmeasured_epochs == 0


def test_an_agent_that_hesitates_beside_a_helpful_group_may_not_plant_and_is_seldom_measured(monkeypatch):
    host, agent = frozen(), load_controller("general")
    monkeypatch.setattr(agent, "act", lambda states, memory: (offered.append(states[0].legal) or [WAIT], None))
    grower, offered = Grower(host, None, batches(), controller=agent, steps=128), []
    grower.act(planting(grower.state, 1, f"{SEED}_onward"))
    train(host, grower, 64)
    assert grower.state.slots[1].stage == Stage.PROBATIONARY and grower.state.unmeasured_epochs > 3
    assert Op.GERMINATE in {action.op for action in grower.state.legal} - {a.op for legal in offered for a in legal}


def test_a_long_run_is_validated_now_and_then_and_a_loop_with_epochs_always():
    counted = Counted(steps=16 * 60, validation_samples=32)
    assert [counted.train(60).unmeasured_epochs for _ in range(7)] == [0, 0, 1, 2, 3, 0, 1]
    host = frozen()
    grower = Grower(host, None, batches(), 6, Everywhere(SEED, at_once=True))
    for _ in range(6):
        train(host, grower, 8)
        assert grower.end_epoch().val_loss == pytest.approx(F.cross_entropy(host(X), Y).item(), rel=1e-4)
    assert grower.state.slots[0].stage == Stage.FOSSILIZED


@pytest.mark.parametrize(("steps", "samples"), [(16, 64), (128, 128), (400, 256)])
def test_a_short_run_on_a_frozen_host_measures_fewer_samples(steps, samples):
    assert Counted(steps=steps).grower.state.validation_labels == samples


def test_a_run_of_the_plan_resumes_to_the_same_weights():
    whole, first, second = Counted(head=True), Counted(head=True), Counted(head=True)
    first.train(45)
    for part in ("host", "optimizer", "grower"):
        getattr(second, part).load_state_dict(getattr(first, part).state_dict())
    assert second.train(83) == whole.train(128) and same(second.host.state_dict(), whole.host.state_dict())


def test_no_backward_pass_goes_through_a_frozen_front_without_a_seed_and_setting_up_traces_once():
    host, calls = frozen(), []
    host[0].register_forward_hook(lambda module, args, output: calls.append(output))
    grower = Grower(host, None, [(X, Y)], 4, blueprints=TABLE)
    assert [len(output) for output in calls] == [3, 2, 512, 2, 512, 2]  # the trace; the metric; FLOPs; validation
    grower.act(planting(grower.state, 1, SEED + "_onward"))
    train(host, grower, 2)
    assert not calls[-1].requires_grad and grower.model.slots[1].seed.out.weight.any()


@pytest.mark.parametrize(("may_cull", "unmeasured"), [(False, 6), (True, 0)])
def test_seeds_on_probation_are_measured_at_every_decision_only_for_a_controller_that_may_cull(may_cull, unmeasured):
    counted = Counted(rules=replace(IDENTITY_RULES, min_contribution_points=1000.0))
    counted.grower.controller.may_cull = may_cull
    state = counted.train(64)
    assert state.slots[0].stage.name == "PROBATIONARY" and state.unmeasured_epochs == unmeasured


def test_a_group_of_more_than_twelve_seeds_shares_the_rate_of_twelve():
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(16)]
    host = nn.Sequential(*blocks, nn.Linear(4, 2)).requires_grad_(False)
    grower = Grower(host, None, [(X, Y)], 8, blueprints=TABLE)
    grower.act(planting(grower.state, 0, f"{SEED}_onward"))
    train(host, grower, 1)
    step = grower.model.slots[-1].seed.out.weight.abs().max().item()
    assert step == pytest.approx(12 / 16 * 0.2 / math.sqrt(8 * 4), rel=1e-3)
