"""The seeds that start as the identity."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import Garden, planting
from torch import nn

import esper_core as core
from esper_core import WAIT, Op, Rules, Stage
from esper_harness import Everywhere
from esper_harness.growth.host_calls import cross_entropy, muting, slots_of
from esper_harness.growth.identity_seeds import IDENTITY_RULES
from esper_harness.growth.seed_sets import IDENTITY_BLUEPRINTS
from esper_harness.growth.tracing import NORMS
from esper_harness.own_loop.grower import Grower


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(1, 8, 2, 2), nn.Parameter(torch.randn(1, 1, 8))
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 8, 0.0) for _ in range(2))
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        x = torch.cat([self.token.expand(-1, len(x), -1), self.patches(x).flatten(2).permute(2, 0, 1)])
        for block in self.blocks:  # sequence first
            x = block(x)
        return self.head(x[0])


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))


def signals():
    layers = nn.Conv1d(3, 8, 3), nn.Tanh(), nn.Conv1d(8, 6, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(24, 4)
    return nn.Sequential(*layers)


POINTWISE = {"low_rank", "adapter", "mlp", "bypass_low_rank", "bypass_mlp"}
CONVOLVING = POINTWISE | {"conv", "depthwise", "bypass_conv", "bypass_low_rank_conv"}
# The host, its input, and each picked slot's layout and offers.
HOSTS = {
    "cnn": (lambda: core.cnn_host(1, 4, (8, 8), {}), (1, 6, 6), [("map2d", CONVOLVING)] * 2),
    "signals": (signals, (3, 12), [("map1d", CONVOLVING)] * 2),
    "mlp": (mlp, (1, 6, 6), [("vector", POINTWISE | {"bypass_conv", "bypass_low_rank_conv"}), ("vector", POINTWISE)]),
    "vit": (ViT, (1, 6, 6), [("tokens", CONVOLVING | {"attention"})] * 2),
    "gpt": (lambda: core.gpt_host(6, 4, (8, 8), {}), None, [("tokens", CONVOLVING | {"attention"})] * 2),
}


def garden_of(name, **options):
    build, shape, _ = HOSTS[name]
    torch.manual_seed(0)
    data = shape and (torch.randn(16, *shape), torch.arange(16) % 4)
    return Garden("transformer", build(), slots=(), data=data, blueprints=IDENTITY_BLUEPRINTS, **options)


def offered(state, slot):
    return {state.blueprints[a.blueprint].name for a in state.legal if a.op == Op.GERMINATE and a.slot == slot}


@pytest.mark.parametrize("name", HOSTS)
def test_every_seed_changes_no_bit_when_planted_and_then_lowers_the_loss_in_every_slot_that_offers_it(name):
    first = garden_of(name).grower.state
    found = [(p.layout, {n.partition(".")[2] for n in offered(first, i)}) for i, p in enumerate(first.places)]
    assert found == HOSTS[name][2]
    for action in first.legal[1:]:
        garden = garden_of(name)
        garden.host.requires_grad_(False).eval()  # so that only the seed can lower the loss
        before = garden.host(garden.x)
        garden.grower.act(action)
        slot = garden.model.slots[action.slot]
        assert slot.state.alpha == 1 and torch.equal(garden.host(garden.x), before), slot.state
        assert not any(isinstance(module, NORMS[:3]) for module in slot.modules())
        for _ in range(4):
            garden.grower.step(garden.backward())
            garden.optimizer.step()
        assert garden.backward() < cross_entropy(before, garden.y), slot.state
        assert all(p.grad.any() for p in slot.parameters()), slot.state


@pytest.mark.parametrize("blueprint", IDENTITY_BLUEPRINTS)
def test_no_seed_sees_later_tokens(blueprint):
    garden = garden_of("gpt")
    garden.plant(0, blueprint, batches=3)
    changed = torch.cat([garden.x[:, :3], (garden.x[:, 3:] + 1) % 4], 1)
    assert torch.equal(garden.host(garden.x)[:, :3], garden.host(changed)[:, :3])
    assert garden.host(garden.x[:, :2]).shape == (8, 2, 4)


def test_a_convolutional_bypass_gives_an_mlp_its_pixels_and_a_bypass_widens_a_thin_block():
    site = garden_of("mlp").model.slots[0].site
    assert (site.place.name, site.source, site.source_layout.kind) == ("2", "0", "map2d")
    x = torch.randn(256, 4)
    scores = {}
    for blueprint in ("identity.mlp", "identity.bypass_low_rank"):
        torch.manual_seed(0)
        host = nn.Sequential(nn.Sequential(nn.Linear(4, 1), nn.Linear(1, 8)), nn.Linear(8, 4))
        garden = Garden(host=host, slots=["0"], data=(x, x.argmax(1)), blueprints=IDENTITY_BLUEPRINTS, seed_lr=0.02)
        scores[blueprint] = garden.plant(0, blueprint, batches=80).val_accuracy
    assert scores["identity.mlp"] < 70 and scores["identity.bypass_low_rank"] > 90


def test_a_seed_that_helps_a_little_outlasts_every_limit_and_one_that_harms_is_gone_after_an_episode():
    garden = garden_of("cnn", epochs=12)
    garden.model.rules = IDENTITY_RULES  # as in an environment
    garden.plant(0, "identity.adapter", batches=20)
    garden.plant(1, "identity.adapter", wait=9, batches=4)
    assert [slot.stage for slot in garden.grower.state.slots] == [Stage.PROBATIONARY] * 2
    garden.model.slots[1].seed.out.bias.data.normal_(0, 30)
    state = garden.epoch(batches=0)
    assert [slot.blueprint for slot in state.slots] == ["identity.adapter", None]
    assert state.val_accuracy == 100 and "points better without it" in garden.grower.report()


def test_after_an_episode_a_loss_within_the_noise_is_borne_unless_the_seeds_together_do_harm():
    x, y = torch.linspace(-1, 1, 400)[:, None], (torch.arange(400) >= 200).long()
    for host_error, kept in ((0.5, 2), (0.0, 0)):
        host = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1), nn.Linear(1, 1)).requires_grad_(False)
        for layer, bias in zip(host, (host_error, 0, 0), strict=True):
            layer.weight.fill_(1), layer.bias.fill_(bias)
        grower = Grower(
            host,
            None,
            [(x, y)],
            2,
            slots=["0", "1"],
            blueprints=IDENTITY_BLUEPRINTS,
            rules=replace(IDENTITY_RULES, max_growth=99),
        )
        grower.model.rules = replace(grower.model.rules, cull_harmful=True)  # as in an environment
        for i, shift in enumerate((-host_error, 0.01)):  # the second seed costs 2 answers of 400
            grower.act(planting(grower.state, i, "identity.low_rank"))
            slot = grower.model.slots[i]
            slot.seed.out.bias.data.fill_(shift / slot.scales[1])
            state = grower.end_epoch()
        assert sum(slot.blueprint is not None for slot in state.slots) == kept
        assert state.val_accuracy == (99.5 if kept else 100)


@pytest.mark.parametrize(
    ("table", "name"), [(core.BLUEPRINTS, "cnn.conv_light"), (IDENTITY_BLUEPRINTS, "identity.conv")]
)
def test_incubation_moves_a_seed_no_further_in_a_long_epoch(table, name):
    weights = []
    for batches in (23, 24, 60):
        garden = Garden(blueprints=table, rules=Rules())
        garden.plant(0, name, batches=batches)
        weights.append(nn.utils.parameters_to_vector(garden.model.slots[0].parameters()))
    assert torch.equal(weights[1], weights[2]) and not torch.equal(weights[0], weights[1])


def test_a_seed_learns_alike_whatever_the_scale_of_the_hosts_activations():
    losses, x = [], torch.randn(64, 4)
    for gain in (1.0, 100.0):
        torch.manual_seed(0)
        host = nn.Sequential(nn.Linear(4, 8), core.Distort(gain, 0), core.Distort(1 / gain, 0), nn.Linear(8, 1))
        grower = Grower(
            host.requires_grad_(False), None, [(x, x[:, :1].abs())], 2, Everywhere("identity.mlp"), slots=["1"]
        )
        for _ in range(40):
            (loss := F.mse_loss(host(x), x[:, :1].abs())).backward()
            grower.step(loss)
        losses.append(grower.end_epoch().val_loss)
    assert losses[1] == pytest.approx(losses[0], rel=1e-3) and losses[0] < 0.6 * grower.state.start_loss


def test_a_contribution_is_right_where_a_later_bypass_reaches_back_past_its_module():
    garden = garden_of("mlp", seed_lr=0.05)
    garden.plant(0, "identity.bypass_conv", batches=5)
    state = garden.plant(1, "identity.bypass_mlp", batches=10)
    copied = copy.deepcopy(garden.host)
    for slot, seen in zip(slots_of(copied), state.slots, strict=True):
        with muting([slot]):
            without = 100 * (copied(garden.x).argmax(1) == garden.y).float().mean().item()
        assert seen.contribution_points == pytest.approx(state.val_accuracy - without)
    assert any(slot.contribution_points for slot in state.slots)
    assert garden.epoch(WAIT).rollbacks == 0 and planting(state, 0, "identity.mlp") not in state.legal


def test_a_few_huge_tokens_do_not_set_a_seeds_scale():
    scales = []
    for first_token in (1.0, 1000.0):
        torch.manual_seed(0)
        x, y = torch.randn(16, 16, 4), torch.randint(2, (16, 16))
        x[:, 0] *= first_token
        host = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)).requires_grad_(False)
        grower = Grower(host, None, [(x, y)], 2, slots=["0"], blueprints=IDENTITY_BLUEPRINTS)
        grower.act(planting(grower.state, 0, "identity.low_rank"))
        scales.append(grower.model.slots[0].scales)
    assert scales[1] == pytest.approx(scales[0], rel=0.1)
