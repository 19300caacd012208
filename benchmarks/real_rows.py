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

LORAS = ("LoRA", "LoRA with the seeds' rates")


class Row:
    """Classes of images, unless a subclass says otherwise. Torch's random stream draws the weights and the samples."""

    metric = "accuracy"
    digits = 1
    steps, batch_size, held_out = 1024, 64, 5000
    images: int | None = None  # to train on; None is all
    width = 0  # where it can be widened
    peers: tuple[str, ...] = ()
    plan = ""  # the blueprint that the fixed plan plants in all slots at once, on a frozen model
    side, channels = 32, 3
    lora_rates = (1e-3, 3e-3, 1e-2)
    tunes_body = False  # whether its frozen part trains too, at a rate of its own

    def __init__(self, source: str, path: Path | None) -> None:
        file = prepare_data(source, path, ImageOptions(self.side, self.channels), 0)
        self.data = Data(file, torch.device("cpu"))
        self.fingerprint = self.data.fingerprint

    def model(self, width: int) -> nn.Module:
        raise NotImplementedError

    def lora(self, model: nn.Module) -> dict[str, Any]:
        """Options for peft."""
        return {"target_modules": [name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d)]}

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
    peers: tuple[str, ...] = (*LORAS, "full fine-tuning")
    plan = "identity.bypass_low_rank_conv"

    def model(self, width: int) -> nn.Module:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(self.data.classes))
        model.requires_grad_(False).eval().fc.requires_grad_(True)
        return model


class TunedResNet(FrozenResNet):
    tunes_body = True
    peers = ()
    plan = ""


class FrozenVit(Row):
    """An ImageNet ViT-B/16 with a new head, on nine patches. Its position embeddings are resized to those."""

    steps, batch_size, images = 128, 16, 1024
    side = 48
    held_out = 768
    lora_rates = (3e-4, 1e-3, 3e-3)  # higher ones ruin it
    peers = LORAS
    plan = "identity.bypass_low_rank"

    def model(self, width: int) -> nn.Module:
        head = {"num_labels": len(self.data.classes), "ignore_mismatched_sizes": True}
        model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224", **head)
        model.requires_grad_(False).eval().classifier.requires_grad_(True)
        return AnySize(model).eval()

    def lora(self, model: nn.Module) -> dict[str, Any]:
        return {"target_modules": ["q_proj", "v_proj"]}


class AnySize(nn.Module):
    def __init__(self, vit: nn.Module) -> None:
        super().__init__()
        self.vit = vit

    def forward(self, pixels: Tensor) -> Tensor:
        return self.vit(pixels, interpolate_pos_encoding=True).logits


class PixelMlp(Row):
    width = 32
    side = 28
    channels = 1
    peers = ("widened", "gromo")

    def model(self, width: int) -> nn.Module:
        return mlp(self.side**2, width, len(self.data.classes))


class Cnn(Row):
    steps = 512
    width = 16
    peers = ("widened", "trained longer")

    def model(self, width: int) -> nn.Module:
        blocks = [
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))
            for inputs, outputs in itertools.pairwise((self.channels, width, 2 * width, 4 * width))
        ]
        head = nn.Linear(4 * width * (self.side // 8) ** 2, len(self.data.classes))
        return nn.Sequential(*blocks, nn.Flatten(), head)


class Diabetes(Row):
    """442 patients, in fixed splits of 60%, 20% and 20%."""

    metric = "100 x R squared"
    steps = 128
    batch_size = 32
    width = 32
    peers = ("widened", "trained longer")

    def __init__(self) -> None:
        table = torch.column_stack(tuple(map(torch.tensor, sklearn.datasets.load_diabetes(return_X_y=True))))
        table = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(0))].float()
        training, *others = table.tensor_split([len(table) * 3 // 5, len(table) * 4 // 5])
        scaled = [(part - training.mean(0)) / training.std(0) for part in (training, *others)]
        self.fingerprint = digest(table.tolist())
        self.tables = dict(zip(("train", "val", "test"), scaled, strict=True))

    def model(self, width: int) -> nn.Module:
        return mlp(self.tables["train"].shape[1] - 1, width, 1)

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


class DistilGpt2(Row):
    """Wholly frozen, on windows of 32 tokens."""

    metric = "negative loss"
    digits = 3
    steps = 64
    batch_size = 4
    held_out = 128
    peers = LORAS
    plan = "identity.bypass_low_rank"

    def __init__(self, text: Path) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        windows = torch.tensor(tokenizer(text.read_text("utf-8-sig"), verbose=False)["input_ids"]).unfold(0, 32, 32)
        parts = windows.tensor_split([len(windows) * 18 // 20, len(windows) * 19 // 20])
        self.fingerprint = digest(windows.tolist())
        self.windows = dict(zip(("train", "val", "test"), parts, strict=True))

    def model(self, width: int) -> nn.Module:
        return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").requires_grad_(False).eval()

    def lora(self, model: nn.Module) -> dict[str, Any]:
        return {"target_modules": ["c_attn"], "fan_in_fan_out": True}  # peft's own choice for GPT-2

    def batches(self, split: str, count: int) -> list[Batch]:
        return [{"input_ids": x, "labels": x} for x in passes(self.windows[split], count).split(self.batch_size)]

    def held_out_batches(self, split: str) -> list[Batch]:
        return self.batches(split, self.held_out)

    def training_batches(self, steps: int) -> Any:
        return self.batches("train", steps * self.batch_size)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(**batch).loss

    def measure(self, model: nn.Module, batches: Sequence[Batch]) -> float:
        return -fmean(self.loss(model, batch).item() for batch in batches)
