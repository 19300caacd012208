"""Models and loops from transformers and Lightning. The models are tiny, and built from a configuration."""

import functools
import runpy
import warnings

import pytest
import torch
from helpers import ROOT, planting, same

import esper_core as core
from esper_core import Op
from esper_harness.growth.host_calls import slots_of
from esper_harness.growth.identity_seeds import IDENTITY_BLUEPRINTS
from esper_harness.own_loop.grower import Grower
from esper_harness.own_loop.loading import load_grown

# One process imports them, since that takes long.
pytestmark = pytest.mark.xdist_group("other libraries")


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 16, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, pad_token_id=0))


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return BertForSequenceClassification(BertConfig(**sizes, intermediate_size=16, initializer_range=0.2))


def padded(build):
    ids = 1 + (torch.arange(15)[:, None] + torch.arange(8)) % 15
    mask = (torch.arange(8) < 4 + torch.arange(15)[:, None] % 5).long()
    labels = ids.masked_fill(mask == 0, -100) if build is gpt2 else ids[:, 0] % 2
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": labels}


def train(build, seeds, **options):
    """The host is frozen, so whatever is learned is in the seeds."""
    model, batch = build().requires_grad_(False).eval(), padded(build)
    grower = Grower(model, None, [batch], 3, seed_lr=0.02, **options)
    for epoch in range(3):
        if epoch < len(seeds):
            grower.act(planting(grower.state, epoch, seeds[epoch]))
        for _ in range(25):
            (loss := model(**batch).loss).backward()
            grower.step(loss)
        grower.end_epoch()
    return grower, batch


@pytest.mark.parametrize(("build", "blocks"), [(gpt2, "transformer.h"), (bert, "bert.encoder.layer")])
@pytest.mark.parametrize("table", [core.BLUEPRINTS, IDENTITY_BLUEPRINTS], ids=["released", "identity"])
def test_an_unwrapped_model_trains_with_padding_and_picked_slots_and_survives_save_pretrained(build, blocks, table):
    seeds = ["identity.bypass_mlp", "identity.mlp"] if table is IDENTITY_BLUEPRINTS else ["transformer.mlp_small"]
    grower, batch = train(build, seeds, blueprints=table)
    state, model = grower.state, grower.detach()
    assert [place.name for place in state.places] == [f"{blocks}.0", f"{blocks}.1"]
    logits, labels = model(**batch).logits, batch["labels"]
    logits, labels = (logits[:, :-1], labels[:, 1:]) if build is gpt2 else (logits, labels)
    assert state.val_accuracy == pytest.approx(100 * (logits.argmax(-1) == labels)[labels >= 0].float().mean().item())
    assert state.val_loss == pytest.approx(model(**batch).loss.item()) and state.val_loss < state.start_loss
    assert state.val_accuracy > 90 or table is core.BLUEPRINTS
    model.save_pretrained("saved")
    for saved in ("saved", "saved/model.safetensors")[: 2 if build is gpt2 else 1]:
        assert torch.equal(load_grown(saved, build()).eval()(**batch).logits, model(**batch).logits)


@pytest.mark.filterwarnings("ignore:a copy of this model")
def test_with_every_seed_on_offer_generation_is_the_same_with_the_cache_and_with_left_padding():
    first = train(gpt2, [], blueprints=IDENTITY_BLUEPRINTS)[0].state
    names = sorted({first.blueprints[action.blueprint].name for action in first.legal if action.op == Op.GERMINATE})
    assert len(names) == 5
    prompt, pad = torch.tensor([[3, 4, 5]]), torch.zeros(1, 2).long()
    for name in names:
        model = train(gpt2, [name], blueprints=IDENTITY_BLUEPRINTS)[0].detach()
        assert slots_of(model)
        generate = functools.partial(
            model.generate, min_new_tokens=4, max_new_tokens=4, output_logits=True, return_dict_in_generate=True
        )
        plain = generate(prompt, attention_mask=prompt > 0, use_cache=False).logits
        left = torch.cat([pad, prompt], 1)
        for other in (generate(prompt, attention_mask=prompt > 0), generate(left, attention_mask=left > 0)):
            torch.testing.assert_close(other.logits, plain, atol=1e-4, rtol=1e-4)


def test_the_released_attention_seed_warns_where_there_are_masks():
    with pytest.warns(UserWarning, match="masks or caches"):
        train(gpt2, ["transformer.attention"])


def test_the_trainer_example_grows_saves_and_reloads(capsys):
    runpy.run_path(str(ROOT / "examples/trainer_callback.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "After 16 of 16 epochs" in printed and "transformer.h.1 has identity.adapter" in printed
    assert printed.endswith("After 3 4 5 comes 6\n")


def test_the_lightning_example_grows_and_its_callback_resumes(capsys):
    import lightning

    warnings.simplefilter("ignore")
    example = runpy.run_path(str(ROOT / "examples/lightning_callback.py"), run_name="__main__")
    assert "layers.0 has identity.mlp" in capsys.readouterr().out
    data, results = torch.utils.data.DataLoader(example["table"](64), 16), []
    for resume in (None, "saved/epoch=1-step=8.ckpt"):
        torch.manual_seed(0)
        growth = example["GrowthCallback"](data, controller=example["Everywhere"]("identity.mlp"))
        saver = lightning.pytorch.callbacks.ModelCheckpoint("saved", save_top_k=-1)
        model = example["Regressor"]()
        lightning.Trainer(max_epochs=4, callbacks=[growth, saver], logger=False).fit(model, data, ckpt_path=resume)
        results.append(model.state_dict())
    assert same(*results) and len(results[0]) > 4
