"""`Grower` in the loops that people write."""

import copy
import math
import pickle
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import own_loops
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import SAMPLES, finish, planting, same, start, start_ranks
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import esper_core as core
from esper_core import BLUEPRINTS, Action, Blueprint, Op, Residual, UserError
from esper_harness import Everywhere
from esper_harness.growth.host_calls import own_parameters, slots_of
from esper_harness.growth.seed_sets import IDENTITY_BLUEPRINTS
from esper_harness.growth.tracing import probe, trace
from esper_harness.own_loop.grower import Grower
from esper_harness.own_loop.loading import load_grown

X = torch.randn(128, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] * X[:, 1] > 0).long()  # no linear host can learn this
SEEDS = ["transformer.mlp_small", "identity.mlp"]


def linear():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 2))


class Loop:
    def __init__(self, seed="identity.mlp", host=None, make=None, x=X, slots=("0",), **options):
        self.host, self.x = host or linear(), x
        self.optimizer = (make or (lambda host: torch.optim.AdamW(host.parameters(), 0.01)))(self.host)
        options.setdefault("blueprints", IDENTITY_BLUEPRINTS if seed in IDENTITY_BLUEPRINTS else BLUEPRINTS)
        self.grower = Grower(self.host, self.optimizer, [(x, Y)], 12, slots=slots, **options)
        self.slot = self.grower.model.slots[0]
        if seed:
            self.grower.act(planting(self.grower.state, 0, seed))

    def steps(self, count, model=None):
        for _ in range(count):
            (loss := F.cross_entropy((model or self.host)(self.x).float(), Y)).backward()
            self.grower.step(loss)
            if self.optimizer:
                self.optimizer.step()
                self.optimizer.zero_grad()

    def epochs(self, count, model=None):
        for _ in range(count):
            self.steps(20, model)
            state = self.grower.end_epoch()
        return state.val_accuracy

    def weights(self):
        return nn.utils.parameters_to_vector(self.slot.parameters()).detach().clone()


def grown(seed="identity.mlp", epochs=4):
    loop = Loop(seed)
    loop.epochs(epochs)
    return loop


# ------------------------------------------------------------------------------------------- seeds belong to the host


@pytest.mark.parametrize("seed", [*SEEDS, "identity.bypass_mlp"])
def test_seeds_save_copy_cast_and_clear_with_the_host(seed):
    host = grown(seed).host
    expected = host(X)
    torch.save(host.state_dict(), "a.pt")
    safetensors.torch.save_file(host.state_dict(), "a.safetensors")
    wrapped = {f"module.{key}": value for key, value in host.state_dict().items()}
    for saved in ("a.pt", "a.safetensors", wrapped):
        assert torch.equal(load_grown(saved, linear())(X), expected)
    with pytest.raises(RuntimeError, match="load_grown"):
        linear().load_state_dict(host.state_dict())
    twin = copy.deepcopy(host)
    expected.sum().backward()
    host.zero_grad()
    assert all(p.grad is None for p in host.parameters()) and len(host) == 2
    assert torch.allclose(host.double()(X.double()).float(), expected, atol=1e-4)
    assert torch.equal(twin(X), expected)


def test_a_host_with_no_seed_has_its_own_keys_and_an_earlier_state_takes_later_seeds_away():
    loop = Loop(None, blueprints=IDENTITY_BLUEPRINTS)
    bare, output = copy.deepcopy(loop.host.state_dict()), loop.host(X)
    assert bare.keys() == linear().state_dict().keys()
    loop.grower.act(planting(loop.grower.state, 0, "identity.mlp"))
    loop.epochs(3)
    best, best_output = copy.deepcopy(loop.host.state_dict()), loop.host(X)
    loop.host.load_state_dict({"1.bias": best["1.bias"]}, strict=False)
    assert torch.equal(loop.host(X), best_output)
    loop.host.load_state_dict(bare)
    assert torch.equal(loop.host(X), output)
    loop.epochs(1)
    loop.host.load_state_dict(best)
    before = loop.weights()
    loop.epochs(1)
    assert not torch.equal(before, loop.weights())
    loop.grower.act(Action(Op.CULL, 0))
    assert loop.host.state_dict().keys() == bare.keys()


def test_a_model_that_the_first_release_saved_in_a_users_loop_loads():
    saved = torch.load(SAMPLES / "v1/own_loop.pt", weights_only=True)
    host = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2))
    grower = Grower(host, torch.optim.AdamW(host.parameters()), [(saved["x"], torch.arange(16) % 2)], 6)
    grower.model.load_state_dict(saved["state_dict"])
    assert torch.allclose(host(saved["x"]), saved["output"], atol=1e-6)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_detached_model_runs_pickles_and_exports_without_its_grower():
    host = nn.Sequential(
        nn.Flatten(), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Tanh(), nn.Linear(8, 2)
    )
    own = {"transformer.own": Blueprint(lambda width: Residual(nn.Linear(width, width)), "linear")}
    x, rules = X.view(-1, 1, 2, 2), core.Rules(100, min_gradient_ratio=0)
    loop = Loop(
        "identity.bypass_conv",
        host,
        x=x,
        slots=["2", "4", "5"],
        blueprints=own | dict(IDENTITY_BLUEPRINTS),
        rules=rules,
    )
    for slot, seed in ((1, "identity.bypass_mlp"), (2, "transformer.own")):
        loop.epochs(1)
        loop.grower.act(planting(loop.grower.state, slot, seed))
    loop.epochs(2)
    expected, model = host.eval()(x), loop.grower.detach()
    assert model is host and len(slots_of(model)) == 3
    with pytest.raises(UserError, match="detached"):
        loop.steps(1)
    pickled = pickle.dumps(model)
    assert b"Grower" not in pickled and torch.equal(pickle.loads(pickled)(x), expected)
    program = torch.export.export(model, (x,))
    assert torch.allclose(program.module()(x), expected, atol=1e-5) and "cpu" not in str(program)
    torch.onnx.export(model, (x,), "model.onnx", input_names=["x"], dynamic_shapes=({0: "batch"},), verbose=False)
    (output,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": x[:5].numpy()})
    assert torch.allclose(torch.from_numpy(output), expected[:5], atol=1e-4)


def test_detaching_drops_empty_slots_and_a_seed_that_has_not_joined():
    loop = Loop("transformer.mlp_small")
    loop.steps(2)
    assert repr(loop.grower.detach()) == repr(linear()) and b"esper" not in pickle.dumps(loop.host)


def test_a_second_grower_takes_the_seeds_over_and_the_first_says_so():
    first = grown()
    expected = first.host(X)
    second = Loop(None, first.host, blueprints=IDENTITY_BLUEPRINTS)
    assert torch.equal(first.host(X), expected) and second.grower.model.host_params == 114
    before = second.weights()
    second.epochs(1)
    assert not torch.equal(before, second.weights())
    with pytest.raises(UserError, match="newer Grower"):
        first.steps(1)


# ----------------------------------------------------------------------------------------------------------- any loop


@pytest.mark.parametrize("seed", SEEDS)
def test_accumulated_micro_batches_move_a_seed_as_one_batch_does_and_the_user_never_sees_its_gradient(seed):
    results = []
    for parts in (1, 4):
        loop = Loop(seed)
        for _ in range(3):
            for x, y in zip(X.chunk(parts), Y.chunk(parts), strict=True):
                (loss := F.cross_entropy(loop.host(x), y) / parts).backward()
                loop.grower.step(loss)
                assert all(p.grad is None for p in loop.slot.parameters())
            loop.optimizer.step()
            loop.optimizer.zero_grad()
        results.append((loop.weights(), torch.tensor(loop.grower.end_epoch().train_loss)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def groups(host, order):
    return torch.optim.AdamW(
        [{"params": host[0].parameters(), "lr": 1e-5}, {"params": host[1].parameters(), "lr": 0.01}][::order]
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "make",
    [
        lambda host: groups(host, 1),
        lambda host: groups(host, -1),
        lambda host: torch.optim.Adadelta(host.parameters()),
        lambda host: torch.optim.SGD(host.parameters(), 1e-5),
        lambda host: torch.optim.AdamW(host.parameters(), 1e-6),
        lambda host: torch.optim.RMSprop(host.parameters()),
        lambda host: host.requires_grad_(False) and None,
    ],
)
def test_seeds_learn_beside_any_optimiser_and_beside_none(seed, make):
    assert Loop(seed, make=make).epochs(7) > 85


@pytest.mark.parametrize(
    ("rate", "schedule", "shares"),
    [
        (1e-4, lambda o: LambdaLR(o, lambda step: (0.25, 1, 0.5)[min(step, 2)]), [0.25, 1, 0.5]),
        (1e-4, lambda o: OneCycleLR(o, 1e-3, 3, pct_start=2 / 3, div_factor=4, final_div_factor=1), [0.25, 1, 0.25]),
        (1.0, lambda o: LambdaLR(o, lambda step: (1e-4, 2e-4, 1e-4)[min(step, 2)]), [1, 1, 0.5]),
    ],
)
def test_the_seeds_rate_follows_the_hosts_schedule_against_its_peak(rate, schedule, shares):
    loop = Loop(make=lambda host: torch.optim.AdamW(host.parameters(), rate), seed_lr=0.02)
    scheduler = schedule(loop.optimizer)
    for share in shares:
        loop.steps(1)
        assert loop.grower.growth.trainer.optimizers[loop.slot,].param_groups[0]["lr"] == pytest.approx(0.02 * share)
        scheduler.step()


def test_a_closure_and_an_optimiser_that_never_steps_still_train_the_seed():
    loop = Loop(make=lambda host: torch.optim.LBFGS(host.parameters(), max_iter=3))
    before = loop.weights()

    def closure():
        loop.optimizer.zero_grad()
        (loss := F.cross_entropy(loop.host(X), Y)).backward()
        loop.grower.step(loss)
        return loss

    loop.optimizer.step(closure)
    assert not torch.equal(before, loop.weights())
    loop = Loop()
    loop.optimizer = SimpleNamespace(step=list, zero_grad=loop.host.zero_grad)  # the host never moves
    assert loop.epochs(8) > 85


def test_seeds_follow_a_second_optimiser_through_accumulation_and_a_rollback():
    loop = Loop()
    loop.optimizer.param_groups[0]["lr"] = 0.0  # its schedule has run out
    second = torch.optim.AdamW(own_parameters(loop.host), 0.01)

    def epoch(factor=1.0):
        for number in range(40):
            (loss := F.cross_entropy(loop.host(X * factor), Y)).backward()
            loop.grower.step(loss)
            if number % 2:
                second.step()
                second.zero_grad()
        return loop.grower.end_epoch()

    steps = epoch().steps
    assert epoch().steps == steps + 20 and epoch(math.nan).rollbacks == 1 and not second.state
    assert [epoch() for _ in range(3)][-1].val_accuracy > 85


def test_zero_grad_drops_what_another_loss_has_left_in_the_seeds():
    plain, loop = Loop(), Loop()
    plain.steps(3)
    for told in (True, False, False):
        (loss := -9 * F.cross_entropy(loop.host(X), Y)).backward()  # as a critic's, which is not detached
        if told:
            loop.grower.step(loss)
        loop.optimizer.zero_grad()
        loop.steps(1)
    assert torch.equal(loop.weights(), plain.weights())
    loop.grower.detach()
    assert "zero_grad" not in vars(loop.optimizer)


@pytest.mark.parametrize("seed", SEEDS)
def test_half_precision_and_eval_mode_hosts_train_float32_seeds(seed):
    assert (loop := Loop(seed, linear().bfloat16().eval(), x=X.bfloat16())).epochs(7) > 85
    assert loop.weights().dtype == torch.float32
    loop = grown(seed, 2)
    loop.host.bfloat16()
    loop.x, loop.grower.growth.measurer.validation = X.bfloat16(), [(X.bfloat16(), Y)]
    loop.optimizer.state.clear()
    assert loop.epochs(4) > 85 and loop.weights().dtype == torch.float32


def test_loss_scaling_gives_the_unscaled_update():
    plain, scaled, scaler = Loop(), Loop(), torch.amp.GradScaler("cpu")
    plain.steps(3)
    for _ in range(3):
        scaler.scale(loss := F.cross_entropy(scaled.host(X), Y)).backward()
        scaled.grower.step(loss, scaler)
        scaler.step(scaled.optimizer)
        scaler.update()
        scaled.optimizer.zero_grad()
    torch.testing.assert_close(plain.weights(), scaled.weights())


@pytest.mark.parametrize("seed", ["transformer.drop", "identity.bypass_mlp"])
@pytest.mark.parametrize(
    "recomputed",
    [
        lambda host, x: checkpoint(host, x, use_reentrant=False),
        lambda host, x: checkpoint(host, x.clone().requires_grad_(), use_reentrant=True),
        lambda host, x: host[3](checkpoint_sequential(host[:3], 3, x, use_reentrant=False)),
    ],
)
def test_activation_checkpointing_changes_no_update(seed, recomputed):
    table = {"transformer.drop": Blueprint(lambda width: Residual(nn.Dropout(), nn.Linear(width, width)), "linear")}
    weights = []
    for forward in (lambda host, x: host(x), recomputed):
        torch.manual_seed(0)
        host = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Tanh(), nn.Linear(8, 2))
        loop = Loop(seed, host, slots=["1"], **({"blueprints": table} if seed in table else {}))
        loop.epochs(2, lambda x, host=host, forward=forward: forward(host, x))
        weights.append(loop.weights())
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("seed", [*SEEDS, "identity.bypass_mlp"])
def test_a_compiled_host_grows_as_a_plain_one_does(seed):
    torch.compiler.reset()
    compiled = torch.compile(linear(), backend="eager", fullgraph=seed in IDENTITY_BLUEPRINTS)
    loop = Loop(seed, compiled)
    loop.epochs(3)
    torch.testing.assert_close(loop.weights(), grown(seed, 3).weights())


def test_seeds_that_get_no_gradient_are_soon_refused_with_the_likely_causes():
    loop = Loop()
    with pytest.raises(UserError, match=r"seed in 0 got no gradient.*no_grad.*use_reentrant=False"):
        loop.steps(24, lambda x: loop.host[1](loop.host[0](x).detach()))
    torch.compiler.reset()
    compiled = torch.compile(host := linear(), backend="eager")
    compiled(X)
    with pytest.raises(UserError, match="compiled and run before"):
        Loop(host=host).steps(24, compiled)


def test_weights_that_are_thawed_later_are_counted_and_guarded():
    host = linear()
    host[0].requires_grad_(False)
    loop = Loop(None, host)
    loop.epochs(1)
    frozen, good = loop.grower.state.twin_flops, copy.deepcopy(host.state_dict())
    host[0].requires_grad_(True)
    loop.steps(20)
    host[0].weight.data.fill_(math.nan)
    assert loop.grower.end_epoch().twin_flops == frozen + 20 * 2 * (2 * 64 + 3 * 32) and same(good, host.state_dict())


def test_freezing_the_host_after_a_planting_leaves_its_seed_learning():
    loop = Loop()
    loop.host[0].requires_grad_(False)
    assert loop.epochs(4) > 85


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("told", [True, False])
def test_an_average_gets_every_seed(seed, told):
    host = linear()
    average = AveragedModel(host, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    loop = Loop(seed, host)
    if told:
        loop.grower.mirror(average)
    for _ in range(7):
        for _ in range(20):
            loop.steps(1)
            average.update_parameters(host)
        loop.grower.end_epoch()
    assert not torch.equal(average(X), host(X)) and (average(X).argmax(1) == Y).float().mean() > 0.9
    loop.grower.act(Action(Op.CULL, 0))
    assert average.module.state_dict().keys() == linear().state_dict().keys()


def test_a_plain_copy_gets_the_seeds_only_if_it_is_an_average():
    host, average, teacher, twin, best = (linear() for _ in range(5))
    with torch.device("meta"):
        hollow = linear()
    loop, optimizer = Loop(None, host, blueprints=IDENTITY_BLUEPRINTS), torch.optim.AdamW(twin.parameters(), 0.01)
    for epoch in range(6):
        if epoch == 1:
            best.load_state_dict(host.state_dict())
            loop.grower.act(planting(loop.grower.state, 0, "identity.mlp"))
        for _ in range(20):
            loop.steps(1)
            optimizer.zero_grad()
            F.cross_entropy(twin(X), Y).backward()
            optimizer.step()
            for ours, theirs in zip(average.parameters(), host.parameters(), strict=True):
                ours.data.lerp_(theirs, 0.5)
        loop.grower.end_epoch()
    assert (average(X).argmax(1) == Y).float().mean() > 0.9
    assert not any(slots_of(other) for other in (teacher, twin, best, hollow))


def test_between_epochs_the_model_is_the_one_that_was_measured_and_steps_need_no_end_epoch():
    host = linear()
    optimizer = torch.optim.AdamW(host.parameters(), 0.01)
    grower = Grower(host, optimizer, [(X, Y)], controller=Everywhere("transformer.mlp_small"), steps=50)
    assert not grower.events
    ends = []
    for step in range(1, 54):
        (loss := F.cross_entropy(host(X), Y)).backward()
        grower.step(loss)
        optimizer.step()
        optimizer.zero_grad()
        if grower.state.epoch > len(ends):
            ends.append(step)
            assert grower.state.val_loss == pytest.approx(F.cross_entropy(host(X), Y).item())
            assert grower.state.slots[0] == grower.model.slots[0].state
    assert ends == [50 * (epoch + 1) // 16 for epoch in range(16)]
    report = grower.report().splitlines()
    assert "Epoch 0: planted transformer.mlp_small in 0 (every slot gets one)." in report
    assert report[1].startswith("Cost: 576 more parameters (+505.3%), 533.3% more computation") and len(report) == 6


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"steps": 16}, 256),
        ({"steps": 2000}, 480),
        ({"steps": 10**6}, 2000),
        ({"epochs": 2}, 2000),
        ({"epochs": 2, "validation_samples": 300}, 300),
    ],
)
def test_with_steps_a_bounded_sample_is_measured_from_all_over_sorted_data(options, expected):
    host, y = linear(), (torch.arange(2000) >= 1000).long()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(y[:, None] + torch.rand(2000, 4), y), 500)
    measured = list(Grower(host, torch.optim.SGD(host.parameters()), loader, **options).growth.measurer.validation)
    x, labels = (torch.cat(part) for part in zip(*measured, strict=True))
    assert len(x.unique(dim=0)) == len(x) == expected and torch.equal(x[:, 0].long(), labels)
    assert labels.float().mean().item() == pytest.approx(0.5, abs=0.1) and len(measured) <= 6


def test_sentences_of_any_length_are_sampled_by_their_labels():
    batches = [{"x": torch.zeros(50, length, 3), "labels": torch.zeros(50, length).long()} for length in (16, 20, 16)]
    host = Given()
    measured = Grower(
        host, torch.optim.SGD(host.parameters()), batches, steps=16, slots=["body"]
    ).growth.measurer.validation
    assert sum(len(batch["x"]) for batch in measured) in range(55, 65) and {b["labels"].shape[1] for b in measured} == {
        16,
        20,
    }


@pytest.mark.parametrize("epochs_before", [0, 1])
def test_an_early_blow_up_is_rolled_back_and_lagging_batch_statistics_are_not(epochs_before):
    loop = Loop(None, nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Linear(16, 2)))
    for _ in range(epochs_before):
        loop.epochs(1)
    good = copy.deepcopy(loop.host.state_dict())
    loop.steps(1)
    loop.host[2].weight.data.mul_(-1000)
    loop.steps(2)
    with pytest.warns(UserWarning, match="rolled back"):
        assert loop.grower.end_epoch().rollbacks == 1 and same(good, loop.host.state_dict())
    loop.host[1].running_var.fill_(1e-6)
    state = loop.grower.end_epoch()
    assert state.rollbacks == 1 and state.val_loss > 10


def test_a_loop_that_is_resumed_in_a_new_process_ends_like_one_never_stopped():
    whole = {name: own_loops.resumable(name) for name in ("plan", "learned")}
    own_loops.resumable("plan", stop=44)  # in the middle of the epoch that is then ruined
    own_loops.resumable("learned", stop=42)  # between epochs
    finish(start(Path(own_loops.__file__), "resume"))
    for name, resumed in torch.load("resumed.pt").items():
        assert same(resumed["weights"], whole[name]["weights"]) and resumed["events"] == whole[name]["events"]
        assert resumed["done"] and {"germinated", "rollback"} <= {event["event"] for event in resumed["events"]}
        assert any("seed" in key for key in resumed["weights"])


def test_a_state_of_another_grower_is_refused_by_name():
    saved = Loop().grower.state_dict()
    with pytest.raises(UserError, match=r"rent=2.0, and this one has 3"):
        Loop(rent=3).grower.load_state_dict(saved)
    with pytest.raises(UserError, match="not a grower's state"):
        Loop().grower.load_state_dict(linear().state_dict())


def test_two_ranks_end_with_equal_weights_through_a_planting_a_cull_and_a_rollback():
    for process in start_ranks(Path(own_loops.__file__), "rank"):
        finish(process)
    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert same(first["weights"], second["weights"]) and first["events"] == second["events"]
    causes = [e["cause"] for e in first["events"] if e["event"] in ("culled", "rollback")]
    assert causes[:2] == ["controller", "non-finite loss"] and any(key.endswith("centre") for key in first["weights"])
    assert first["metric"] == pytest.approx(100 * (first["hits"] + second["hits"]) / 160) and first["metric"] > 85


class FullyShardedDataParallel(nn.Sequential):
    """The real one needs an accelerator."""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"host": FullyShardedDataParallel(linear())}, "FSDP"),
        ({"optimizer": None}, "wholly frozen"),
        ({"epochs": None}, "steps="),
        ({"steps": 2}, "do not fit"),
        ({"validation_samples": -5}, "validation_samples must be at least 1"),
        ({"controller": print}, "needs a method act"),
        ({"max_params": -1}, "max_params"),
        ({"seed": 0.5}, "seed must be a whole number"),
        ({"host": linear().to("meta")}, "meta device, as when device_map"),
        ({"seed_lr": -1.0}, "seed_lr"),
        ({"compute_rent": math.nan}, "compute_rent"),
        ({"validation": [X]}, r"must be \(inputs, labels\)"),
        ({"validation": [(X, Y + 5)]}, "out of bounds"),
        ({"validation": [(X, torch.rand(128, 7))]}, "pass loss_function"),
        ({"validation": [(X, Y * 0 - 100)]}, "all ignored"),
    ],
)
def test_misuse_is_named_and_leaves_the_host_alone(change, message):
    host = linear()
    with pytest.raises(UserError, match=message):
        Grower(
            **{"host": host, "optimizer": torch.optim.SGD(host.parameters()), "validation": [(X, Y)], "epochs": 3}
            | change
        )
    assert torch.equal(host(X), linear()(X))


# ----------------------------------------------------------------------------------------------------------- any task


class Given(nn.Module):
    """It returns its input, so a test decides the outputs."""

    def __init__(self, wrap=lambda x: x):
        super().__init__()
        self.body, self.wrap = nn.Linear(1, 1), wrap

    def forward(self, x, labels=None):
        return self.wrap(x + 0 * self.body(x.flatten()[: len(x), None]).sum())


def one_hot(labels, classes):
    return 4.0 * F.one_hot(torch.tensor(labels), classes)


def shifted_loss(output, labels):
    return F.cross_entropy(output[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


T = torch.tensor
PIXELS = [[[0, 1], [1, 1]], [[0, 0], [0, 1]]]


@pytest.mark.parametrize(
    ("output", "labels", "options", "name", "points"),
    [
        (one_hot([[0, 1, 2], [2, 2, 2]], 3), T([[0, 0, -100], [-100, 2, 2]]), {}, "accuracy", 75),
        (one_hot([[1, 1], [2, 0]], 3), T([[1, 0], [2, 0]]), {"loss_function": None}, "accuracy", 75),
        (
            one_hot([1, 2, 0, 0], 3),
            T([1, 1, 0, 0]),
            {"loss_function": nn.CrossEntropyLoss(ignore_index=0)},
            "accuracy",
            50,
        ),
        (
            one_hot([[1, 2, 0], [2, 0, 0]], 3),
            T([[0, 1, 2], [1, 2, 0]]),
            {"loss_function": shifted_loss},
            "accuracy",
            100,
        ),
        (one_hot([0, 1, 2, 2], 3), T([[0], [1], [2], [0]]), {}, "accuracy", 75),
        (one_hot([0, 1], 2), T([[0.9, 0.1], [0.6, 0.4]]), {}, "accuracy", 50),
        (one_hot(PIXELS, 2).movedim(-1, 1), T([[[0, 1], [1, 1]], [[0, 0], [1, 1]]]), {}, "accuracy", 87.5),
        (T([[2.0], [-1.0], [0.3], [0.2]]), T([1, 0, 0, 1]), {}, "binary accuracy", 75),
        (T([0.9, 0.2, 0.3, 0.7]), T([1.0, 0, 0, 1]), {"loss_function": nn.BCELoss()}, "binary accuracy", 100),
        (one_hot(PIXELS, 2).movedim(-1, 1), one_hot(PIXELS, 2).movedim(-1, 1) / 4, {}, "accuracy", 100),
        (T([[[1.0, -1], [1, 1]]] * 2), T([[[1, 1], [255, 255]]] * 2), {}, "binary accuracy", 50),
        (T([[1.0, 1], [-1, 1]]), T([[1.0, 1], [0, 0]]), {}, "binary accuracy", 75),
        (T([[1001.0], [1002], [1003], [1005]]), T([1001.0, 1002, 1003, 1004]), {}, "100 x R squared", 80),
        (T([[0.0, 10], [2, 13]]), T([[0.0, 10], [2, 14]]), {"loss_function": nn.L1Loss()}, "100 x R squared", 90),
        (T([[1.0], [2], [3], [6]]), T([0.5] * 4), {"metric": lambda output, y: output.mean()}, "own metric", 3),
        (T([[1.0, 2]] * 2), T([[0.5] * 3] * 2), {"loss_function": lambda output, y: output.sum()}, "loss reduction", 0),
    ],
)
def test_the_metric_is_what_its_name_says(output, labels, options, name, points):
    for batches in (
        [(output, labels)],
        [{"x": x, "labels": y} for x, y in zip(output.chunk(2), labels.chunk(2), strict=True)],
    ):
        host = Given()
        state = Grower(host, torch.optim.SGD(host.parameters()), batches, 2, slots=["body"], **options).state
        assert (state.metric, state.val_accuracy) == (name, pytest.approx(points))


def test_a_users_loss_gets_the_output_as_it_is_and_a_models_own_loss_is_used():
    logits, labels = one_hot([0, 1], 2), T([0, 0])
    for wrap, options, loss in (
        (lambda x: {"logits": x, "extra": T(5.0)}, {"loss_function": lambda output, y: output["extra"]}, 5),
        (lambda x: {"logits": x, "loss": T(7.0)}, {}, 7),
        (lambda x: (x, None), {}, F.cross_entropy(logits, labels).item()),
    ):
        host = Given(wrap)
        state = Grower(host, torch.optim.SGD(host.parameters()), [(logits, labels)], 2, slots=["body"], **options).state
        assert (state.val_loss, state.val_accuracy) == pytest.approx((loss, 50))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(1, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.rnn(x[:, :, None])[0][:, -1])


def test_a_slot_goes_on_a_module_that_returns_a_tuple():
    loop = Loop(host=Recurrent(), slots=["rnn"])
    before = loop.host.rnn(X[:, :, None])
    loop.optimizer.param_groups[0]["lr"] = 1e-30
    loop.grower.growth.trainer.host_peak = 0.0
    loop.steps(3)
    after = loop.host.rnn(X[:, :, None])
    assert torch.equal(before[1], after[1]) and not torch.equal(before[0], after[0])


def test_measuring_goes_through_a_layers_own_train_method():
    class Switching(nn.Linear):
        def train(self, mode=True):
            self.shift = 5.0 * mode
            return super().train(mode)

        def forward(self, x):
            return super().forward(x + self.shift)

    host = nn.Sequential(Switching(4, 8), nn.Linear(8, 2)).train()
    measured = Loop(None, host).grower.state.val_loss
    assert host[0].shift == 5 and measured == pytest.approx(F.cross_entropy(host.eval()(X), Y).item())


def test_a_padded_encoder_grows_with_attentions_fast_path_on():
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(5, 8), nn.Linear(8, 2)
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)

        def forward(self, x):
            return self.head(self.encoder(self.embed(x), src_key_padding_mask=x == 0)[:, 0])

    x = torch.cat([1 + Y[:, None].expand(-1, 2), torch.zeros(128, 2).long()], 1)
    loop = Loop(host=Padded(), x=x, slots=())
    assert [place.name for place in loop.grower.state.places] == ["encoder.layers.0", "encoder.layers.1"]
    assert loop.epochs(1) == 100 and not any(
        "conv" in name or "attention" in name for name, _ in loop.grower.model.sizes[1]
    )


@pytest.mark.parametrize("loss", [None, lambda p, y: 1 - (p * y).sum() / (p + y).sum()], ids=["default", "dice"])
def test_outputs_that_went_through_a_sigmoid_are_cut_at_a_half(loss):
    host = Given(torch.sigmoid)
    batches = [(T([0.2, -0.2, 3.0, -3.0]), T([1.0, 0, 1, 0]))]
    assert (
        Grower(
            host, torch.optim.SGD(host.parameters()), batches, 2, slots=["body"], loss_function=loss
        ).state.val_accuracy
        == 100
    )


class Reader(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(4, 6), nn.LSTM(6, 8, batch_first=batch_first), nn.Linear(8, 4)

    def forward(self, x, table=None):
        return {"out": self.head(self.rnn(self.embed(x))[0] * (1 if table is None else table.trace()))}


def site_of(host, name, example):
    return probe(host, [name], example, trace(host, example))[0]


def test_features_are_found_after_a_recurrent_layer_and_a_channels_first_norm():
    class Norm2d(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.movedim(1, -1)).movedim(-1, 1)

    site = site_of(Reader(), "rnn", torch.zeros(2, 6).long())  # as many tokens as the embedding is wide
    assert (site.layout.kind, site.layout.width) == ("tokens", 8)
    site = site_of(nn.Sequential(nn.Conv2d(1, 5, 1), Norm2d(5)), "1", torch.zeros(2, 1, 5, 5))
    assert site.layout.feature_axis == 1
    host = nn.Sequential(nn.Conv2d(1, 5, 1), nn.Sequential(Norm2d(5), nn.Conv2d(5, 4, 1)))
    x = torch.zeros(2, 1, 7, 7)
    assert probe(host, ["0", "1"], x, trace(host, x))[1].source_layout.width == 5


def test_a_frozen_host_with_any_output_and_an_input_that_is_no_batch_can_run_backward():
    tokens, options = (
        torch.randint(4, (5, 6)),
        {"loss_function": lambda output, y: output["out"].sum(), "slots": ["rnn"]},
    )
    host = Reader().requires_grad_(False)
    grower = Grower(host, None, [((tokens, torch.eye(7)), tokens)], steps=4, **options)
    (loss := host(tokens)["out"].sum()).backward()
    grower.step(loss)
    assert grower.state.epoch == 1


def test_other_hooks_see_the_seed_whenever_they_were_added():
    host, seen = linear(), []
    host[0].register_forward_hook(lambda module, args, output: seen.append(output))
    Loop(host=host).steps(3)
    assert torch.equal(host(X), host[1](seen[-1]))


def test_detaching_reports_the_weights_that_were_loaded_last_and_a_wrapped_bare_state_loads():
    loop = Loop()
    loop.epochs(1)
    early, accuracy = copy.deepcopy(loop.host.state_dict()), loop.grower.state.val_accuracy
    assert loop.epochs(11) > accuracy
    loop.host.load_state_dict(early)
    loop.grower.detach()
    assert f" to {accuracy:.2f}, " in loop.grower.report()
    assert same(
        load_grown({f"module.{k}": v + 1 for k, v in linear().state_dict().items()}, linear()).state_dict(),
        {k: v + 1 for k, v in linear().state_dict().items()},
    )


def test_a_nan_loss_that_did_no_harm_rolls_nothing_back():
    loop = Loop()
    F.cross_entropy(loop.host(X), Y).backward()
    loop.grower.step(T(math.nan))
    loop.epochs(1)
    assert loop.grower.state.rollbacks == 0 and math.isfinite(loop.grower.state.train_loss)
