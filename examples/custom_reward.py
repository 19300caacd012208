"""Pay for accuracy, and charge for each seed instead of for its size. It takes PPO's flags, but not the reward's.

python examples/custom_reward.py
"""

import ppo_lstm_factored as ppo
from esper_core import Action, Op, State
from esper_harness.runs import cli


def reward(before: State, action: Action, after: State) -> dict[str, float]:
    """Each component appears in TensorBoard as reward/NAME. Keep an episode's total near 1."""
    return {
        "accuracy": (after.val_accuracy - before.val_accuracy) / 10,
        "planting": -0.1 if action.op == Op.GERMINATE else 0.0,
    }


def main(args: ppo.Args) -> None:
    ppo.main(args, reward=reward, script=__file__)


if __name__ == "__main__":
    cli(ppo.Args, main)
