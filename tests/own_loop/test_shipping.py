"""After the growth: seeds that travel alone, layers that are replaced, and serving without Esper."""

import copy
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import ROOT, SAMPLES
from torch import nn
from torch.ao import quantization
from torch.utils.checkpoint import checkpoint

from esper_core import UserError
from esper_harness import Everywhere, Grower, load_grown, save_seeds

X = torch.randn(32, 3, 8, 8, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0].mean((1, 2)) > -0.1).long()
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def cnn(width=8):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Conv2d(3, width, 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU())
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 16), nn.Linear(16, 2)
    return nn.Sequential(block, *head).requires_grad_(False).eval()


def grown(slot, seed="identity.bypass_low_rank"):
    host = cnn()
    options = {"slots": [slot], "seed_lr": 0.003, "loss_function": F.cross_entropy}
    grower = Grower(host, None, [(X, Y)], 2, Everywhere(seed), steps=60, **options)
    for _ in range(60):
        (loss := F.cross_entropy(host(X), Y)).backward()
        grower.step(loss)
    assert (grower.detach()(X) - cnn()(X)).abs().max() > 0.3
    return host


def test_seeds_alone_go_onto_a_fresh_base_and_leave_its_weights_alone():
    host = grown("0")
    save_seeds(host, "seeds.safetensors")
    assert not safetensors.torch.load_file("seeds.safetensors").keys() & cnn().state_dict().keys()
    assert torch.equal(load_grown("seeds.safetensors", cnn())(X), host(X))
    assert torch.equal(load_grown("seeds.safetensors", grown("3"))(X), host(X))
    other = cnn(6)
    with pytest.raises(UserError, match=r"grew on another base model: its 0.0.weight is \[8, 3, 3, 3\]"):
        load_grown("seeds.safetensors", other)
    assert repr(other) == repr(cnn(6))
    Path("cut.safetensors").write_bytes(Path("seeds.safetensors").read_bytes()[:-9])
    with pytest.raises(UserError, match="damaged"):
        load_grown("cut.safetensors", cnn())


def test_seeds_load_where_their_model_has_become_a_part_of_another():
    def towers(first, second):
        return nn.ModuleList([first, second])

    both = towers(grown("0"), grown("3"))
    save_seeds(both, "both.safetensors")
    for saved in (both.state_dict(), "both.safetensors"):
        for ours, theirs in zip(load_grown(saved, towers(cnn(), cnn())), both, strict=True):
            assert torch.equal(ours(X), theirs(X))
    with pytest.raises(UserError, match="before you quantise"):
        save_seeds(quantization.quantize_dynamic(both[0], {nn.Linear}), "seeds.safetensors")


def test_the_file_that_is_named_is_loaded_and_a_version_1_state_dict_is_refused_by_version():
    host = grown("0")
    torch.save(host.state_dict(), "model.pt")
    shutil.copy(SAMPLES / "v2/model.grown.pt", "model.grown.pt")
    assert torch.equal(load_grown("model.pt", cnn())(X), host(X))
    with pytest.raises(UserError, match="format version 1"):
        load_grown(torch.load(SAMPLES / "v1/own_loop.pt")["state_dict"], cnn())


def fuse(host):
    return quantization.fuse_modules(host, ["0.0", "0.1", "0.2"])


def replace_layers(host):
    for parent, index in ((host, 3), (host[0], 1), (host[0], 0)):
        fresh = (cnn() if parent is host else cnn()[0])[index]
        parent[index] = fresh
    return host


@pytest.mark.parametrize("slot", ["0", "0.2", "3"])
@pytest.mark.parametrize(
    ("change", "tolerance"),
    [(fuse, 1e-4), (replace_layers, 0), (lambda host: quantization.quantize_dynamic(host, {nn.Linear}), 0.1)],
    ids=["fused", "replaced", "quantised"],
)
def test_seeds_outlive_their_layers(slot, change, tolerance):
    host = grown(slot)
    expected = host(X)
    changed = change(pickle.loads(pickle.dumps(host)))
    assert sum("seed.out" in key for key in copy.deepcopy(changed).state_dict()) >= 2
    for _ in range(2):
        torch.testing.assert_close(changed(X), expected, atol=tolerance, rtol=tolerance)
    if change is fuse:
        assert torch.equal(load_grown(changed.state_dict(), fuse(cnn()))(X), changed(X))


@pytest.mark.parametrize("slot", ["0.0", "0.1"])
def test_a_seed_between_layers_that_are_fused_is_named(slot):
    with pytest.raises(UserError, match=f"{slot} has been removed or fused"):
        fuse(grown(slot, "identity.mlp"))(X)


def test_an_export_with_free_sizes_is_right_at_others_and_runs_where_esper_is_not():
    host = grown("0", "identity.bypass_conv")
    free = ({0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(host, (X,), dynamic_shapes=free)
    other = torch.randn(3, 3, 11, 14)
    exported = torch.onnx.export(program, input_names=["x"], verbose=False)
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
    torch.testing.assert_close(torch.tensor(session.run(None, {"x": other.numpy()})[0]), host(other))
    torch.export.save(program, "model.pt2")
    torch.save((other, host(other)), "expected.pt")
    code = """
import sys, torch
sys.modules["esper_core"] = sys.modules["esper_harness"] = None  # so that importing them fails
x, y = torch.load("expected.pt")
torch.testing.assert_close(torch.export.load("model.pt2").module()(x), y)
"""
    subprocess.run([sys.executable, "-I", "-c", code], check=True)


def test_the_front_door_imports_no_scripts_plumbing_and_no_other_library():
    code = "import sys; from esper_harness import *; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout.split()
    assert "esper_harness.own_loop.grower" in modules
    assert not {"tensorboard", "transformers", "lightning", "esper_harness.runs"} & set(modules)


@pytest.mark.parametrize("one_backward", [True, False])
def test_checkpointing_that_cuts_a_bypass_from_its_source_changes_no_gradient_of_several_passes(one_backward):
    host = grown("2").train().requires_grad_(True)

    def in_segments(x):
        return checkpoint(host[1:], checkpoint(host[0], x, use_reentrant=False), use_reentrant=False)

    def gradients(forward):
        host.zero_grad()
        losses = [F.cross_entropy(forward(view), Y) for view in (X, X.flip(0), X + 1)]
        for loss in [sum(losses)] if one_backward else losses:
            loss.backward()
        return [p.grad for p in host.parameters()]

    torch.testing.assert_close(gradients(in_segments), gradients(host))
