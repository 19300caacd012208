"""Models and loops from transformers and Lightning. The models are tiny, and built from a configuration."""

import copy
import functools
import runpy
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import ROOT, planting, same

import esper_core as core
from esper_core import Op, UserError
from esper_harness import Everywhere, Grower, load_grown, save_seeds, seeds_off
from esper_harness.growth.host_calls import slots_of
from esper_harness.growth.seed_sets import IDENTITY_BLUEPRINTS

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
    for grown in (model, copy.deepcopy(model), load_grown("saved", build())):
        grown.save_pretrained("saved", max_shard_size="8KB")
        with pytest.raises(ValueError, match=r"has seeds.*load_grown"):
            type(model).from_pretrained("saved")
    with pytest.raises(core.UserError, match="several models"):
        load_grown("saved", build())
    Path("saved/model.safetensors").rename("saved/model-old.safetensors")
    assert torch.equal(load_grown("saved", build()).eval()(**batch).logits, model(**batch).logits)


def test_with_every_seed_on_offer_generation_is_the_same_with_the_cache_and_with_left_padding():
    first = Grower(frozen_gpt2(), None, [padded(gpt2)], 3, blueprints=IDENTITY_BLUEPRINTS).state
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


def test_a_blended_seed_that_mixes_tokens_is_not_offered_where_there_are_masks():
    state = Grower(gpt2().requires_grad_(False), None, [padded(gpt2)], 3).state
    offered = {state.blueprints[action.blueprint].name for action in state.legal if action.op == Op.GERMINATE}
    assert "transformer.mlp" in offered and "transformer.attention" not in offered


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
        growth = example["LightningGrower"](data, controller=example["Everywhere"]("identity.mlp"))
        saver = lightning.pytorch.callbacks.ModelCheckpoint("saved", save_top_k=-1)
        model = example["Regressor"]()
        lightning.Trainer(max_epochs=4, callbacks=[growth, saver], logger=False).fit(model, data, ckpt_path=resume)
        results.append(model.state_dict())
    assert same(*results) and len(results[0]) > 4


def frozen_gpt2():
    torch.manual_seed(0)
    return gpt2().requires_grad_(False)


def with_lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(frozen_gpt2(), config)


def logits(model):
    return model.eval()(input_ids=padded(gpt2)["input_ids"]).logits


def test_a_peft_model_grows_on_its_own_loss_and_keeps_its_seeds_through_a_merge():
    model, batch = with_lora().eval(), padded(gpt2)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    plan = Everywhere("identity.bypass_low_rank", at_once=True)
    grower = Grower(model, optimizer, [batch], 4, plan, steps=24)
    for _ in range(24):
        (loss := model(**batch).loss).backward()
        grower.step(loss)
        optimizer.step()
        optimizer.zero_grad()
    grown = logits(grower.detach())
    assert grower.state.val_loss == pytest.approx(model(**batch).loss.item(), rel=1e-4) and len(slots_of(model)) == 4
    model.save_pretrained("adapter", state_dict=model.state_dict(), save_embedding_layers=False)
    save_seeds(model, "seeds.safetensors")
    import peft

    def with_adapter():
        return peft.PeftModel.from_pretrained(frozen_gpt2(), "adapter")

    assert not any("seed" in name for name in safetensors.torch.load_file("adapter/adapter_model.safetensors"))
    again = [load_grown(saved, with_adapter()) for saved in ("adapter", "seeds.safetensors")]
    for other in (model, copy.deepcopy(model), *again):
        with other.disable_adapter():
            assert torch.equal(logits(other), logits(frozen_gpt2()))
    with seeds_off(model):
        assert torch.equal(logits(model), logits(with_adapter()))
    ids = batch["input_ids"][:2]
    assert torch.equal(model(ids, adapter_names=["__base__"] * 2).logits, frozen_gpt2().eval()(ids).logits)
    with pytest.raises(UserError, match="whole batch"):
        model(ids, adapter_names=["__base__", "default"])
    merged = model.merge_and_unload()
    merged.save_pretrained("merged")
    save_seeds(merged, "merged.safetensors")
    others = *again, merged, load_grown("merged", gpt2()), load_grown("merged.safetensors", frozen_gpt2())
    for other in others:
        torch.testing.assert_close(logits(other), grown, atol=1e-4, rtol=1e-4)
    further = Grower(merged.requires_grad_(False), None, [batch], 2, plan)
    assert further.state.val_loss == pytest.approx(grower.state.val_loss, rel=1e-3)


def test_a_grown_model_keeps_its_seeds_when_peft_wraps_their_modules_and_its_backbone_saves_them():
    import peft

    grower, _ = train(
        gpt2, ["identity.bypass_low_rank"], blueprints=IDENTITY_BLUEPRINTS, slots=["transformer.h.0.ln_1"]
    )
    model = grower.detach()
    grown, ids = logits(model), padded(gpt2)["input_ids"]
    with seeds_off(model):
        bare = logits(model)
    model.transformer.save_pretrained("backbone")
    backbone = load_grown("backbone", gpt2().transformer).eval()
    assert torch.equal(backbone(ids)[0], model.transformer(ids)[0]) and slots_of(backbone)
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, modules_to_save=["ln_1"])
    wrapped = peft.get_peft_model(model, config)
    with wrapped.disable_adapter():
        assert torch.equal(logits(wrapped), bare)
    assert torch.equal(logits(wrapped), grown)
    assert torch.equal(logits(load_grown(wrapped.merge_and_unload().state_dict(), gpt2())), grown)


def test_the_best_checkpoint_of_a_peft_model_brings_its_own_seeds():
    from transformers import Trainer, TrainingArguments

    from esper_harness import GrowerCallback

    batch = padded(gpt2)
    data = [{name: column[i] for name, column in batch.items()} for i in range(15)]
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    saving = {"save_only_model": True, "eval_strategy": "steps", "eval_steps": 8, "save_steps": 8}
    options = {"label_names": ["labels"], "remove_unused_columns": False, "disable_tqdm": True} | best | saving
    trainer = Trainer(with_lora(), TrainingArguments("run", max_steps=24, report_to=[], **options), None, data, data)
    trainer.add_callback(GrowerCallback(trainer, controller=Everywhere("identity.mlp", at_once=True)))
    trainer.train()
    assert trainer.state.best_global_step == 8 and slots_of(trainer.model)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric)


def test_a_model_with_other_labels_and_no_logits_is_measured_by_sample():
    from transformers import BertForQuestionAnswering

    model = BertForQuestionAnswering(bert().config).requires_grad_(False).eval()
    data = {"input_ids": torch.randint(16, (18, 8)), "start_positions": torch.randint(8, (18,))}
    data["end_positions"] = data["start_positions"]
    batches = [{name: column[rows] for name, column in data.items()} for rows in (slice(16), slice(16, 18))]
    state = Grower(model, None, batches, 2, metric=lambda output, y: y["start_positions"].float().mean()).state
    assert state.val_loss == pytest.approx(model(**data).loss.item()) and state.validation_labels == 18
    assert state.val_accuracy == pytest.approx(data["start_positions"].float().mean().item())


@pytest.mark.parametrize("build", [frozen_gpt2, with_lora])
def test_a_trainer_resumes_its_growth_from_a_checkpoint_anywhere(build):
    from transformers import Trainer, TrainingArguments

    from esper_harness import GrowerCallback

    batch = padded(gpt2)
    data = [{name: column[i] for name, column in batch.items()} for i in range(15)]

    def trained(folder, resume=None):
        options = {"max_steps": 24, "save_steps": 10, "gradient_accumulation_steps": 2, "disable_tqdm": True}
        settings = TrainingArguments(
            folder, report_to=[], label_names=["labels"], remove_unused_columns=False, **options
        )
        trainer = Trainer(build(), settings, train_dataset=data, eval_dataset=data)
        growth = GrowerCallback(trainer, controller=Everywhere("identity.bypass_low_rank", at_once=True))
        trainer.add_callback(growth)
        trainer.train(resume)
        return logits(trainer.model), growth.grower.events

    whole, events = trained("first")
    resumed, resumed_events = trained("second", "first/checkpoint-10")
    assert torch.equal(whole, resumed) and events == resumed_events and not torch.equal(whole, logits(build()))
    Path("first/checkpoint-20/grower.pt").unlink()
    with pytest.raises(core.UserError, match=r"has no grower\.pt"):
        trained("third", "first/checkpoint-20")


def test_lightning_finds_a_rate_trains_in_true_bf16_and_its_checkpoint_loads_onto_a_bare_module():
    import lightning

    from esper_harness import LightningGrower

    class Regressor(runpy.run_path(str(ROOT / "examples/lightning_callback.py"))["Regressor"]):
        lr = 0.01

        def predict_step(self, batch):
            return self(batch[0])

    warnings.simplefilter("ignore")
    x = torch.randn(64, 4)
    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, :1] * x[:, 1:2]), 16)
    growth, model = LightningGrower(data, controller=Everywhere("identity.mlp"), seed_lr=0.02), Regressor()
    trainer = lightning.Trainer(max_epochs=8, callbacks=[growth], logger=False, precision="bf16-true")
    lightning.pytorch.tuner.Tuner(trainer).lr_find(model, data, num_training=4, update_attr=False)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    assert growth.grower.state.done and growth.grower.state.val_accuracy > 40
    expected = model(x.bfloat16())
    assert torch.equal(load_grown("model.ckpt", Regressor().bfloat16())(x.bfloat16()), expected)
    predicted = torch.cat(trainer.predict(Regressor(), data, ckpt_path="model.ckpt"))
    torch.testing.assert_close(predicted, expected, atol=0.05, rtol=0.05)  # Lightning casts the seeds too


def test_a_model_of_the_hubs_mixin_never_comes_back_without_its_seeds():
    from huggingface_hub import PyTorchModelHubMixin

    class Net(torch.nn.Module, PyTorchModelHubMixin):
        def __init__(self):
            super().__init__()
            self.body, self.head = torch.nn.Linear(4, 8), torch.nn.Linear(8, 2)

        def forward(self, x):
            return self.head(self.body(x))

    model, x = Net().requires_grad_(False), torch.randn(16, 4)
    grower = Grower(model, None, [(x, torch.arange(16) % 2)], 2, Everywhere("identity.mlp"), steps=4)
    for _ in range(4):
        (loss := model(x).square().mean()).backward()
        grower.step(loss)
    grower.detach().save_pretrained("saved")
    with pytest.raises(FileNotFoundError):
        Net.from_pretrained("saved")
    assert torch.equal(load_grown("saved", Net())(x), model(x))


@pytest.mark.parametrize("layers", [(1, 1), (1, 3), (3, 2)])
def test_an_encoder_and_a_decoder_both_get_slots(layers):
    from transformers import BartConfig, BartForConditionalGeneration

    sizes = {f"{half}_{name}": 2 for half in ("encoder", "decoder") for name in ("attention_heads", "ffn_dim")}
    config = BartConfig(vocab_size=16, d_model=8, encoder_layers=layers[0], decoder_layers=layers[1], **sizes)
    batch = {"input_ids": torch.randint(3, 16, (4, 7)), "labels": torch.randint(3, 16, (4, 5))}
    model = BartForConditionalGeneration(config).requires_grad_(False)
    names = [place.name for place in Grower(model, None, [batch], 4, Everywhere()).state.places]
    assert tuple(sum(f".{half}.layers." in name for name in names) for half in ("encoder", "decoder")) == layers


def test_the_file_of_seeds_has_a_new_head_that_was_left_frozen():
    bert().bert.save_pretrained("backbone")

    def with_new_head():
        return type(bert()).from_pretrained("backbone")

    grower, batch = train(with_new_head, ["identity.mlp"], blueprints=IDENTITY_BLUEPRINTS)
    save_seeds(model := grower.detach(), "seeds.safetensors")
    assert torch.equal(load_grown("seeds.safetensors", with_new_head())(**batch).logits, model(**batch).logits)
    assert safetensors.torch.load_file("seeds.safetensors").keys() & bert().state_dict().keys() == {
        "classifier.weight",
        "classifier.bias",
    }
