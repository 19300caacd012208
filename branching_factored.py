"""A start for PPO from branching rollouts: measure what single actions gain, regress that, and clone the greedy rule.

python branching_factored.py --env-id zoo

Two episodes of one task that differ only in one action, and wait ever after, show what that action gained. Its rent is
known in advance, so only the gain is learned, and one measurement serves at every price.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper_core import WAIT, Action, Episode, Op, State, UserError, derive_seed
from esper_harness.controllers import PADDING, Agent, AgentController, Output, encode, growth_spec
from esper_harness.episodes import Obs, Pool, Spec
from esper_harness.growth import SEED_SETS, SeedSet, as_told, group_contribution, group_of, observe, rent_of_keeping
from esper_harness.runs import Run, cli, evaluate, experiment, read_recording, resumed_folder, write_recording
from esper_harness.tasks import Count, Experiment, NotNegative, Positive, between, task_id

# As shares of the episode: how late a seed may be planted, and the ages at which it may be culled.
LAST_PLANTING, FIRST_CULL, LAST_CULL = 0.6, 0.125, 0.25
MOSTLY_FROZEN = 0.5  # the trainable share of a host
WORTH_TRYING = 0.7  # points
WORST_PLANTING = -10.0  # points; a rare divergence would otherwise drown all that is known of its neighbours
USUAL_HEADROOM = 60.0  # points
NOISE_POINTS = 3.0  # a measured gain's variance is taken to grow as this plus its expected size
TASK_LUCK = 2.0  # the variance that a task's measured gains share, over that of each one's own noise
CAUTION = 0.5  # of the members' spread is taken off a gain: the best of many guesses is usually too high
MEMBERS, MEMBER_WIDTH, FIT_STEPS, FIT_RATE = 8, 32, 300, 0.02
REFIT_GROWTH = 1.15  # times as many episodes call for a new fit; the workers wait for each
CLONE_BATCH_SIZE, STEPS_PER_LOG, HELD_OUT_SHARE = 256, 100, 0.05
# Several tasks share each pretrained host. A regression can tell those hosts apart by their sizes, and learn each one's
# luck by heart. That helps to explore them, but misleads on a real model, so the last fit is plainer and sees none.
SIZE_FEATURES = (
    *("host_size", "large_host_size", "slots", "widest_place", "width", "large_width", "validation_labels"),
    *("offer_size", "small_seed_size"),
)
# These follow from the prices or from `max_growth`, and so say nothing of what a seed would gain.
PRICED_FEATURES = (
    *("rent", "compute_rent", "charged", "room", "least_rent", "most_rent", "bypass_rent", "conv_rent"),
    *("rent_of_keeping", "offer_rent", "large_offer_rent", "offer_share_of_room"),
)
LAST_FIT_DECAY = 4.0  # times --weight-decay
JITTER = 0.3  # of each feature's spread
SIZE_JITTER = 1.5  # so that the agent learns to do without sizes too
# These say whether an action is considered at all, so they must stay true.
EXACT_FEATURES = ("progress", "early_progress", "begun", "wholly_frozen", "failures", "age", "failure_penalty")


@dataclass(slots=True)
class Args(Experiment):
    __doc__ = __doc__

    episodes: Count = 3400
    """stop exploring once this many different episodes have been played"""
    num_envs: Annotated[int, between(1, 4096)] = 240
    """a round's tasks times --branches; it is fastest when the workers divide the tasks"""
    branches: Annotated[int, between(2, 64)] = 8
    """the most episodes on one task"""
    exploration: Positive = 0.6
    """the noise on a predicted gain, in natural logarithms; it halves over the run"""
    weight_decay: Positive = 40.0
    """of the regression, against the sum of its squared errors; the fit that is cloned has more"""

    margin: NotNegative = 0.3
    """points by which a planting's expected gain must exceed its rent"""
    cull_margin: NotNegative = 1.0
    """and by which a cull's saving must exceed its expected loss; it is wider, since a wrong cull loses much"""
    clone_states: Count = 40_000
    """played states, each at other prices, in which the agent imitates the regression"""
    clone_steps: Count = 4000
    """gradient steps of that"""
    learning_rate: Positive = 3e-3
    """Adam's learning rate for the agent; it falls linearly to 0"""
    hidden_size: Annotated[int, between(1, 2048)] = 64
    """the width of the agent's layers and memory"""

    budget_flags = ("episodes",)  # a resumed run may raise them
    free_flags = ("margin", "cull_margin", "clone_states", "clone_steps", "learning_rate", "hidden_size")

    def check(self) -> None:
        Experiment.check(self)
        if self.num_envs % self.branches:
            raise UserError(f"--num-envs ({self.num_envs}) must be a multiple of --branches")


# --------------------------------------------------------------------------------------------------- what can be done


def first_planting(state: State) -> int:
    """A host that trains is watched for one epoch, which says much about it and costs little."""
    return int(state.trainable_share > 0)


def rents(state: State, slots: int) -> Tensor:
    """[ops, slots, blueprints]: what each planting costs and each cull saves. It is infinite for all other actions."""
    table = np.full((len(Op), slots, len(state.blueprints)), math.inf, np.float32)
    may_plant = first_planting(state) <= state.epoch <= LAST_PLANTING * state.epochs
    for op, slot, blueprint, _ in state.legal:
        offer = state.blueprints[blueprint]
        age = state.slots[slot].age
        is_repeat = offer.onward and slot == len(state.slots) - 1  # of the offer for that slot alone
        if op == Op.GERMINATE and may_plant and not offer.failure_penalty and not is_repeat:
            table[op, slot, blueprint] = offer.rent_points[slot]
        elif op == Op.CULL and FIRST_CULL <= age / state.epochs <= LAST_CULL and group_of(state, slot)[0] == slot:
            table[op, slot, blueprint] = -rent_of_keeping(state, slot)
    return torch.from_numpy(table)


def seen_rents(state: State, slots: int) -> Tensor:
    """As the observation gives them, which may have thrift."""
    return rents(as_told(state), slots)


def settle(state: State) -> Action:
    """Wait, or keep a seed that is past its trial, which saves measuring it. That changes no weight."""
    fossils = (a for a in state.legal if a.op == Op.FOSSILIZE and state.slots[a.slot].age >= LAST_CULL * state.epochs)
    return next(fossils, WAIT)


def settle_soon(state: State) -> Action:
    """In a mostly frozen host a contribution is nearly the gain, so a seed that earns its rent needs no trial."""
    if state.trainable_share < MOSTLY_FROZEN:
        for action in (a for a in state.legal if a.op == Op.FOSSILIZE):
            if group_contribution(state, action.slot) > rent_of_keeping(state, action.slot):
                return action
    return settle(state)


def moves(episode: Episode) -> tuple[tuple[int, Action], ...]:
    """Its plantings and culls, each after its epoch."""
    return tuple((epoch, a) for epoch, a in enumerate(episode.actions) if a.op in (Op.GERMINATE, Op.CULL))


# ----------------------------------------------------------------------------------------------------- the regression


class Example(NamedTuple):
    inputs: Tensor  # [1, features]
    gain: float  # before rent
    weight: float
    task: int


Examples = Mapping[int, Sequence[Example]]  # by op


def unpriced(features: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(features) if name not in PRICED_FEATURES]


def gain_inputs(spec: Spec, obs: Obs, choices: Tensor, supposed: bool = False) -> Tensor:
    """[choices, features], from [choices, (state, op, slot, blueprint)]. Prices are left out.

    The last is the unit of the gain. What a planting brings is in proportion to the points that are missing to 100.
    """
    state, op, slot, blueprint = choices.T
    parts = obs.scalars[state], obs.slots[state, slot], obs.options[state, slot, blueprint]
    scalars, place, offer = (x[:, unpriced(names)] for x, names in zip(parts, spec.features, strict=True))
    # What is learned of a blueprint in one slot also tells about it in many, so the two offers share their column.
    planted = torch.tensor([spec.blueprints.index(name.removesuffix("_onward")) for name in spec.blueprints])
    seed = torch.cat([offer, F.one_hot(planted)[blueprint]], 1) * (op == Op.GERMINATE)[:, None]
    headroom = 200 ** ((1 + obs.scalars[state, spec.features[0].index("headroom")]) / 2)  # from its log scale
    unit = torch.where(op == Op.GERMINATE, headroom.clamp(max=100) / USUAL_HEADROOM, 1.0)
    return torch.cat([scalars, place, seed, torch.full((len(choices), 1), float(supposed)), unit[:, None]], 1)


def input_columns(spec: Spec, wanted: Sequence[str]) -> list[int]:
    """Where `gain_inputs` puts these features."""
    names = [part[index] for part in spec.features for index in unpriced(part)]
    return [column for column, name in enumerate(names) if name in wanted]


def examples(spec: Spec, episodes: Sequence[Episode]) -> Iterator[tuple[int, Example]]:
    """Each episode's last move, after its op, against the episode that lacks it.

    The gain is the lead in score plus the quoted rent, so it includes the refund for a seed that the end removes.
    A planting also says what culling that seed would have lost, if a cull left no trace. Those examples are marked as
    supposed, so that the regression learns from the real ones how much of a trace it leaves.
    """

    def inputs(state: State, action: Action, supposed: bool) -> Tensor:
        return gain_inputs(spec, encode([state], observe, spec), torch.tensor([[0, *action[:3]]]), supposed)

    scores = {(episode.task, moves(episode)): episode.validation_score for episode in episodes}
    for episode in filter(moves, episodes):
        epoch, action = moves(episode)[-1]
        state = episode.states[epoch]
        cull = Action(Op.CULL, action.slot)
        lead = episode.validation_score - scores[episode.task, moves(episode)[:-1]]
        gain = lead + float(rents(state, len(state.slots))[action[:3]])
        if action.op == Op.GERMINATE:
            gain = max(gain, WORST_PLANTING)
            on_trial = [s for s in episode.states[epoch:-1] if rents(s, len(s.slots))[cull[:3]].isfinite()]
            for later in on_trial:
                yield Op.CULL, Example(inputs(later, cull, True), -gain, 1 / len(on_trial), episode.task)
        yield action.op, Example(inputs(state, action, False), gain, 1.0, episode.task)


class Ensemble(nn.Module):
    """Small networks side by side. Gains run from tenths of a point to a hundred, so each predicts their asinh."""

    def __init__(self, inputs: Tensor, ignored_columns: list[int]) -> None:
        super().__init__()
        self.mean = inputs.mean(0)
        self.std = inputs.std(0, correction=0).clamp(min=0.2)
        self.std[ignored_columns] = math.inf
        self.first = nn.Parameter(0.3 * torch.randn(MEMBERS, len(self.mean), MEMBER_WIDTH) / math.sqrt(len(self.mean)))
        self.last = nn.Parameter(0.3 * torch.randn(MEMBERS, MEMBER_WIDTH, 1) / math.sqrt(MEMBER_WIDTH))
        self.first_bias = nn.Parameter(torch.zeros(MEMBERS, 1, MEMBER_WIDTH))
        self.last_bias = nn.Parameter(torch.zeros(MEMBERS, 1))

    def forward(self, inputs: Tensor) -> Tensor:
        """[members, examples], in points."""
        hidden = F.silu(((inputs - self.mean) / self.std) @ self.first + self.first_bias)
        return ((hidden @ self.last).squeeze(2) + self.last_bias).clamp(-6, 6).sinh() * inputs[:, -1]


def without_task_luck(errors: Tensor, tasks: Tensor, weights: Tensor) -> Tensor:
    """[members, examples] errors, less most of what a task's examples share. `tasks` numbers those from 0.

    Some tasks gain from any seed, for no reason that shows. That would drown what matters for a choice: the lead of
    one action over another. This is generalised least squares, with a random effect for each task.
    """
    counts = torch.zeros(int(tasks.max()) + 1).index_add(0, tasks, weights)
    means = torch.zeros(len(errors), len(counts)).index_add(1, tasks, weights * errors) / counts
    shared = 1 - (1 + TASK_LUCK * counts).rsqrt()
    return (errors - (shared * means)[:, tasks]) * (1 + TASK_LUCK) ** 0.25  # against the same weight decay


def fit(data: Sequence[Example], weight_decay: float, ignored_columns: list[int]) -> Ensemble:
    """Each member weighs the examples in its own way, so that they disagree where there are few."""
    inputs = torch.cat([example.inputs for example in data])
    gains, weights = torch.tensor([(example.gain, example.weight) for example in data]).T.contiguous()
    _, tasks = torch.tensor([example.task for example in data]).unique(return_inverse=True)
    ensemble = Ensemble(inputs, ignored_columns)
    own_weights = weights * torch.empty(MEMBERS, len(data)).exponential_()
    optimizer = torch.optim.Adam(ensemble.parameters())
    for step in range(FIT_STEPS):
        optimizer.param_groups[0]["lr"] = FIT_RATE * (1 - step / FIT_STEPS)
        predicted = ensemble(inputs)
        noise = (NOISE_POINTS + predicted.detach().mean(0).abs()).sqrt()
        errors = without_task_luck((predicted - gains) / noise, tasks, weights).square()
        penalty = ensemble.first.square().sum() + ensemble.last.square().sum()
        loss = ((own_weights * errors).sum() / 2 + weight_decay * penalty) / weights.sum()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(ensemble.parameters(), 5.0)
        optimizer.step()
    return ensemble


class Teacher:
    """One regression for plantings and one for culls. Where it has no example yet, it expects no gain."""

    def __init__(
        self, spec: Spec, data: Examples, weight_decay: float, seed: int = 0, ignored_features: Sequence[str] = ()
    ) -> None:
        self.spec = spec
        self.data = {op: tuple(data[op]) for op in sorted(data)}
        self.weight_decay = weight_decay
        self.seed = seed
        self.ignored_columns = input_columns(spec, ignored_features)

    @functools.cached_property
    def ensembles(self) -> dict[int, Ensemble]:
        """Fitted at first use, so that a resumed run does not fit again for rounds that it has played."""
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(self.seed)
            return {op: fit(examples, self.weight_decay, self.ignored_columns) for op, examples in self.data.items()}

    @torch.no_grad()
    def beliefs(self, obs: Obs, costs: Tensor) -> Tensor:
        """[members, states, ops, slots, blueprints]: the gain of each action that has a finite cost."""
        table = torch.zeros(MEMBERS, *costs.shape)
        choices = costs.isfinite().nonzero()
        for op, ensemble in self.ensembles.items():
            these = choices[choices[:, 1] == op]
            table[:, *these.T] = ensemble(gain_inputs(self.spec, obs, these))
        return table


# ---------------------------------------------------------------------------------------------------------- exploring


def best_action(profits: Tensor) -> Action | None:
    """From [ops, slots, blueprints], the best one, if it may pay enough to be worth an episode."""
    index = torch.unravel_index(profits.argmax(), profits.shape)
    return Action(*map(int, index)) if profits[index] > WORTH_TRYING else None


@dataclass(slots=True)
class Trunk:
    """One task's main line of play."""

    followers: list[int]  # the environments that are still on it
    first_epoch: int
    noise: Tensor  # fixed, so that a poor action does not get a new chance in every epoch
    tried: list[Action] = field(default_factory=list)


class Explorer:
    """Thompson sampling along a trunk. At each move one environment stays behind, and others may try other moves.

    Whatever has left the trunk settles. So every episode has a partner that differs from it only by its last move.
    """

    def __init__(self, teacher: Teacher, tasks: int, noise: float) -> None:
        self.teacher = teacher
        self.tasks = tasks
        self.noise = noise

    def act(self, states: Sequence[State], trunks: Any) -> tuple[list[Action], Any]:
        trunks = trunks or [self.begin(range(n, len(states), self.tasks), states[n]) for n in range(self.tasks)]
        actions = list(map(settle, states))
        for trunk in trunks:
            state = states[trunk.followers[0]]
            if len(trunk.followers) > 1 and state.epoch >= trunk.first_epoch:
                for env, action in self.branch(trunk, state).items():
                    actions[env] = action
        return actions, trunks

    def begin(self, envs: range, state: State) -> Trunk:
        """Most trunks begin as soon as they may."""
        delay = int(torch.empty(()).geometric_(0.7)) - 1
        noise = torch.randn(len(Op), len(state.slots), len(state.blueprints))
        return Trunk(list(envs), first_planting(state) + delay, noise)

    def branch(self, trunk: Trunk, state: State) -> dict[int, Action]:
        costs = rents(state, len(state.slots))
        beliefs = self.teacher.beliefs(encode([state], observe, self.teacher.spec), costs[None])[:, 0].asinh()
        # A gain is worth knowing for other prices too, so rents count less and savings more.
        leeway = costs.abs().nan_to_num(posinf=0.0) / 2
        move = best_action((beliefs.mean(0) + self.noise / 3 * trunk.noise).sinh() - costs + leeway / 2)
        trunk.tried += [move] if move else []
        chance = 0.3 if move or costs[Op.CULL].isfinite().any() else 0.03
        sides = 2 if state.epoch == trunk.first_epoch else int(torch.rand(()) < chance)
        actions = {}
        for _ in range(min(sides, len(trunk.followers) - 1 - bool(move))):
            sample = beliefs[torch.randint(MEMBERS, ())] + self.noise * torch.randn_like(costs)
            profits = sample.sinh() - costs + leeway
            for action in trunk.tried:
                profits[action[:3]] = -math.inf
            if side := best_action(profits):
                trunk.tried.append(side)
                actions[trunk.followers.pop()] = side
        if move:
            trunk.followers.pop()
            actions |= dict.fromkeys(trunk.followers, move)
        return actions


def round_file(folder: Path, number: int) -> Path:
    return folder / f"branches/{number:04}.jsonl.gz"


def explore(args: Args, spec: Spec, run: Run, pool: Pool) -> tuple[Examples, list[Episode]]:
    """Rounds of fitting and playing. Each round is a recording in the run folder, which a resumed run reads back."""
    data: dict[int, list[Example]] = defaultdict(list)
    played: list[Episode] = []
    tasks = args.num_envs // args.branches
    next_fit = 0.0  # episodes
    for number in itertools.count():
        if len(played) >= next_fit:
            teacher = Teacher(spec, data, args.weight_decay, derive_seed(args.seed, number, 1))
            next_fit = REFIT_GROWTH * len(played)
        file = round_file(run.folder, number)
        if file.exists():
            episodes = read_recording(file)
        else:
            torch.manual_seed(derive_seed(args.seed, number))
            noise = args.exploration / (1 + len(played) / args.episodes)
            run.follow(Greedy(teacher, args), number, args.episodes * args.epochs)
            explorer = Explorer(teacher, tasks, noise)
            # In this order a task's branches share a worker, which plays their common part once.
            numbers = [task_id("train", args.seed, number * tasks + n) for n in range(tasks)] * args.branches
            episodes = list({(e.task, moves(e)): e for e in pool.play(explorer, numbers)}.values())
            write_recording(file, episodes, run)
            done = len(played) + len(episodes)
            run.step = done * args.epochs
            run.progress("exploring", done, args.episodes, f"{(number + 1) * tasks} tasks", len(played))
            run.scalars({"charts/episodes_per_task": len(episodes) / tasks}, run.step)
            run.save(run.checkpoint or {})  # with any controller that a smaller budget gave
        for op, example in examples(spec, episodes):
            data[op].append(example)
        played += episodes
        if len(played) >= args.episodes:
            break
    if not data or len({episode.task for episode in played}) < 2:
        raise UserError("too little was explored to learn from; raise --episodes, --epochs or --exploration")
    run.step = len(played) * args.epochs
    return data, played


# ------------------------------------------------------------------------------------------------------------ cloning


class Lessons(NamedTuple):
    obs: Obs  # [states, ...], not normalised
    costs: Tensor  # [states, ops, slots, blueprints]
    defaults: Tensor  # [states, heads]: the action where nothing pays

    def take(self, index: Tensor) -> "Lessons":
        return Lessons(self.obs.apply(lambda x: x[index]), self.costs[index], self.defaults[index])


def repriced(state: State, size_factor: float, compute_factor: float) -> State:
    """The same moment, with each price multiplied."""

    def rent(whole: float, compute: float) -> float:
        return size_factor * (whole - compute) + compute_factor * compute

    offers = [
        replace(
            offer,
            rent_points=tuple(map(rent, offer.rent_points, offer.compute_rent_points)),
            compute_rent_points=tuple(compute_factor * points for points in offer.compute_rent_points),
        )
        for offer in state.blueprints
    ]
    return replace(
        state,
        prices=(size_factor * state.prices[0], compute_factor * state.prices[1]),
        rent_points=rent(state.rent_points, state.compute_rent_points),
        compute_rent_points=compute_factor * state.compute_rent_points,
        blueprints=tuple(offers),
    )


def draw_lessons(spec: Spec, episodes: Sequence[Episode], count: int, slots: int) -> Lessons:
    """Early states, where most is decided, are drawn most. Each price is 0, or from a third to three times its own."""
    epochs = torch.multinomial(1 / torch.arange(2, 2 + len(episodes[0].actions)), count, replacement=True)
    factors = 3 ** (2 * torch.rand(count, 2) - 1) * (torch.rand(count, 2) > 0.15)
    draws = zip(torch.randint(len(episodes), (count,)).tolist(), epochs.tolist(), factors.tolist(), strict=True)
    observations, costs, defaults = [], [], []
    for number, epoch, pair in draws:
        state = repriced(episodes[number].states[epoch], *pair)
        observations.append(encode([state], observe, spec, slots))
        costs.append(seen_rents(state, slots))
        defaults.append(settle_soon(state))
    return Lessons(Obs(*map(torch.cat, zip(*observations, strict=True))), torch.stack(costs), torch.tensor(defaults))


def jitter_sizes(spec: Spec, obs: Obs) -> list[Tensor]:
    sizes = []
    for x, names in zip(obs[:3], spec.features, strict=True):
        movable = torch.tensor([name not in PRICED_FEATURES and name not in EXACT_FEATURES for name in names])
        shares = torch.tensor([SIZE_JITTER if name in SIZE_FEATURES else JITTER for name in names])
        sizes.append(shares * movable * x[x[..., 0] != PADDING].std(0, correction=0))
    return sizes


def jittered(obs: Obs, sizes: Sequence[Tensor]) -> Obs:
    """The teacher can judge states that were never played, and so the agent learns its rule, not its few tasks."""
    scalars, slots, options = (
        x.where(x == PADDING, x + size * torch.randn_like(x)) for x, size in zip(obs[:3], sizes, strict=True)
    )
    return Obs(scalars, slots, options, obs.legal)


def advise(teacher: Teacher, lessons: Lessons, args: Args) -> tuple[Tensor, Tensor]:
    """The teacher's actions, [states, heads], and the profit that it expects of each, [states, ops, slots, blueprints].

    Where room is short, it prefers a seed that leaves some for others.
    """
    gains = teacher.beliefs(lessons.obs, lessons.costs)
    profits = gains.mean(0) - CAUTION * gains.std(0) - lessons.costs
    profits[:, Op.GERMINATE] -= args.margin
    profits[:, Op.CULL] -= args.cull_margin
    room_taken = lessons.obs.options[..., teacher.spec.features[2].index("offer_share_of_room")].clamp(min=0)
    appeals = profits.clone()
    appeals[:, Op.GERMINATE] /= 1 + 2 * room_taken
    best, index = appeals.flatten(1).max(1)
    actions = torch.stack([*torch.unravel_index(index, profits.shape[1:]), torch.zeros_like(index)], 1)
    return torch.where(best[:, None] > 0, actions, lessons.defaults), profits


class Greedy:
    """The teacher's rule as a controller. Until there is a clone, the learning curve is that of this rule."""

    def __init__(self, teacher: Teacher, args: Args) -> None:
        self.teacher = teacher
        self.args = args

    def act(self, states: Sequence[State], memory: None) -> tuple[list[Action], None]:
        obs = encode(states, observe, self.teacher.spec)
        costs = torch.stack([seen_rents(state, obs.slots.shape[1]) for state in states])
        lessons = Lessons(obs, costs, torch.tensor([settle_soon(state) for state in states]))
        actions, _ = advise(self.teacher, lessons, self.args)
        return [Action(*row) for row in actions.tolist()], None


def expected_profit(profits: Tensor, actions: Tensor) -> Tensor:
    """[states]. An action that the teacher does not consider counts as none."""
    return profits[torch.arange(len(actions)), *actions.T[:3]].nan_to_num(neginf=0.0)


def with_silent_memory(agent: Agent) -> Agent:
    """The same policy, with an LSTM whose output is zero until PPO finds a use for it."""
    width = agent.network["hidden_size"]
    recurrent = Agent(agent.spec, width)
    recurrent.load_state_dict(agent.state_dict(), strict=False)
    for weight in recurrent.lstm.parameters():
        nn.init.zeros_(weight[2 * width : 3 * width])  # what the input gate lets in
    return recurrent


def clone(args: Args, teacher: Teacher, episodes: Sequence[Episode], run: Run) -> Agent:
    slots = max(len(e.states[0].slots) for e in episodes)
    tasks = sorted({episode.task for episode in episodes})
    split = tasks[int((1 - HELD_OUT_SHARE) * len(tasks))]
    seen = [e for e in episodes if e.task < split]
    unseen = [e for e in episodes if e.task >= split]
    lessons = draw_lessons(teacher.spec, seen, args.clone_states, slots)
    held_out = draw_lessons(teacher.spec, unseen, math.ceil(HELD_OUT_SHARE * args.clone_states), slots)
    agent = Agent(teacher.spec, args.hidden_size, lstm_layers=0)
    sizes = jitter_sizes(teacher.spec, lessons.obs)
    agent.normalizer.update(agent.normalizer.moments(lessons.obs))
    optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True)

    def play(obs: Obs, actions: Tensor | None = None) -> Output:
        seen = agent.normalizer(obs).apply(lambda x: x[None])
        starts = torch.ones(1, len(obs.legal), dtype=torch.bool)
        return agent(seen, agent.initial_memory(len(obs.legal)), starts, None if actions is None else actions[None])

    for step in range(args.clone_steps):
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - step / args.clone_steps)
        batch = lessons.take(torch.randint(args.clone_states, (CLONE_BATCH_SIZE,)))
        batch = batch._replace(obs=jittered(batch.obs, sizes))
        loss = -play(batch.obs, advise(teacher, batch, args)[0]).logprob.sum(-1).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 1.0)
        optimizer.step()
        if (step + 1) % STEPS_PER_LOG == 0 or step + 1 == args.clone_steps:
            run.scalars({"losses/policy_loss": loss.item()}, run.step + step + 1)
            run.progress("cloning", step + 1, args.clone_steps, f"loss {loss.item():.2f}")
    advice, profits = advise(teacher, held_out, args)
    own, best = (expected_profit(profits, actions).mean() for actions in (play(held_out.obs).actions[0], advice))
    run.say(f"In held-out states the teacher expects {own:.3f} points of the agent's move, and {best:.3f} of its own")
    return with_silent_memory(agent)


def usual_seeds(args: Args) -> SeedSet:
    """The identity seeds, singly and together. A resumed run keeps its own."""
    folder = resumed_folder(args)
    if folder and (file := round_file(folder, 0)).exists():
        return SEED_SETS[read_recording(file)[0].states[0].seed_set]
    return SEED_SETS["together"]


def main(args: Args) -> None:
    def vet(state: State) -> None:
        if not SEED_SETS[state.seed_set].joins_at_once:
            raise UserError("this script cannot learn seeds named cnn.* or transformer.*, which do not join at once")

    with experiment(args, __file__, vet=vet, usual=usual_seeds(args)) as (run, pool):
        spec = growth_spec(pool.sample_state, observe)
        data, episodes = explore(args, spec, run, pool)
        torch.manual_seed(derive_seed(args.seed))
        teacher = Teacher(spec, data, LAST_FIT_DECAY * args.weight_decay, args.seed, SIZE_FEATURES)
        agent = clone(args, teacher, episodes, run)
        controller = AgentController(Agent, agent, observe)
        run.curve.add(controller, [run.step])
        run.save_agent(agent, {})
        evaluate(controller, run, pool, flat_line_until=run.step)


if __name__ == "__main__":
    cli(Args, main)
