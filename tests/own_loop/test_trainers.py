"""Under Trainer and Lightning, the grower goes by the user's own loss, batches and settings."""

import itertools
import math
import os
import warnings
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import same
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import esper_harness
from esper_core import UserError
from esper_harness import Everywhere, load_grown, save_seeds
from esper_harness.growth.host_calls import slots_of

pytestmark = [pytest.mark.xdist_group("other libraries"), pytest.mark.filterwarnings("ignore")]

X = torch.randn(128, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] * X[:, 1] > 0).long()  # no linear host can learn this
WEIGHTED = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]))
DATA = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]


def plan():
    return {"controller": Everywhere("identity.mlp"), "epochs": 4, "seed_lr": 0.02, "validation_samples": 128}


def layers(trains=False, width=16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), nn.Linear(width, 2)).requires_grad_(trains)


def accuracy(model):
    return (model.layers(X).argmax(1) == Y).float().mean().item()


class Classifier(nn.Module):
    def __init__(self, trains=False, width=16):
        super().__init__()
        self.layers = layers(trains, width)
        self.config = SimpleNamespace(problem_type=None)

    def forward(self, x, labels=None):
        logits = self.layers(x)
        return {"logits": logits} | ({} if labels is None else {"loss": F.cross_entropy(logits, labels)})


def make_trainer(model, kind=None, arguments=(), growth=(), **settings):
    from transformers import Trainer, TrainingArguments

    usual = {"max_steps": 48, "report_to": [], "disable_tqdm": True, "use_cpu": True, "save_strategy": "no"}
    usual |= {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 128}
    settings = TrainingArguments("run", **usual | settings)
    trainer = (kind or Trainer)(model, settings, train_dataset=DATA, eval_dataset=DATA, **dict(arguments))
    trainer.growth = esper_harness.GrowerCallback(trainer, **plan() | dict(growth))
    trainer.add_callback(trainer.growth)
    return trainer


@pytest.mark.parametrize("way", ["function", "override", "twice", "reference", "smoothing"])
def test_trainer_measures_the_loss_that_it_trains_on(way):
    from transformers import Trainer

    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            if way == "reference":
                with esper_harness.seeds_off(model):
                    model(inputs["x"])
            passes = [model(inputs["x"])["logits"] for _ in range(1 + (way == "twice"))]
            return sum(WEIGHTED(logits, labels) for logits in passes) / len(passes)

    def weighted(output, labels, num_items_in_batch):
        return WEIGHTED(output["logits"], labels) * len(labels) / num_items_in_batch

    options = {"function": {"arguments": {"compute_loss_func": weighted}}, "smoothing": {"label_smoothing_factor": 0.3}}
    model = Classifier()
    trainer = make_trainer(model, **options.get(way, {"kind": Own}))
    trainer.train()
    loss = nn.CrossEntropyLoss(label_smoothing=0.3) if way == "smoothing" else WEIGHTED
    state = trainer.growth.grower.state
    assert state.val_loss == pytest.approx(loss(model.layers(X), Y).item(), rel=0.1)  # it is a mean over batches
    assert state.val_accuracy == pytest.approx(100 * accuracy(model)) and state.val_accuracy > 80


def test_trainer_logs_the_growth_and_adds_little_to_the_checkpoint_of_a_model_that_trains():
    model = Classifier(trains=True, width=4096)
    growth = {"controller": Everywhere("identity.low_rank")}
    trainer = make_trainer(model, growth=growth, logging_steps=5, save_strategy="steps", save_steps=30)
    trainer.train()
    logged = [entry["growth/validation_loss"] for entry in trainer.state.log_history]
    assert len(set(logged)) == 5 and trainer.state.log_history[-1]["growth/seeds"] == 1
    assert not torch.load("run/checkpoint-30/grower.pt")["snapshot"]
    seeds = sum(p.nbytes for slot in slots_of(model) for p in slot.parameters())
    assert Path("run/checkpoint-30/grower.pt").stat().st_size < 3.5 * seeds


@pytest.mark.parametrize("trains", [True, False])
def test_an_interrupted_trainer_resumes_with_any_of_its_parts_made_anew_and_may_train_for_longer(trains):
    from transformers import TrainerCallback

    class CtrlC(TrainerCallback):
        def on_step_end(self, args, state, control, **more):
            if state.global_step == 26 and not interrupted:
                interrupted.append(True)
                raise KeyboardInterrupt

    saving, results = {"save_strategy": "steps", "save_steps": 20}, []
    for anew in ("all", "trainer", "callback", "nothing"):
        model, interrupted = Classifier(trains), []
        trainer = make_trainer(model, arguments={"callbacks": [CtrlC()]}, **saving)
        with suppress(KeyboardInterrupt):
            trainer.train()
        if anew in ("all", "trainer"):
            trainer = make_trainer(Classifier(trains) if anew == "all" else model, **saving)
        if anew == "callback":
            trainer.add_callback(esper_harness.GrowerCallback(trainer, **plan()))
        trainer.train("run/checkpoint-20")
        results.append(trainer.model.state_dict())
    assert all(same(results[0], other) for other in results[1:])
    longer = make_trainer(Classifier(trains), max_steps=96, **saving)
    longer.train("run/checkpoint-40")
    save_seeds(longer.model, "seeds.safetensors")
    assert longer.growth.grower.state.steps == 96 and accuracy(load_grown("seeds.safetensors", Classifier())) > 0.9


def test_a_run_of_few_steps_resumes_for_longer():
    make_trainer(Classifier(), growth={"epochs": None}, max_steps=10, save_strategy="steps", save_steps=10).train()
    longer = make_trainer(Classifier(), growth={"epochs": None})
    longer.train("run/checkpoint-10")
    assert longer.growth.grower.state.steps == 48 and accuracy(longer.model) > 0.85


def test_no_checkpoint_of_a_trainer_is_broken():
    model, passes = Classifier(trains=True), itertools.count(1)
    model.layers[1].weight.register_hook(lambda gradient: gradient * (math.nan if next(passes) == 30 else 1))
    make_trainer(model, save_strategy="steps", save_steps=30).train()
    resumed = make_trainer(Classifier(trains=True))
    resumed.train("run/checkpoint-30")
    assert resumed.growth.grower.state.rollbacks == 1 and accuracy(resumed.model) > 0.7


def test_each_trial_of_a_search_has_its_grower_in_its_own_checkpoints():
    settings = {"save_strategy": "steps", "save_steps": 4, "max_steps": 4, "save_only_model": True}
    trainer = make_trainer(None, arguments={"model_init": lambda: Classifier()}, **settings)
    for trial in ("first", "second"):
        trainer._get_output_dir = lambda trial, name=trial: f"run/{name}"
        trainer.train()
        assert Path("run", trial, "checkpoint-4/grower.pt").exists() and slots_of(trainer.model)


def make_module(trains=False, **methods):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = layers(trains)

        def training_step(self, batch, index):
            return WEIGHTED(self.layers(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    return type("Module", (Module,), methods)()


def fit(module, *callbacks, x=X, checkpoint=None, growth=(), **settings):
    import lightning

    loader = DataLoader(TensorDataset(x, Y), 32)
    grower = esper_harness.LightningGrower(DataLoader(TensorDataset(x, Y), 128), **plan() | dict(growth))
    usual = {"max_epochs": 12, "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    usual |= {"enable_model_summary": False, "limit_val_batches": 0, "accelerator": "cpu"}
    trainer = lightning.Trainer(callbacks=[grower, *callbacks], **usual | settings)
    trainer.fit(module, loader, ckpt_path=checkpoint)
    return trainer, grower.grower if hasattr(grower, "grower") else None


def logs_its_loss(self, batch):
    self.seen.append(batch)
    self.nested["all"].append(batch)
    self.mean.count += 1
    self.score.update(self.layers(batch[0]).argmax(1), batch[1])
    self.log_dict({"val/loss": WEIGHTED(self.layers(batch[0]), batch[1]), "val/aux_loss": torch.tensor(9.0)})


def logs_no_loss(self, batch, index):
    self.log("accuracy", found := torch.tensor(accuracy(self)))
    return found


@pytest.mark.parametrize("step", [None, logs_its_loss, logs_no_loss])
def test_lightning_measures_with_the_modules_own_hooks_and_step_and_leaves_no_trace(step):
    from lightning.pytorch.loggers import CSVLogger
    from torchmetrics.classification import BinaryAccuracy

    methods = {"on_before_batch_transfer": lambda self, batch, _: (batch[0] - 50, batch[1])}
    methods |= {"on_after_batch_transfer": lambda self, batch, _: (batch[0] / 9, batch[1])}
    module = make_module(**methods, **({"validation_step": step} if step else {}))
    module.seen, module.score = [], BinaryAccuracy()
    module.nested, module.mean = {"all": []}, SimpleNamespace(count=0)
    _, grower = fit(module, x=9 * X + 50, logger=CSVLogger(".", "log", 0))
    assert grower.state.val_loss == pytest.approx(WEIGHTED(module.layers(X), Y).item(), rel=0.1)
    assert grower.state.val_accuracy == pytest.approx(100 * accuracy(module)) and accuracy(module) > 0.85
    assert not (module.seen or module.nested["all"] or module.mean.count) and not module.score.tp + module.score.tn
    assert "growth/added_parameters" in Path("log/version_0/metrics.csv").read_text()


@pytest.mark.parametrize("checkpoints", [True, False])
def test_a_fit_that_ends_right_after_a_ruined_step_leaves_the_last_good_model(checkpoints):
    def ruin_and_stop(self, *arguments):
        if self.global_step == 40:
            self.layers[1].weight.data.fill_(math.nan)
            self.trainer.should_stop = True

    module = make_module(trains=True, on_train_batch_end=ruin_and_stop)
    trainer, _ = fit(module, enable_checkpointing=checkpoints)
    assert accuracy(module) > 0.7
    if checkpoints:
        assert accuracy(load_grown(trainer.checkpoint_callback.best_model_path, make_module())) == accuracy(module)
    module.layers[1].weight.data.fill_(math.nan)
    with pytest.raises(UserError, match="is NaN"):
        save_seeds(module, "seeds.safetensors")


def test_lightning_measures_under_its_autocast():
    module, kinds = make_module(), set()
    module.layers[1].register_forward_hook(lambda layer, args, output: kinds.add(output.dtype))
    fit(module, precision="bf16-mixed", growth={"loss_function": WEIGHTED}, max_epochs=1)
    assert kinds == {torch.bfloat16}


def test_a_fit_of_unknown_length_grows():
    def stop(self, *arguments):
        self.trainer.should_stop = self.global_step >= 60

    fit(module := make_module(on_train_batch_end=stop), max_epochs=-1)
    assert accuracy(module) > 0.85


@pytest.mark.parametrize("averaging", [None, "WeightAveraging", "StochasticWeightAveraging"])
def test_lightning_resumes_and_averages_with_the_seeds(averaging):
    import lightning.pytorch.callbacks as callbacks

    def run(**settings):
        options = {"swa_lrs": 0.01, "swa_epoch_start": 9, "device": "cpu"} if "Sto" in str(averaging) else {}
        more = [getattr(callbacks, averaging)(**options)] if averaging else []
        saver = callbacks.ModelCheckpoint("saved", "{epoch}", save_top_k=-1, enable_version_counter=False)
        module = make_module(trains=True)
        return module, *fit(module, *more, saver, enable_checkpointing=True, **settings)

    whole, trainer, grower = run()
    assert accuracy(whole) > 0.72 and same(run(checkpoint="saved/epoch=4.ckpt")[0].state_dict(), whole.state_dict())
    if not averaging:
        grower.detach()
        trainer.save_checkpoint("last.ckpt")
        assert same(run(checkpoint="last.ckpt")[0].state_dict(), whole.state_dict())  # with no step left
        longer = run(checkpoint="last.ckpt", max_epochs=16)[0]
        ours, theirs = (slots_of(module)[0].seed.out.weight for module in (longer, whole))
        assert accuracy(longer) > 0.9 and 0 < (ours - theirs).norm() < 0.5 * theirs.norm()


@pytest.mark.parametrize("toggles", [True, False])
def test_with_two_optimisers_seeds_learn_only_from_the_loss_of_their_own(toggles):
    def training_step(self, batch, index):
        for optimizer, sign in zip(self.optimizers(), (-5, 1), strict=True):
            if toggles:
                self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(sign * WEIGHTED(self(batch[0]), batch[1]) + self.critic.bias.square().sum())
            optimizer.step()
            if toggles:
                self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.AdamW(part.parameters(), 0.01) for part in (self.critic, self.layers)]

    methods = {"training_step": training_step, "configure_optimizers": configure_optimizers}
    module = make_module(trains=True, forward=lambda self, x: self.layers(x), **methods)
    module.critic, module.automatic_optimization = nn.Linear(1, 1), False
    fit(module)
    assert accuracy(module) > 0.85


def test_a_strategy_that_would_hand_the_module_back_without_seeds_is_refused():
    import lightning

    trainer = lightning.Trainer(strategy="ddp_spawn", devices=2, accelerator="cpu", logger=False)
    with pytest.raises(UserError, match="ddp_spawn"):
        esper_harness.LightningGrower([(X, Y)]).setup(trainer, make_module(), "fit")


def merged_under_both(trainer_settings, lightning_settings):
    models = [Classifier(), make_module()]
    for model in models:
        model.layers = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))
        model.requires_grad_(False)
    growth = {"controller": Everywhere("identity.lora", at_once=True), "seed_lr": 0.02}
    make_trainer(models[0], growth=growth, **trainer_settings).train()
    fit(models[1], growth=growth, max_epochs=24, **lightning_settings)
    return [esper_harness.merge_seeds(model) for model in models]


def test_seeds_that_merge_learn_under_both_in_bf16():
    for model in merged_under_both({"bf16": True}, {"precision": "bf16-mixed"}):
        assert accuracy(model) > 0.85 and not slots_of(model)


def rank(me):
    warnings.simplefilter("ignore")
    os.environ.update(RANK=str(me), LOCAL_RANK=str(me), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", GROUP_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", GLOO_SOCKET_IFNAME="lo", TORCHELASTIC_RUN_ID="test")
    dist.init_process_group("gloo", f"file://{Path('store').resolve()}", rank=me, world_size=2)
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    models = [Classifier(), make_module()]
    loss = {"compute_loss_func": lambda output, labels, num_items_in_batch: WEIGHTED(output["logits"], labels)}
    make_trainer(models[0], arguments=loss, ddp_backend="gloo").train()
    fit(models[1], strategy="ddp", devices=2, max_epochs=24)
    models += merged_under_both({"ddp_backend": "gloo"}, {"strategy": "ddp", "devices": 2})
    torch.save([(model.state_dict(), accuracy(model)) for model in models], f"{me}.pt")


def test_a_wholly_frozen_model_ends_with_the_same_seeds_on_two_ranks():
    assert esper_harness.GrowerCallback and esper_harness.LightningGrower  # imported once, for both
    torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
    for (first, reached), (second, _) in zip(torch.load("0.pt"), torch.load("1.pt"), strict=True):
        assert same(first, second) and reached > 0.85
