"""Score by a cost of your own: here also the FLOPs of inference, for a model that must be quick once it is deployed.

python examples/custom_score.py --inference-rent 4
"""

import math
from dataclasses import dataclass

import ppo_lstm_factored as ppo
from esper_core import Prices, Usage
from esper_harness.runs import cli


@dataclass(frozen=True)
class DeploymentPrices(Prices):
    inference_rent: float = 4.0

    def charge(self, usage: Usage) -> float:
        doublings = math.log2(usage.inference_flops / usage.twin_inference_flops)
        return super().charge(usage) + self.inference_rent * doublings


@dataclass(slots=True)
class Args(ppo.Args):
    __doc__ = __doc__

    inference_rent: float = 4.0
    """points that each doubling of the inference FLOPs costs"""

    def make_prices(self) -> Prices:
        usual = ppo.Args.make_prices(self)
        return DeploymentPrices(usual.rent, usual.compute_rent, self.inference_rent)


def main(args: Args) -> None:
    ppo.main(args, script=__file__)


if __name__ == "__main__":
    cli(Args, main)
