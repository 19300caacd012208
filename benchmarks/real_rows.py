"""The models and data of `real_models.py`. No controller has trained on any of them."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import sklearn.datasets
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from esper_core import Batch
from esper_harness.base.files import digest
from esper_harness.tasks.data.dataset import Data, prepare_data
from esper_harness.tasks.data.readers import ImageOptions


class Row:
    """Classes of images, unless a subclass says otherwise. Torch's random stream draws the weights and the samples."""

    metric = "accuracy"
    digits = 1
    steps, batch_size, held_out = 1024, 64, 5000
    images: int | None = None  # to train on; None is all
    side, channels = 32, 3
    is_adapted = False  # whether its body stays frozen, so that it is compared with LoRA
    tunes_body = False  # whether its frozen part trains too, at a rate of its own

    def __init__(self, source: str, path: Path | None) -> None:
        file = prepare_data(source, path, ImageOptions(self.side, self.channels), 0)
        self.data = Data(file, torch.device("cpu"))
        self.fingerprint = self.data.fingerprint

    def model(self) -> nn.Module:
        raise NotImplementedError

    def held_out_batches(self, split: str) -> list[Batch]:
        chosen = torch.randperm(self.data.count(split))[: self.held_out]
        return list(self.data.batches(split, chosen, 128, channels_last=False))

    def training_batches(self, steps: int) -> Any:
        order = passes(torch.randperm(self.data.count("train"))[: self.images], steps * self.batch_size)
        return self.data.batches("train", order, self.batch_size, channels_last=False)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(model(batch[0]), batch[1])

    def measure(self, model: nn.Module, batches: Sequence[Batch]) -> float:
        """Higher is better."""
        return 100 * torch.cat([model(x).argmax(1) == y for x, y in batches]).float().mean().item()


def passes(samples: Tensor, count: int) -> Tensor:
    """`count` of them, in shuffled passes."""
    return torch.cat([samples[torch.randperm(len(samples))] for _ in range(-(-count // len(samples)))])[:count]


def mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, outputs))


class FrozenResNet(Row):
    """An ImageNet ResNet-18 with a new head. It stays in eval mode, since batch statistics ruin it at this size."""

    steps, batch_size, images = 128, 32, 1024
    is_adapted = True

    def model(self) -> nn.Module:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(self.data.classes))
        model.requires_grad_(False).eval().fc.requires_grad_(True)
        return model


class TunedResNet(FrozenResNet):
    tunes_body = True
    is_adapted = False


class FrozenVit(Row):
    """An ImageNet ViT-B/16 with a new head, on nine patches. Its position embeddings are resized to those."""

    steps, batch_size, images = 128, 16, 1024
    side = 48
    held_out = 768
    is_adapted = True

    def model(self) -> nn.Module:
        head = {"num_labels": len(self.data.classes), "ignore_mismatched_sizes": True}
        model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224", **head)
        model.requires_grad_(False).eval().classifier.requires_grad_(True)
        return AnySize(model).eval()


class AnySize(nn.Module):
    def __init__(self, vit: nn.Module) -> None:
        super().__init__()
        self.vit = vit

    def forward(self, pixels: Tensor) -> Tensor:
        return self.vit(pixels, interpolate_pos_encoding=True).logits


class PixelMlp(Row):
    side, channels = 28, 1

    def model(self) -> nn.Module:
        return mlp(self.side**2, 32, len(self.data.classes))


class Cnn(Row):
    steps = 512

    def model(self) -> nn.Module:
        blocks = [
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))
            for inputs, outputs in itertools.pairwise((self.channels, 16, 32, 64))
        ]
        head = nn.Linear(64 * (self.side // 8) ** 2, len(self.data.classes))
        return nn.Sequential(*blocks, nn.Flatten(), head)


class Diabetes(Row):
    """442 patients, in fixed splits of 60%, 20% and 20%."""

    metric = "100 x R squared"
    steps = 128
    batch_size = 32

    def __init__(self) -> None:
        table = torch.column_stack(tuple(map(torch.tensor, sklearn.datasets.load_diabetes(return_X_y=True))))
        table = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(0))].float()
        training, *others = table.tensor_split([len(table) * 3 // 5, len(table) * 4 // 5])
        scaled = [(part - training.mean(0)) / training.std(0) for part in (training, *others)]
        self.fingerprint = digest(table.tolist())
        self.tables = dict(zip(("train", "val", "test"), scaled, strict=True))

    def model(self) -> nn.Module:
        return mlp(self.tables["train"].shape[1] - 1, 32, 1)

    def held_out_batches(self, split: str) -> list[Batch]:
        return [(self.tables[split][:, :-1], self.tables[split][:, -1:])]

    def training_batches(self, steps: int) -> Any:
        rows = passes(self.tables["train"], steps * self.batch_size)
        return [(batch[:, :-1], batch[:, -1:]) for batch in rows.split(self.batch_size)]

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.mse_loss(model(batch[0]), batch[1])

    def measure(self, model: nn.Module, batches: Sequence[Batch]) -> float:
        (batch,) = batches
        return 100 * (1 - self.loss(model, batch) / batch[1].var(correction=0)).item()


class LanguageModel(Row):
    """Wholly frozen, on windows of 32 tokens."""

    metric = "negative loss"
    digits = 3
    steps, batch_size, held_out = 64, 4, 128
    is_adapted = True

    def __init__(self, name: str, text: Path) -> None:
        self.name = name
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        windows = torch.tensor(tokenizer(text.read_text("utf-8-sig"), verbose=False)["input_ids"]).unfold(0, 32, 32)
        self.fingerprint = digest(windows.tolist())
        self.splits = in_splits(windows, 0.05)

    def model(self) -> nn.Module:
        model = transformers.AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32)
        return model.requires_grad_(False).eval()

    def batch(self, rows: Tensor) -> Batch:
        return {"input_ids": rows, "labels": rows}

    def held_out_batches(self, split: str) -> list[Batch]:
        return list(map(self.batch, passes(self.splits[split], self.held_out).split(self.batch_size)))

    def training_batches(self, steps: int) -> Any:
        return list(map(self.batch, passes(self.splits["train"], steps * self.batch_size).split(self.batch_size)))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(**batch).loss

    def measure(self, model: nn.Module, batches: Sequence[Batch]) -> float:
        return -fmean(self.loss(model, batch).item() for batch in batches)


def in_splits(rows: Tensor, held_out_share: float) -> dict[str, Tensor]:
    parts = rows.tensor_split([int(len(rows) * (1 - n * held_out_share)) for n in (2, 1)])
    return dict(zip(("train", "val", "test"), parts, strict=True))


class TextEncoder(LanguageModel):
    """It tells, with a new head, from which quarter of the plays a speech is. It gets up to 16 tokens, and no name."""

    metric = "accuracy"
    digits = 1
    steps, batch_size, held_out = 96, 16, 1024

    def __init__(self, name: str, text: Path) -> None:
        self.name = name
        speeches = [speech.partition("\n")[2] for speech in text.read_text("utf-8-sig").split("\n\n")]
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokens = torch.tensor(tokenizer(speeches, padding=True, truncation=True, max_length=16)["input_ids"])
        rows = torch.column_stack([tokens, 4 * torch.arange(len(tokens)) // len(tokens)])
        self.fingerprint = digest(rows.tolist())
        self.splits = in_splits(rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))], 0.15)

    def model(self) -> nn.Module:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(self.name, num_labels=4)
        model.base_model.requires_grad_(False)
        return model.eval()

    def batch(self, rows: Tensor) -> Batch:
        return {"input_ids": rows[:, :-1], "attention_mask": rows[:, :-1] > 0, "labels": rows[:, -1]}

    def measure(self, model: nn.Module, batches: Sequence[Batch]) -> float:
        return 100 * torch.cat([model(**it).logits.argmax(1) == it["labels"] for it in batches]).float().mean().item()
