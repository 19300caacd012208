"""Growth as a Gymnasium environment, for other RL libraries. It needs the `gym` extra."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import esper_core as core
from esper_core import BLENDS, WAIT, Action, Op, State
from esper_harness.controllers.encoding import encode, growth_spec
from esper_harness.growth import seed_sets
from esper_harness.growth.features import Observe
from esper_harness.growth.seed_sets import learners_reward
from esper_harness.runs.prepare import prepare
from esper_harness.tasks.environment import Environment
from esper_harness.tasks.settings import Experiment
from esper_harness.tasks.task import task_id

try:
    import gymnasium
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("esper_harness.runs.gym needs Gymnasium: pip install gymnasium") from error


Observation = NDArray[np.float32]


class GrowthEnv(gymnasium.Env[Observation, int]):
    """One discrete action for each entry of `actions`. An illegal one becomes WAIT, with `info["illegal_action"]`.

    Each reset draws a training task; `options={"task": n}` picks one. `state` is the latest `State`.
    """

    def __init__(
        self,
        args: Experiment | None = None,
        observe: Observe = seed_sets.observe,
        reward: core.Reward | None = None,
        blueprints: core.Blueprints | None = None,
    ) -> None:
        args = args or Experiment()
        args.resolve("a Gymnasium environment")
        args.check()
        setup = prepare(args, blueprints)
        self.env = Environment(setup)
        self.slots = len(setup.slots)  # in the zoo, the most that a host has
        self.observe = observe
        self.reward = reward or learners_reward(core.RewardConfig(), gamma=1.0)
        self.state: State = self.env.reset(task_id("train", 0, 0))
        self.layout = growth_spec(self.state, observe)
        slots, offered = range(self.slots), range(len(self.state.blueprints))
        self.actions = (
            WAIT,
            *(Action(Op.GERMINATE, s, b, blend) for s in slots for b in offered for blend in range(len(BLENDS))),
            *(Action(op, slot) for op in (Op.CULL, Op.FOSSILIZE) for slot in slots),
        )
        self.action_space = gymnasium.spaces.Discrete(len(self.actions))  # type: ignore[assignment]
        bound = 1.0 if observe is seed_sets.observe and not setup.task.has_variants() else np.inf
        self.observation_space = gymnasium.spaces.Box(-bound, bound, self.observation().shape, np.float32)

    def observation(self) -> Observation:
        return np.concatenate(
            [x.numpy().ravel() for x in encode([self.state], self.observe, self.layout, self.slots)[:3]]
        )

    def action_masks(self) -> NDArray[np.bool_]:
        legal = set(self.state.legal)
        return np.array([action in legal for action in self.actions])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        task = (options or {}).get("task", task_id("train", 0, int(self.np_random.integers(10**8))))
        self.state = self.env.reset(task)
        return self.observation(), {"task": task}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):
            raise ValueError(f"action {action} is outside {self.action_space}")
        before = self.state
        wanted = self.actions[action]
        taken = wanted if wanted in before.legal else WAIT
        self.state = after = self.env.play_epoch(taken)
        components = self.reward(before, taken, after)
        info = {"illegal_action": taken != wanted, "validation_score": after.validation_score}
        return self.observation(), float(sum(components.values())), after.done, False, info | {"reward": components}
