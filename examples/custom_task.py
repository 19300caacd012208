"""Train the controller on a task of your own: here a regression, with its own loss and host step.

python examples/custom_task.py
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ppo_lstm_factored as ppo
from esper_core import Batch
from esper_harness.growth import IDENTITY_BLUEPRINTS
from esper_harness.runs import cli
from esper_harness.tasks import Environment, Task


@dataclass
class Waves(Task):
    """A narrow MLP fits a wave. Each task number has its own wave, from nearly straight to very bent."""

    noise: float = 0.1
    blueprints = IDENTITY_BLUEPRINTS

    def build_host(self, number: int) -> nn.Module:
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))

    def batches(self, number: int, split: str) -> Iterator[Batch]:
        wave = torch.Generator().manual_seed(number)  # the same for every split; the samples differ
        direction = 1.5 * torch.rand((), generator=wave) * torch.randn(4, 1, generator=wave)
        x = torch.randn(64 if split == "train" else 512, 4)
        yield x, (x @ direction).sin() + self.noise * torch.randn(len(x), 1)

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        return F.huber_loss(output, labels)

    def train_step(self, env: Environment, batch: Batch) -> None:
        env.optimizer.param_groups[0]["lr"] = 0.02 * (1 - env.progress)
        env.backward(env.loss(batch))
        nn.utils.clip_grad_value_(env.host.parameters(), 1.0)
        env.update()


@dataclass(slots=True)
class Args(ppo.Args):
    __doc__ = __doc__

    noise: float = 0.1
    """the standard deviation of the noise on the targets"""

    def make_task(self) -> Task:
        return Waves(self.noise)


def main(args: Args) -> None:
    ppo.main(args, script=__file__)


if __name__ == "__main__":
    cli(Args, main)
