"""A saved file is the whole result, and a call that fails changes nothing."""

import copy
import gc
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import same
from torch import nn

from esper_core import UserError
from esper_harness import Everywhere, Grower, load_grown, save_seeds
from esper_harness.growth.host_calls import slots_of

X = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
FILE = Path("seeds.safetensors")


def build(head_seed=0, classes=3):
    torch.manual_seed(0)
    body = nn.Linear(8, 256), nn.BatchNorm1d(256), nn.Linear(256, 256, bias=False), nn.ReLU()
    torch.manual_seed(head_seed)
    return nn.Sequential(*body, nn.Linear(256, classes)).requires_grad_(False)


def grown(host=None, controller=Everywhere("identity.low_rank"), thawed_later=()):  # noqa: B008
    """With a new head, and statistics that move."""
    host = host or build()
    host[4].requires_grad_(True)
    optimizer = torch.optim.AdamW(host.parameters(), 0.01)
    grower = Grower(host, optimizer, [(X, Y)], 2, controller, steps=8, slots=["2"])
    for _ in range(8):
        (loss := F.cross_entropy(host(X), Y)).backward()
        grower.step(loss)
        optimizer.step()
        optimizer.zero_grad()
        for index in thawed_later:
            host[index].requires_grad_(True)
    return grower.detach().requires_grad_(False).eval()


@pytest.mark.parametrize("options", [{}, {"controller": None}, {"thawed_later": [0]}])
def test_the_file_has_all_that_was_trained_or_moved_and_no_more(options):
    host = grown(**options)
    save_seeds(host, FILE)
    names = safetensors.torch.load_file(FILE).keys() & build().state_dict().keys()
    thawed = {"0.weight", "0.bias"} if "thawed_later" in options else set()
    assert names == {"4.weight", "4.bias", "1.running_mean", "1.running_var", "1.num_batches_tracked"} | thawed
    loaded = load_grown(FILE, build(head_seed=1)).eval()
    save_seeds(loaded, FILE)
    assert torch.equal(loaded(X), host(X)) and torch.equal(load_grown(FILE, build(head_seed=2)).eval()(X), host(X))


@pytest.mark.parametrize("saved", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("loaded", [torch.float64, torch.float16, torch.bfloat16])
def test_the_base_is_known_in_any_dtype(saved, loaded):
    host = grown()
    save_seeds(copy.deepcopy(host).to(saved), FILE)
    assert "2.weight" not in safetensors.torch.load_file(FILE)
    torch.testing.assert_close(
        load_grown(FILE, build().to(loaded)).eval()(X.to(loaded)).float(), host(X), atol=0.3, rtol=0.05
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda host: host[2].weight.add_(1e-4 * torch.randn(256, 256)), "its 2.weight has other values"),
        (lambda host: host[2].weight[77, 5].add_(0.01), "its 2.weight has other values"),
        (lambda host: host.append(nn.Linear(3, 3)), "only this one has 5.weight"),
        (lambda host: host.pop(4), "only that one has 4"),
        (lambda host: host.__setitem__(4, nn.Linear(256, 5)), r"its 4.\w+ is \[3"),
    ],
)
def test_another_base_is_refused_by_name_and_left_alone(change, message):
    save_seeds(grown(), FILE)
    change(other := build())
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(UserError, match=f"seeds.safetensors grew on another base model: {message}"):
        load_grown(FILE, other)
    assert same(other.state_dict(), before) and vars(other[0]).keys() == vars(build()[0]).keys()


def test_a_flipped_bit_anywhere_is_refused():
    save_seeds(grown(), FILE)
    content = FILE.read_bytes()
    for position in range(0, len(content), len(content) // 200):
        FILE.write_bytes(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :])
        with pytest.raises(UserError, match=r"seeds\.safetensors (is damaged|does not fit)"):
            load_grown(FILE, build())


@pytest.mark.parametrize("trains", [True, False])
def test_a_model_with_nothing_to_save_leaves_the_earlier_file(trains):
    FILE.write_text("earlier")
    untouched = Grower(build(), None, [(X, Y)], 2).detach()
    for host in (build().requires_grad_(trains), untouched):
        with pytest.raises(UserError, match="no seeds"):
            save_seeds(host, FILE)
    assert FILE.read_text() == "earlier"


def test_only_a_whole_state_takes_seeds_away_and_a_refused_one_changes_nothing():
    host, bare = grown(), build().state_dict()
    before = copy.deepcopy(host.state_dict())
    for name in bare:
        host.load_state_dict({name: before[name]}, strict=False)
    host[2].load_state_dict({"weight": bare["2.weight"]}, strict=False)
    host.load_state_dict(dict(host.named_parameters()), strict=False)
    seed = next(name for name in before if name.endswith("out.weight"))
    other = grown(build(head_seed=1)).state_dict()
    for state in (build(classes=4).state_dict(), other | {seed: torch.zeros(2)}, other | {"5.bias": torch.zeros(2)}):
        with pytest.raises(UserError, match="does not fit"):
            load_grown(state, host)
    assert same(host.state_dict(), before)
    host.load_state_dict(bare)
    assert same(host.state_dict(), bare)


def test_a_model_without_seeds_comes_back_as_it_came():
    host = nn.Sequential(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2))
    before = [set(vars(module)) for module in host.modules()]
    optimizer = torch.optim.AdamW(host.parameters())
    Grower(host, optimizer, [(X.view(8, 8, 8), Y.view(8, 8))], 2).detach()
    assert host[0].use_nested_tensor and [set(vars(module)) for module in host.modules()] == before


def test_a_grown_model_is_freed_without_the_collector():
    host = grown()
    gc.collect()
    assert slots_of(host)
    weight = weakref.ref(host[0].weight)
    del host
    assert weight() is None


def test_a_model_that_is_compiled_right_after_a_layer_was_replaced_has_its_seeds():
    host = grown()
    expected = host(X)
    host[2] = build()[2]
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(host, backend="eager")(X), expected)
