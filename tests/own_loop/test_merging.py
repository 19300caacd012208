"""Seeds that are a LoRA: they merge into the weights, and peft loads them as an adapter."""

import copy
import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, same
from torch import nn

from esper_core import Rules, UserError
from esper_harness import Everywhere, Grower, load_grown, merge_seeds, save_adapter, save_seeds, seeds_off
from esper_harness.growth.host_calls import slots_of

pytestmark = [pytest.mark.xdist_group("other libraries"), pytest.mark.filterwarnings("ignore")]

IDS = 1 + (torch.arange(12)[:, None] + torch.arange(8)) % 15
MASK = (torch.arange(8) < 4 + torch.arange(12)[:, None] % 5).long()
TEXT = {"input_ids": IDS * MASK, "attention_mask": MASK, "labels": IDS.masked_fill(MASK == 0, -100)}
SENTENCES = TEXT | {"labels": IDS[:, 0] % 2}
IMAGES = torch.randn(12, 3, 8, 8, generator=torch.Generator().manual_seed(0)) + 1
PICTURES = {"pixel_values": IMAGES, "labels": torch.arange(12) % 2}
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = {"vocab_size": 16, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "initializer_range": 0.2}
# The class, its settings, a batch, and the number of layers that get a seed.
MODELS = {
    "gpt2": ("GPT2LMHeadModel", TOKENS | {"n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}, TEXT, 8),
    "llama": ("LlamaForCausalLM", TOKENS | SIZES, TEXT, 14),
    "distilbert": (
        "DistilBertForSequenceClassification",
        TOKENS | {"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2},
        SENTENCES,
        12,
    ),
    "vit": ("ViTForImageClassification", SIZES | {"image_size": 8, "patch_size": 4}, PICTURES, 13),
    "albert": ("AlbertForSequenceClassification", TOKENS | SIZES | {"embedding_size": 8}, SENTENCES, 8),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 16, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "decoder_start_token_id": 0},
        TEXT,
        16,
    ),
}


def pretrained(name):
    import transformers

    kind = getattr(transformers, MODELS[name][0])
    model = kind(kind.config_class(**MODELS[name][1])).eval()
    (model if model.can_generate() else model.base_model).requires_grad_(False)
    return model


def loss_of(model, batch):
    return model(**batch).loss if isinstance(batch, dict) else F.cross_entropy(model(batch[0]), batch[1])


def grow(model, batch, steps=12, plan=None, **options):
    head = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(head, 0.01) if head else None
    plan = plan or Everywhere("identity.lora", at_once=True)
    grower = Grower(model, optimizer, [batch], controller=plan, steps=steps, **options)
    for _ in range(steps):
        (loss := loss_of(model, batch)).backward()
        grower.step(loss)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
    return grower


def places(model):
    return [slot.site.place.name for slot in slots_of(model)]


def close(a, b):
    return (a - b).abs().max() <= 1e-4 * b.abs().max()


def has_no_trace(model, base):
    for ours, theirs in zip(model.modules(), base.modules(), strict=True):
        assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys()
        assert not any(value for name, value in vars(ours).items() if "hooks" in name)
    return list(model.state_dict()) == list(base.state_dict()) and b"esper" not in pickle.dumps(model)


WITHOUT_ESPER = """
import sys, peft, torch, transformers
for name, (kind, batch, logits) in torch.load("expected.pt").items():
    merged = getattr(transformers, kind).from_pretrained(f"{name}/merged")
    base = getattr(transformers, kind).from_pretrained(f"{name}/base")
    adapted = peft.PeftModel.from_pretrained(base, f"{name}/lora")
    for model in (merged, adapted):
        assert (model.eval()(**batch).logits - logits).abs().max() <= 1e-4 * logits.abs().max(), name
    print("agrees")
assert not [name for name in sys.modules if name.startswith("esper")]
"""


def test_the_grown_model_the_merged_one_and_the_adapter_agree_in_a_process_without_esper():
    expected = {}
    for name, (kind, _, batch, layers) in MODELS.items():
        model = pretrained(name)
        model.save_pretrained(f"{name}/base")
        grow(model, batch).detach()
        logits = model(**batch).logits.detach()
        loss = loss_of(model, batch)
        with seeds_off(model):
            assert loss_of(model, batch) > 1.1 * loss, name
        assert len(places(model)) == layers, name
        save_adapter(model, f"{name}/lora")
        assert torch.equal(model(**batch).logits, logits)
        assert merge_seeds(model) is model and not slots_of(model)
        model.save_pretrained(f"{name}/merged")
        expected[name] = kind, batch, logits
    torch.save(expected, "expected.pt")
    done = subprocess.run([sys.executable, "-c", WITHOUT_ESPER], capture_output=True, text=True)
    assert done.stdout.count("agrees") == len(MODELS), done.stderr

    config = json.loads(Path("gpt2/lora/adapter_config.json").read_text())
    assert config["target_modules"] == ["c_attn", "c_fc", "c_proj"] and config["fan_in_fan_out"]
    assert config["r"] == config["lora_alpha"] and config["task_type"] == "CAUSAL_LM" and not config["modules_to_save"]


class Standardised(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight / self.weight.std(), self.bias)


class Rewritten(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.strided = nn.Conv2d(3, 8, (3, 2), 2, (2, 1), (2, 1), padding_mode="reflect")
        self.same = nn.Sequential(nn.Conv2d(8, 8, 3, padding="same"), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.grouped, self.standardised = nn.Conv2d(8, 8, 1, groups=2), Standardised(8, 8, 1)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), 1)
        self.twice, self.rewritten, self.also_direct = nn.Linear(8, 8), Rewritten(8, 8), nn.Linear(8, 8)
        self.tied, self.its_twin, self.unused = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.its_twin.weight = self.tied.weight
        self.computed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        self.one_name = self.another_name = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        x = self.standardised(self.grouped(self.same(self.strided(x.to(self.strided.weight)))))
        x = self.twice(self.twice(self.encoder(x.flatten(2).mT)).mean(1))
        x = self.also_direct(self.rewritten(x)) @ self.also_direct.weight
        x = self.another_name(self.one_name(x))
        return self.head(x + self.computed(self.its_twin(self.tied(x))))


def test_layers_that_could_not_merge_are_left_out_and_the_rest_merge_with_the_statistics_that_moved():
    import peft

    model = Awkward().requires_grad_(False)
    base, batch = copy.deepcopy(model), (IMAGES, PICTURES["labels"])
    grow(model, batch).detach().eval()
    inner = ["encoder.layers.0.linear1", "encoder.layers.0.linear2"]
    assert places(model) == ["strided", "same.0", *inner, "twice", "rewritten"]
    logits = model(IMAGES)
    save_adapter(model, "lora")
    assert close(peft.PeftModel.from_pretrained(copy.deepcopy(base), "lora").eval()(IMAGES), logits)
    assert not close(base.eval()(IMAGES), logits)
    with torch.inference_mode():
        assert close(merge_seeds(model)(IMAGES), logits)
    causes = {"tied": "tied", "also_direct": "without calling", "same": "no Linear", "q": "no module"}
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            grow(base, batch, slots=[name])


def mlp():
    layers = nn.Linear(4, 16), nn.ReLU(), nn.Sequential(nn.Linear(16, 16), nn.ReLU()), nn.Linear(16, 2)
    return nn.Sequential(*layers).requires_grad_(False)


X = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
BATCH = X, (X[:, 0] * X[:, 1] > 0).long()


@pytest.mark.parametrize("way", ["attached", "detached", "copied", "loaded", "compiled"])
def test_a_merged_model_has_no_trace_of_esper(way):
    base = mlp()
    model = copy.deepcopy(base)
    grower = grow(model, BATCH, plan=Everywhere("identity.lora", rank=3))
    logits = model(X)
    if way != "attached":
        save_seeds(grower.detach(), "seeds.safetensors")
    other = {
        "copied": lambda: pickle.loads(pickle.dumps(model)),
        "loaded": lambda: load_grown("seeds.safetensors", copy.deepcopy(base)),
        "compiled": lambda: torch.compile(model, backend="eager"),
    }
    if way == "compiled":
        torch.compile(base, backend="eager")  # it leaves a mark of its own
    merged = merge_seeds(other.get(way, lambda: model)())
    assert close(merged(X), logits) and has_no_trace(merged, base) and not close(base(X), logits)


def test_rank_and_slots_choose_the_seeds_and_an_adapter_has_one_rank_and_just_its_layers():
    import peft

    model = mlp()
    base = copy.deepcopy(model)
    grow(model, BATCH, plan=Everywhere("identity.lora", at_once=True, rank=2), slots=["0"]).detach()
    save_adapter(model, "first")  # peft would take "0" to mean "2.0" too
    assert peft.PeftModel.from_pretrained(copy.deepcopy(base), "first").targeted_module_names == ["0"]
    grow(model, BATCH, plan=Everywhere("identity.lora", at_once=True, rank=5)).detach()
    assert [slot.state.params for slot in slots_of(model)] == [2 * (4 + 16), 5 * (16 + 16)]
    save_adapter(model, "second")
    assert close(peft.PeftModel.from_pretrained(base, "second")(X), model(X))

    llama = pretrained("llama")
    grow(llama, TEXT, 2, slots=["q_proj", "model.layers.1.mlp.up_proj"])
    assert [name.rpartition(".")[2] for name in places(llama)] == ["q_proj", "q_proj", "up_proj"]
    for options in ({"rank": 0}, {"rank": 2.5}, {"rank": 4, "blueprint": "identity.mlp"}):
        with pytest.raises(UserError, match="rank"):
            Everywhere(**{"blueprint": "identity.lora"} | options)


def test_seeds_that_cannot_merge_are_refused_by_name_and_nothing_changes():
    model = grow(mlp(), BATCH, slots=["2.0"]).detach()
    grow(model, BATCH, plan=Everywhere("identity.mlp"), slots=["1"]).detach()
    state, logits = copy.deepcopy(model.state_dict()), model(X)
    for call in (merge_seeds, lambda model: save_adapter(model, "lora")):
        with pytest.raises(UserError, match=r"identity\.mlp seed in 1 .*identity\.lora"):
            call(model)
        assert same(model.state_dict(), state) and torch.equal(model(X), logits) and not Path("lora").exists()
    with pytest.raises(UserError, match=r"no identity\.lora seed"):
        save_adapter(mlp(), "lora")
    with pytest.raises(UserError, match="a model that holds this one"):
        merge_seeds(grow(mlp(), BATCH).detach()[2])
    ruined = grow(mlp(), BATCH).detach()
    slots_of(ruined)[1].seed.up.data.fill_(torch.nan)
    with pytest.raises(UserError, match="not finite"):
        merge_seeds(ruined)


def test_a_seed_is_blind_to_its_inputs_mean_and_learns_whatever_the_scale():
    losses = []
    for scale in (1.0, 1000.0):
        torch.manual_seed(0)
        model = mlp()
        model[0].weight /= scale
        batch = scale * (X + 5), BATCH[1]
        grower = grow(model, batch, 48, validation_samples=64)
        assert slots_of(model)[0].seed.matrices()[0].mv(batch[0].mean(0)).abs().max() < 1e-4 * scale
        losses.append(grower.state.val_loss / grower.state.start_loss)
    assert losses[0] == pytest.approx(losses[1], rel=0.05) and losses[0] < 0.9


@pytest.mark.parametrize("way", ["bf16", "autocast", "checkpointing", "incubating"])
def test_a_language_model_learns(way):
    model = pretrained("llama").to(torch.bfloat16 if way == "bf16" else torch.float32)
    if way == "checkpointing":
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
    options = {"rules": Rules(stage_limit_epochs=0)} if way == "incubating" else {}
    with torch.autocast("cpu", torch.bfloat16, enabled=way == "autocast", cache_enabled=False):
        grower = grow(model, TEXT, 32, **options)
    assert len(grower.growth.trainer.optimizers) == 1 and grower.state.val_loss < 0.5 * grower.state.start_loss
    assert "14 slots from model.layers.0.self_attn.q_proj to" in grower.report()
    assert {p.dtype for slot in slots_of(model) for p in slot.parameters()} == {torch.float32}
    assert loss_of(merge_seeds(grower.detach()), TEXT).item() == pytest.approx(grower.state.val_loss, rel=0.1)


def test_a_run_resumes_exactly_and_refuses_another_rank():
    def begin(rank=2):
        torch.manual_seed(0)
        model = mlp()
        return model, Grower(model, None, [BATCH], controller=Everywhere("identity.lora", rank=rank), steps=16)

    def train(model, grower):
        for _ in range(8):
            (loss := loss_of(model, BATCH)).backward()
            grower.step(loss)

    train(*(first := begin()))
    saved = copy.deepcopy([part.state_dict() for part in first])
    train(*first)
    for part, state in zip(second := begin(), saved, strict=True):
        part.load_state_dict(state)
    train(*second)
    assert same(first[0].state_dict(), second[0].state_dict())
    with pytest.raises(UserError, match="rank=2"):
        begin(3)[1].load_state_dict(saved[1])


def test_the_readmes_lines_run_as_written(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(code, {})
    before, after = re.search(r"accuracy went from (\S+) to (\S+),", capsys.readouterr().out).groups()
    assert float(after) > float(before) + 20 and Path("adapter/adapter_model.safetensors").exists()
