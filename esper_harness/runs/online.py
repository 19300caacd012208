"""What surrounds a script's `train`, where that learns by playing: its shared flags, its start, and the evaluation."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from esper_core import Blueprints, Reward, RewardConfig, State, UserError
from esper_harness.base.checkpoint import load_checkpoint
from esper_harness.controllers.saved_agents import AgentController
from esper_harness.episodes.stream import Stream
from esper_harness.episodes.vector import GrowthEnvs, VectorEnv
from esper_harness.growth import seed_sets
from esper_harness.growth.features import Observe
from esper_harness.growth.seed_sets import learners_reward
from esper_harness.runs.command_line import experiment
from esper_harness.runs.evaluation import evaluate
from esper_harness.runs.recording import Recording, record
from esper_harness.runs.run import Run
from esper_harness.runs.run_folder import resumed_checkpoint
from esper_harness.runs.stream_runs import evaluate_on_stream, stream_experiment
from esper_harness.tasks.settings import STREAM, ZOO, ByEnv, Count, Share, StreamOrTask


@dataclass(slots=True)
class OnlineExperiment(StreamOrTask):
    eval_only: str | None = None
    """do not train: evaluate this checkpoint, run folder or shipped name, such as stream or general"""
    init_from: str | None = "auto"
    """start training from this controller. auto is zoo-clone on the zoo, and elsewhere None: random weights"""
    eval_sampled: bool = False
    """sample actions in evaluation and recording, instead of taking the likeliest"""
    group_size: ByEnv[Count] = None
    """environments that share a task, and are compared with each other. None is 8 on the stream, and 4 elsewhere"""
    gamma: Share = 1.0
    """the discount, also used by the reward's shaping"""
    rewards: RewardConfig = field(default_factory=RewardConfig)
    recorder: Recording = field(default_factory=Recording)

    free_flags = ("eval_sampled",)

    def beyond_the_stream(self) -> Iterator[str]:
        yield from StreamOrTask.beyond_the_stream(self)
        if self.recorder.record:
            yield "--record"
        if replace(self.rewards, reward_scale=RewardConfig().reward_scale) != RewardConfig():
            yield "--reward-mode"
        source = self.eval_only or (self.init_from != "auto" and not resumed_checkpoint(self) and self.init_from)
        if source and load_checkpoint(source, needs="agent")["seed_set"] != STREAM:
            yield f"{source}, a controller of other seeds"

    def resolve(self, own: str = "") -> None:
        StreamOrTask.resolve(self, own)
        if self.group_size is None:
            self.group_size = math.gcd(self.num_envs, 8 if self.env_id == STREAM else 4)
        if self.init_from == "auto":  # learning the zoo from random weights takes hours
            self.init_from = "zoo-clone" if self.env_id == ZOO and not (self.eval_only or self.make_task()) else None

    def check(self) -> None:
        StreamOrTask.check(self)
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
                raise UserError(f"{self.init_from} was made with --hidden-size {width}; use that, or --init-from None")


def train_and_evaluate(
    args: OnlineExperiment,
    script: str,
    build: Callable[..., Any],
    train: Callable[[Any, VectorEnv, Run], Any],
    observe: Observe,
    blueprints: Blueprints | None,
    reward: Reward | None,
    stream: type[Stream],
) -> None:
    """`build` is the script's `Agent`. With --eval-only, a saved one takes the place of the training."""
    if reward and args.rewards != RewardConfig():
        raise UserError("this script has its own reward, so --reward-mode and its amounts would have no effect")
    if stream is not Stream:
        if args.env_id not in (None, STREAM):
            raise UserError(f"this script has a Stream of its own, which --env-id {args.env_id} would leave unused")
        args.env_id = STREAM
    own = {"a reward": reward, "blueprints": blueprints, "an observe": observe is not seed_sets.observe}
    args.resolve(next((f"{what} of your own" for what, given in own.items() if given), ""))
    args.check()
    source = args.eval_only or (args.init_from and (resumed_checkpoint(args) or args.init_from))
    saved = AgentController(build, source, observe, args.eval_sampled) if source else None
    flat_line_until = args.total_timesteps if args.eval_only else 0

    def controller_for(envs: VectorEnv, run: Run) -> AgentController:
        if saved and args.eval_only:
            return saved
        return AgentController(build, train(args, envs, run).cpu(), observe, args.eval_sampled)

    if args.env_id == STREAM:
        envs = stream(args, args.group_size, args.rewards.reward_scale)
        if saved and args.eval_only:
            saved.agent_for(envs.spec, is_new_episode=True)  # it refuses other features before anything is written
        with stream_experiment(args, script, envs) as run:
            evaluate_on_stream(controller_for(envs, run), run, envs, flat_line_until)
        return

    def vet(state: State) -> None:
        if args.eval_only:
            AgentController(build, args.eval_only, observe).act([state], None)

    with experiment(args, script, blueprints, vet, saved.blueprint_table if saved else None) as (run, pool):
        reward = reward or learners_reward(args.rewards, args.gamma)
        controller = controller_for(GrowthEnvs(pool, args.seed, args.num_envs, args.group_size, observe, reward), run)
        record(controller, args.recorder, run, pool)
        evaluate(controller, run, pool, flat_line_until)
