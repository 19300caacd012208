"""The PPO script's own `train` on problems that have nothing to do with growth. Needs gymnasium and popgym.

python benchmarks/outside.py cartpole
python benchmarks/outside.py repeat-previous
python benchmarks/outside.py repeat-previous --feed-forward
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
import tyro
from popgym.envs.repeat_previous import RepeatPreviousEasy
from torch import Tensor

import ppo_lstm_factored as ppo
from esper_harness.base import estimate
from esper_harness.episodes import Finished, Obs, Step, flat_obs, flat_spec
from esper_harness.runs import Run, cli

EVALUATION_EPISODES = 100
EVALUATION_SEED = 10**9


@dataclass(slots=True)
class Args:
    __doc__ = __doc__

    problem: tyro.conf.Positional[Literal["cartpole", "repeat-previous"]] = "cartpole"
    """CartPole-v1 with the velocities hidden, or POPGym's RepeatPreviousEasy"""
    feed_forward: bool = False
    """an agent with no memory"""
    seed: int = 1
    """seeds the agent and the environments"""


class GymEnvs:
    """Gymnasium environments with one discrete action, as a `VectorEnv`."""

    def __init__(self, make: Callable[[], gym.Env], num_envs: int, seed: int, reward_scale: float) -> None:
        self.envs: list[Any] = [gym.wrappers.FlattenObservation(make()) for _ in range(num_envs)]
        self.num_envs = num_envs
        self.seed = seed
        self.reward_scale = reward_scale
        self.actions = int(self.envs[0].action_space.n)
        self.spec = flat_spec(self.envs[0].observation_space.shape[0], self.actions)

    def encode(self, rows: list[Any]) -> Obs:
        return flat_obs(torch.from_numpy(np.array(rows, np.float32)), self.actions)

    def reset(self, steps_done: int) -> Obs:
        self.returns = [0.0] * self.num_envs
        self.lengths = [0] * self.num_envs
        return self.encode([env.reset(seed=self.seed + steps_done + i)[0] for i, env in enumerate(self.envs)])

    def step(self, actions: Tensor) -> Step:
        results = [env.step(action) for env, action in zip(self.envs, actions[:, 0].tolist(), strict=True)]
        final, rewards, terminated, truncated, _ = map(list, zip(*results, strict=True))
        following = list(final)
        finished = []
        for i, env in enumerate(self.envs):
            self.returns[i] = self.returns[i] + rewards[i]
            self.lengths[i] = self.lengths[i] + 1
            if terminated[i] or truncated[i]:
                finished.append(Finished(i, self.returns[i], self.lengths[i]))
                following[i] = env.reset()[0]
                self.returns[i] = 0.0
                self.lengths[i] = 0
        paid = self.reward_scale * torch.tensor(rewards).float()
        ended = torch.tensor([terminated, truncated])
        return Step(self.encode(following), paid, ended[0], ended[1], finished, self.encode(final))


def cartpole_without_velocities() -> gym.Env:
    space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    # Position and angle, in tenths of the limit that ends an episode: the normaliser does not magnify small spreads.
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: x[[0, 2]] / (0.24, 0.02095), space)


@torch.no_grad()
def greedy_returns(agent: ppo.Agent, envs: GymEnvs) -> list[float]:
    """Each environment's first episode."""
    returns: dict[int, float] = {}
    obs = envs.reset(0)
    memory = agent.initial_memory(envs.num_envs)
    starts = torch.zeros(1, envs.num_envs).bool()
    while len(returns) < envs.num_envs:
        out = agent(agent.normalizer(obs).apply(lambda x: x[None]), memory, starts)
        step = envs.step(out.actions[0])
        obs = step.obs
        memory = out.memory
        returns = {episode.env: episode.episodic_return for episode in step.finished} | returns
    return list(returns.values())


def main(args: Args) -> None:
    settings = ppo.Args(env_id=args.problem, seed=args.seed, feed_forward=args.feed_forward, exp_name="outside")
    settings = replace(settings, num_envs=64, num_steps=16, group_size=1, update_epochs=4, learning_rate=3e-3)
    settings = replace(settings, num_minibatches=2, clip_coef=0.4)
    if args.problem == "cartpole":
        make = cartpole_without_velocities
        scale = 0.02
        settings = replace(settings, total_timesteps=300_000, gamma=0.99, gae_lambda=0.95, ent_coef=0.0, clip_coef=0.2)
    else:
        make = RepeatPreviousEasy
        scale = 10.0
        settings = replace(settings, total_timesteps=100_000, gamma=0.5, ent_coef=0.01)
    settings.machine.claim_process()
    with Run(settings, __file__) as run:
        agent = ppo.train(settings, GymEnvs(make, settings.num_envs, args.seed * 10**6, scale), run).cpu()
    returns = greedy_returns(agent, GymEnvs(make, EVALUATION_EPISODES, EVALUATION_SEED, scale))
    print(f"{args.problem}, seed {args.seed}: mean return {estimate(returns)} over {len(returns)} greedy episodes")


if __name__ == "__main__":
    cli(Args, main)
