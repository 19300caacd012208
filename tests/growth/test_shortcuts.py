"""Whatever saves time gives the result of the plain way, and does save work."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import LENIENT, Garden, environment, planting
from torch import nn

import esper_core as core
from esper_core import WAIT, Action, Op
from esper_harness.growth import validation_passes
from esper_harness.growth.batches import unpack
from esper_harness.growth.flat_optimizer import FlatOptimizer
from esper_harness.growth.host_calls import call_host, cross_entropy, muting, output_part, own_modules
from esper_harness.growth.seed_sets import IDENTITY_BLUEPRINTS
from esper_harness.own_loop.grower import Grower


@pytest.mark.parametrize("max_norm", [0.0, 0.05])
@pytest.mark.parametrize("kind", ["adamw", "sgd"])
def test_the_flat_optimiser_steps_as_torch_does_also_after_its_state_is_cleared_loaded_or_cast(kind, max_norm):
    ours = core.cnn_host(2, 4, (4, 4), {"unnormalised": [0]}).to(memory_format=torch.channels_last)
    theirs, x, y = copy.deepcopy(ours), torch.randn(8, 2, 6, 6), torch.arange(8) % 4

    def groups(host):
        return [{"params": host[:2].parameters()}, {"params": host.head.parameters()}]

    flat = FlatOptimizer(groups(ours), kind, max_norm, 0.02, weight_decay=0.3 * (kind == "adamw"))
    if kind == "adamw":
        plain = torch.optim.AdamW(groups(theirs), 0.02, weight_decay=0.3)
    else:
        plain = torch.optim.SGD(groups(theirs), 0.02, momentum=0.9, nesterov=True)
    for step in range(12):
        for host, optimizer in ((ours, flat), (theirs, plain)):
            host.head.requires_grad_(step >= 2)  # a group whose gradients start later
            if step == 5:
                optimizer.state.clear()
            if step == 7 and optimizer is flat:
                flat.load_state_dict(copy.deepcopy(plain.state_dict()))
            if step == 9:
                host.double()
                plain.load_state_dict(plain.state_dict())
            host.zero_grad()
            F.cross_entropy(host(x.double() if step >= 9 else x), y).backward()
            if optimizer is plain and max_norm:
                assert nn.utils.clip_grad_norm_(host.parameters(), max_norm) > max_norm
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("bias", [False, True])
def test_a_pointwise_convolution_is_a_convolution(bias):
    layer = core.Pointwise(3, 5, 1, bias=bias).to(memory_format=torch.channels_last)
    x = torch.randn(4, 3, 2, 6).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(layer(x), F.conv2d(x, layer.weight, layer.bias))
    assert layer(x).is_contiguous(memory_format=torch.channels_last)


class Blocks(nn.Module):
    """`past` says how the first block's output also gets past the second, if it does."""

    def __init__(self, past=None):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(6, 6) for _ in range(3))
        self.act, self.head, self.past, self.weight = nn.ReLU(inplace=True), nn.Linear(6, 4), past, 0.0

        self.between = nn.Tanh()
        self.between.register_forward_hook(lambda module, args, output: setattr(self, "stored", output))

    def forward(self, x):
        first = self.between(self.a(x))
        if self.past == "asserted":
            assert first.std() > 0
        x = self.b(first)
        x = x + self.stored if self.past == "stored" else x
        x += 1
        x = self.act(self.c(self.act(x)))
        return self.head(x + self.weight * first if self.past == "skip" else x)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel  # only where it is needed, since that takes long

    config = GPT2Config(vocab_size=4, n_positions=6, n_embd=8, n_layer=3, n_head=2, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config)


def vectors():
    return torch.randn(16, 6), torch.arange(16) % 4


def tokens():
    return dict.fromkeys(("input_ids", "labels"), torch.randint(4, (4, 6)))


def images():
    return torch.randn(4, 3, 16, 16), torch.arange(4)


# The host, a batch, its slots, a layer before the last of them, and whether a pass can begin at that slot.
HOSTS = {
    "blocks": (Blocks, vectors, ["a", "b"], "a", True),
    "skip": (lambda: Blocks("skip"), vectors, ["a", "b"], "a", False),
    "stored": (lambda: Blocks("stored"), vectors, ["a", "b"], "a", True),
    "asserted": (lambda: Blocks("asserted"), vectors, ["a", "b"], "a", False),
    "resnet": (lambda: torchvision.models.resnet18(num_classes=4), images, ["layer1", "layer3"], "conv1", True),
    "gpt2": (gpt2, tokens, ["transformer.h.0", "transformer.h.1"], "transformer.h.0.mlp", True),
}


def minus_loss(output, labels):
    return -100 * cross_entropy(output_part(output, "logits"), labels)


class Watched:
    """A grower with three validation batches, and a count of one early layer's passes while it measures."""

    def __init__(self, name, frozen=False):
        build, batch, slots, early, self.can_restart = HOSTS[name]
        self.host, self.batches, self.passes = (
            build().requires_grad_(not frozen),
            [batch() for _ in range(3)],
            Counter(),
        )
        self.kinds = [type(module) for module in self.host.modules()]
        if frozen:  # its head still counts as training, or nothing would have to be run again
            head = next(m for name, m in self.host.named_modules() if name in ("head", "fc", "transformer.ln_f"))
            head.requires_grad_(True)
        self.optimizer = torch.optim.SGD(self.host.parameters(), 0.0 if frozen else 1e-3)
        options = {"slots": slots, "blueprints": IDENTITY_BLUEPRINTS, "metric": minus_loss, "seed_lr": 0.01}
        self.grower = Grower(self.host.eval(), self.optimizer, self.batches, 12, **options)
        self.host.get_submodule(early).register_forward_pre_hook(lambda *_: self.passes.update(["early"]))

    def epoch(self, plant_in=None):
        self.grower.act(WAIT if plant_in is None else planting(self.grower.state, plant_in, "identity.bypass_mlp"))
        inputs, labels = unpack(self.batches[0], torch.device("cpu"))
        (loss := -minus_loss(call_host(self.host, inputs), labels)).backward()
        self.grower.step(loss)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.passes.clear()
        self.grower.end_epoch()
        return self.passes["early"]

    @torch.no_grad()
    def check(self):
        def metric(*muted):
            pairs = [unpack(batch, torch.device("cpu")) for batch in self.batches]
            with muting(muted):
                return sum(minus_loss(call_host(self.host, x), y).item() for x, y in pairs) / len(pairs)

        assert self.grower.state.val_accuracy == pytest.approx(metric(), abs=2e-3)
        for slot in (slot for slot in self.grower.model.slots if slot.seed is not None):
            assert slot.state.contribution_points == pytest.approx(metric() - metric(slot), abs=2e-3)
            assert abs(slot.state.contribution_points) > 0.005
        assert [type(module) for module in own_modules(self.host).values()] == self.kinds


@pytest.mark.xdist_group("other libraries")
@pytest.mark.parametrize("name", HOSTS)
def test_a_contribution_begins_at_its_slot_wherever_that_is_right(name):
    watched = Watched(name)
    watched.epoch(plant_in=1)
    watched.host.weight = 1.0  # until now the skip had no weight
    assert watched.epoch() == (4 if watched.can_restart else 6)
    watched.check()
    watched.epoch(plant_in=0)
    watched.epoch()
    watched.check()


@pytest.mark.xdist_group("other libraries")
@pytest.mark.parametrize("name", HOSTS)
def test_a_frozen_first_part_is_run_again_only_for_two_batches_or_when_something_has_changed(name):
    watched = Watched(name, frozen=True)
    watched.host.weight = 1.0
    watched.epoch()
    assert watched.epoch() == (2 if watched.can_restart and name != "stored" else 3)
    assert bool(watched.grower.growth.measurer.bare_validator.kept) == (watched.epoch() == 2)
    watched.check()
    next(watched.host.parameters()).mul_(1.5)
    assert watched.epoch() == 3
    watched.check()
    watched.batches[2] = HOSTS[name][1]()
    watched.epoch()
    watched.check()
    for slot in (1, None, None, 0, None):
        watched.epoch(slot)
        watched.check()


def test_a_frozen_parts_activations_are_kept_only_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(validation_passes, "MAX_KEPT_BYTES", 3 * 16 * 6 * 4)
    watched = Watched("blocks", frozen=True)
    watched.batches.append(vectors())
    assert [watched.epoch() for _ in range(3)][-1] == 3
    watched.check()


def test_a_fossil_is_measured_every_fourth_epoch_and_at_the_end():
    garden = Garden(epochs=14, rules=LENIENT, metric=minus_loss)
    garden.plant(0, "cnn.conv_light", wait=3)
    seen = [garden.epoch(Action(Op.FOSSILIZE, 0))] + [garden.epoch() for _ in range(9)]
    assert [state.epoch for state in seen if state.slots[0].contribution_trend] == [8, 12, 14]
    assert all(state.slots[0].contribution_points for state in seen)


@pytest.mark.filterwarnings("ignore:the seed in block1 got no gradient")  # while it incubates
def test_a_gated_seed_with_no_weights_of_its_own_learns_its_gate():
    garden = Garden(blueprints={"cnn.test": core.Blueprint(lambda width: nn.Tanh(), "norm")}, rules=LENIENT)
    garden.plant(0, "cnn.test", "gated", wait=2)
    assert garden.model.slots[0].gate.weight.any()


def test_a_class_that_refuses_a_stand_in_leaves_the_host_as_it_was():
    class Final(nn.Linear):
        def __init_subclass__(cls):
            raise TypeError

    watched = Watched("blocks")
    watched.host.a.__class__ = watched.kinds[1] = Final
    watched.epoch(plant_in=1)
    assert watched.epoch() == 6
    watched.check()


def test_a_seeds_group_norm_gets_no_input_that_crashes_older_torch():
    env, seen = environment("--host-kinds healthy"), []
    action = planting(env.reset(0), 0, "cnn.norm")
    env.growth.act(action)
    env.growth.model.slots[0].seed.register_forward_pre_hook(lambda module, args: seen.append(args[0].is_contiguous()))
    env.backward(env.loss(next(env.batches)))
    assert seen == [True]
