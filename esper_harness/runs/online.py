"""What surrounds a script's `train`, where that learns by playing: its shared flags, its start, and the evaluation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from esper_core import Blueprints, Reward, RewardConfig, State, UserError
from esper_harness.base.checkpoint import load_checkpoint
from esper_harness.controllers.saved_agents import AgentController
from esper_harness.episodes.vector import GrowthEnvs, VectorEnv
from esper_harness.growth.features import Observe
from esper_harness.growth.seed_sets import learners_reward
from esper_harness.runs.command_line import experiment
from esper_harness.runs.evaluation import evaluate
from esper_harness.runs.recording import Recording, record
from esper_harness.runs.run import Run
from esper_harness.runs.run_folder import resumed_checkpoint
from esper_harness.tasks.settings import Count, Experiment, Share


@dataclass(slots=True)
class OnlineExperiment(Experiment):
    eval_only: str | None = None
    """do not train: evaluate this checkpoint, run folder or shipped name (general, zoo-clone, shapes, fashion-mnist)"""
    init_from: str | None = None
    """start training from this cloned, pretrained or earlier controller"""
    eval_sampled: bool = False
    """sample actions in evaluation and recording, instead of taking the likeliest"""
    total_timesteps: Count = 30_720
    """environment steps to train for; an episode takes --epochs of them"""
    group_size: Count = 4
    """environments that share a task, and whose advantages are centred together; 1 turns groups off"""
    gamma: Share = 1.0
    """the discount, also used by the reward's shaping"""
    rewards: RewardConfig = field(default_factory=RewardConfig)
    recorder: Recording = field(default_factory=Recording)

    free_flags = ("eval_sampled",)

    def check(self) -> None:
        Experiment.check(self)
        self.recorder.check(self)
        if self.eval_only and self.init_from:
            raise UserError("--eval-only does not train, so --init-from would have no effect")
        if self.eval_only and self.evaluation.eval_episodes == 0 and not self.recorder.record:
            raise UserError("--eval-only with --eval-episodes 0 and no --record leaves nothing to do")
        if not self.eval_only and self.num_envs % self.group_size:
            raise UserError(f"--num-envs ({self.num_envs}) must be a multiple of --group-size")
        if self.init_from and not resumed_checkpoint(self):
            width = load_checkpoint(self.init_from, needs="agent")["network"].get("hidden_size")
            if width != getattr(self, "hidden_size", width):
                raise UserError(f"{self.init_from} holds another network, made with --hidden-size {width}")


def train_and_evaluate(
    args: OnlineExperiment,
    script: str,
    build: Callable[..., Any],
    train: Callable[[Any, VectorEnv, Run], Any],
    observe: Observe,
    blueprints: Blueprints | None,
    reward: Reward | None,
) -> None:
    """`build` is the script's `Agent`. With --eval-only, a saved one takes the place of the training."""
    if reward and args.rewards != RewardConfig():
        raise UserError("this script has its own reward, so --reward-mode and its amounts would have no effect")
    source = args.eval_only or (args.init_from and (resumed_checkpoint(args) or args.init_from))
    saved = AgentController(build, source, observe, args.eval_sampled) if source else None

    def vet(state: State) -> None:
        if args.eval_only:
            AgentController(build, args.eval_only, observe).act([state], None)

    with experiment(args, script, blueprints, vet, saved.blueprint_table if saved else None) as (run, pool):
        if saved and args.eval_only:
            controller = saved
        else:
            reward = reward or learners_reward(args.rewards, args.gamma)
            agent = train(args, GrowthEnvs(pool, args.seed, args.num_envs, args.group_size, observe, reward), run)
            controller = AgentController(build, agent.cpu(), observe, args.eval_sampled)
        record(controller, args.recorder, run, pool)
        evaluate(controller, run, pool, flat_line_until=args.total_timesteps if args.eval_only else 0)
