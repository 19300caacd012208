"""The stream: small pretrained hosts meet data that shifts, and shifts back. A seed pays rent for each of its epochs.

An episode's score is its mean accuracy on each batch before training on it, less its mean rent, less the twin's
accuracy. Hundreds of hosts train as one stack of tensors. To change any of this, copy the file beside your script, and
import `Stream` from the copy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from esper_core import BLENDS, HEADS_USED, Op, derive_seed
from esper_harness.base.nested import map_tensors
from esper_harness.base.ranks import rank, world_size
from esper_harness.controllers.encoding import Obs, Spec
from esper_harness.episodes.episode_log import Finished
from esper_harness.episodes.vector import Step
from esper_harness.growth.seed_sets import STREAM
from esper_harness.growth.stream_seeds import SHAPES
from esper_harness.tasks.settings import StreamOrTask
from esper_harness.tasks.task import task_id

WIDTH, CLASSES, BLOCKS, CLUSTERS = 16, 8, 3, 40
BATCH_SIZE, STEPS_PER_EPOCH, MEASURED_SAMPLES = 16, 6, 64
PRETRAINING_STEPS, PRETRAINING_RATE, SEED_RATE = 48, 0.02, 0.02
BETAS = STREAM.betas  # Adam's. They are so low that it needs no correction at the start
# A block's hidden units: the host's, the seed's, and one for each that is always 1, and so carries its output's bias.
UNITS, HOST_ONE, SEED_ONE, FIRST_SEED_UNIT = 32, 14, 15, 16
REWARD_UNIT = 5.0  # at the usual --reward-scale, the returns of one task then differ by about 1
OP_PRIOR = STREAM.op_prior  # an untrained agent's logit of each op
OP_HEADS = HEADS_USED  # for each op, whether it uses the op, slot, blueprint and blend heads


# --------------------------------------------------------------------------------------------------------------- tasks


class Dice:
    """Random numbers as [tasks, ...]. A task gets the same ones whatever others are played beside it."""

    def __init__(self, tasks: Sequence[int], device: torch.device) -> None:
        self.generators = [torch.Generator().manual_seed(derive_seed(task)) for task in tasks]
        self.device = device

    def normal(self, *shape: int) -> Tensor:
        return torch.stack([torch.randn(shape, generator=own) for own in self.generators]).to(self.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.stack([torch.rand(shape, generator=own) for own in self.generators]).to(self.device)


class Data(NamedTuple):
    """Gaussian clusters, each of one class."""

    centres: Tensor  # [tasks, CLUSTERS, WIDTH]
    labels: Tensor  # [tasks, CLUSTERS]
    clusters: Tensor  # [tasks]: how many of them occur
    noise: Tensor  # [tasks]


def first_data(dice: Dice) -> Data:
    clusters, noise = dice.uniform(2).T
    labels = (CLASSES * dice.uniform(CLUSTERS)).long()
    labels[:, :CLASSES] = torch.arange(CLASSES)
    return Data(0.75 * dice.normal(CLUSTERS, WIDTH), labels, (8 + 9 * clusters).long(), 0.25 + 0.3 * noise)


def shifted(first: Data, dice: Dice) -> Data:
    """Of five shifts, one moves the inputs, one relabels clusters, one adds some, and two bring the first back."""
    kind, size, noisy = dice.uniform(3).T
    moves, relabels, adds = ((5 * kind).long() == number for number in range(3))
    size = 0.3 + 0.7 * size
    matrix, offset = dice.normal(WIDTH + 1, WIDTH).split([WIDTH, 1], 1)
    movement = first.centres @ matrix / math.sqrt(WIDTH) + 0.75 * offset
    chosen, new_labels = dice.uniform(2, CLUSTERS).unbind(1)
    return Data(
        centres=first.centres + (2 * moves * size)[:, None, None] * movement,
        labels=torch.where(chosen < (relabels * size)[:, None], (CLASSES * new_labels).long(), first.labels),
        clusters=first.clusters + ((CLUSTERS - first.clusters) * adds * size).long(),
        noise=first.noise + 0.6 * (noisy < 0.2) * size,  # no seed mends this
    )


def draw_samples(data: Data, count: int, dice: Dice) -> tuple[Tensor, Tensor]:
    """[tasks, count, WIDTH] inputs, and [tasks, count] labels."""
    cluster = (dice.uniform(count) * data.clusters[:, None]).long()
    centres = data.centres.gather(1, cluster[..., None].expand(-1, -1, WIDTH))
    return centres + data.noise[:, None, None] * dice.normal(count, WIDTH), data.labels.gather(1, cluster)


# --------------------------------------------------------------------------------------------------------------- hosts


@dataclass(slots=True)
class Hosts:
    """Each has three blocks of Linear, ReLU and Linear, and a head. A seed is further hidden units of a block."""

    # Each block's [hosts, WIDTH, UNITS], [hosts, 1, UNITS] and [hosts, UNITS, WIDTH]; then the head and its bias.
    weights: list[Tensor]
    means: list[Tensor]  # Adam's two moments, for each of those
    squares: list[Tensor]
    units: Tensor  # [hosts, BLOCKS]: the host's own
    residual: Tensor  # [hosts, 1, 1]
    rate: Tensor  # [hosts]: 0 where the host is frozen
    first_seed_weights: Tensor  # [hosts, BLOCKS, WIDTH, UNITS]
    blueprint: Tensor  # [hosts, BLOCKS]: -1 in an empty slot
    age: Tensor  # [hosts, BLOCKS]
    fossil: Tensor  # [hosts, BLOCKS]


def new_hosts(dice: Dice) -> Hosts:
    residual = dice.uniform()
    units = (4 + 11 * dice.uniform(BLOCKS)).long()
    unit = torch.arange(UNITS, device=dice.device)
    is_one = (unit == HOST_ONE) | (unit == SEED_ONE)
    inner = dice.normal(BLOCKS, WIDTH, UNITS) * ~is_one / math.sqrt(WIDTH)
    outer = dice.normal(BLOCKS, UNITS, WIDTH) * (unit < units[..., None])[..., None] / math.sqrt(WIDTH)
    weights = []
    for block in range(BLOCKS):
        weights += [inner[:, block].clone(), is_one.float().repeat(len(units), 1, 1), outer[:, block].clone()]
    weights += [dice.normal(WIDTH, CLASSES) / math.sqrt(WIDTH), inner.new_zeros(len(units), 1, CLASSES)]
    return Hosts(
        weights=weights,
        means=list(map(torch.zeros_like, weights)),
        squares=list(map(torch.zeros_like, weights)),
        units=units,
        residual=(residual < 0.6).float()[:, None, None],
        rate=torch.full_like(residual, PRETRAINING_RATE),
        first_seed_weights=inner,
        blueprint=torch.full_like(units, -1),
        age=torch.zeros_like(units),
        fossil=torch.zeros_like(units, dtype=torch.bool),
    )


def seed_shapes(blueprint: Tensor) -> tuple[Tensor, Tensor]:
    """The hidden units, and 1 where they have a ReLU. Both are 0 for an empty slot."""
    table = torch.tensor([*SHAPES.values(), (0, False)], device=blueprint.device)
    return table[blueprint, 0], table[blueprint, 1]


def unit_floors(hosts: Hosts) -> Tensor:
    """[hosts, BLOCKS, UNITS]. A unit gives 0 up to its floor: 0 for a ReLU, -inf if linear, inf if absent."""
    unit = torch.arange(UNITS, device=hosts.units.device)
    units, nonlinear = (x[..., None] for x in seed_shapes(hosts.blueprint))
    in_host = (unit < hosts.units[..., None]) | (unit == HOST_ONE)
    in_seed = (unit >= SEED_ONE) & (unit < FIRST_SEED_UNIT + units) & (units > 0)
    return torch.where(in_host | in_seed, torch.where(in_seed & (nonlinear == 0), -math.inf, 0.0), math.inf)


def learning_rates(hosts: Hosts) -> list[Tensor]:
    """One for each of the weights. A fossil has stopped learning."""
    unit = torch.arange(UNITS, device=hosts.units.device)
    host_rate = hosts.rate[:, None, None]
    by_unit = torch.where(unit >= SEED_ONE, SEED_RATE * ~hosts.fossil[..., None], host_rate)  # [hosts, BLOCKS, UNITS]
    inner = by_unit * (unit != HOST_ONE) * (unit != SEED_ONE)
    blocks = [(inner[:, [block]], inner[:, [block]], by_unit[:, block, :, None]) for block in range(BLOCKS)]
    return [*(rate for rates in blocks for rate in rates), host_rate, host_rate]


def run_block(hosts: Hosts, block: int, x: Tensor, floors: Tensor) -> Tensor:
    inner, bias, outer = hosts.weights[3 * block : 3 * block + 3]
    hidden = torch.baddbmm(bias, x, inner)
    passes = torch.gt(hidden.detach(), floors[:, block, None], out=torch.empty_like(hidden))
    return torch.baddbmm(hosts.residual * x, hidden * passes, outer)


def forward(hosts: Hosts, x: Tensor, floors: Tensor, first_block: int = 0) -> Tensor:
    """[hosts, CLASSES, samples] logits."""
    for block in range(first_block, BLOCKS):
        x = run_block(hosts, block, x, floors)
    head, bias = hosts.weights[-2:]
    return torch.baddbmm(bias.mT, head.mT, x.mT).float()


def accuracy_and_loss(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each [hosts]."""
    hits = logits.detach().max(1).indices == labels
    return 100 * hits.float().mean(1), F.cross_entropy(logits, labels, reduction="none").mean(1)


@torch.no_grad()
def adam_step(hosts: Hosts, gradients: Sequence[Tensor], rates: Sequence[Tensor]) -> None:
    parts = zip(hosts.weights, gradients, hosts.means, hosts.squares, rates, strict=True)
    for weight, gradient, mean, square, rate in parts:
        mean.lerp_(gradient, 1 - BETAS[0])
        square.lerp_(gradient.square_(), 1 - BETAS[1])
        weight.addcmul_(torch.add(square, 1e-12, out=gradient).rsqrt_().mul_(mean), rate, value=-1)


@torch.no_grad()
def reset_seeds(hosts: Hosts, chosen: Tensor) -> None:
    """In the [hosts, BLOCKS] slots that are chosen. A new seed's output is zero."""
    seed = slice(FIRST_SEED_UNIT, None)
    for block in range(BLOCKS):
        rows = chosen[:, block].nonzero()[:, 0]
        for tensors in (hosts.weights, hosts.means, hosts.squares):
            inner, bias, outer = tensors[3 * block : 3 * block + 3]
            inner[rows, :, seed] = bias[rows, :, seed] = outer[rows, SEED_ONE:] = 0.0
        hosts.weights[3 * block][rows, :, seed] = hosts.first_seed_weights[rows, block, :, seed]
    hosts.age = hosts.age * ~chosen


def size_and_flops(hosts: Hosts, blueprint: Tensor) -> tuple[Tensor, Tensor]:
    """The parameters, and the FLOPs of a step on one sample, that the hosts would have with these [..., hosts, BLOCKS].

    The backward pass counts as far back as anything learns.
    """
    seed_units = seed_shapes(blueprint)[0]
    trains = (hosts.rate > 0)[:, None].expand_as(blueprint)
    seed_learns = (blueprint >= 0) & ~hosts.fossil
    learning = (trains | seed_learns).cumsum(-1)  # in the blocks up to each
    needs_input_gradient = F.pad(learning, (1, -1)) > 0
    params = torch.tensor((WIDTH + 1.0) * CLASSES)
    products = WIDTH * CLASSES * (1.0 + 1 * trains[..., 0] + (learning[..., -1] > 0))
    for units, learns in ((hosts.units, trains), (seed_units, seed_learns)):
        params = params + ((2 * WIDTH + 1) * units + WIDTH * (units > 0)).sum(-1)
        passes = 2 + 2 * learns + (learns | needs_input_gradient) + needs_input_gradient  # over one of two matrices
        products = products + (WIDTH * units * passes).sum(-1)
    return params, 2 * products


# ------------------------------------------------------------------------------------------------------------ episodes


class Measured(NamedTuple):
    """On fresh samples, before a decision."""

    accuracy: Tensor  # [hosts]
    loss: Tensor
    accuracy_without: Tensor  # [hosts, BLOCKS]: without each slot's seed
    loss_without: Tensor


class Epoch(NamedTuple):
    """What happened in one. Each is [hosts, ...]."""

    accuracy: Tensor  # on each batch before it was trained on
    loss: Tensor
    rent: Tensor
    params: Tensor
    flops: Tensor  # of its training
    after_shift: Tensor
    actions: Tensor
    blueprint: Tensor
    fossil: Tensor


def change(new: Tensor, old: Tensor) -> Tensor:
    return (new - old) / (new.abs() + old.abs()).clamp(min=1e-12)


class Stream:
    """A `VectorEnv`: this rank's share of --num-envs episodes. Each run of `group_size` neighbours plays one task."""

    def __init__(self, args: StreamOrTask, group_size: int = 1, reward_scale: float = 0.1) -> None:
        args.check()
        args.machine.claim_process()
        self.args = args
        self.group_size = group_size
        self.reward_scale = reward_scale
        self.prices = args.make_prices()
        self.machine = args.machine
        self.forward = args.machine.compiled(forward, policy=False)
        self.num_envs = args.num_envs // world_size()
        self.begin([task_id("train", 0, 0)])
        names = tuple(tuple(part) for part in self.features())
        self.spec = Spec(names, tuple(SHAPES), STREAM.name, OP_PRIOR, heads_used=OP_HEADS)

    def begin(self, tasks: Sequence[int], copies: int = 1) -> None:
        """Pretrain each task's host, and begin this many episodes with it."""
        self.dice = dice = Dice(tasks, self.machine.device)
        self.copies = 1
        self.first_data = self.data = first_data(dice)
        self.hosts = new_hosts(dice)
        self.train(PRETRAINING_STEPS)
        frozen, rate, restlessness = dice.uniform(3).T
        self.hosts.rate = (frozen > 0.7) * (0.002 + 0.006 * rate)
        self.hosts = map_tensors(lambda x: x.detach().repeat_interleave(copies, 0), self.hosts)
        self.copies = copies
        self.shift_chance = 0.05 + 0.25 * restlessness
        self.twin_params, self.twin_flops = size_and_flops(self.hosts, self.hosts.blueprint)
        self.log: list[Epoch] = []
        self.shift(0.4)
        self.measured = [self.measure()]

    def samples(self, count: int) -> tuple[Tensor, Tensor]:
        x, y = draw_samples(self.data, count, self.dice)
        return x.repeat_interleave(self.copies, 0), y.repeat_interleave(self.copies, 0)

    def shift(self, chance: Tensor | float) -> None:
        """Each shift begins from the first data."""
        happens = self.dice.uniform() < chance
        pairs = zip(shifted(self.first_data, self.dice), self.data, strict=True)
        self.data = Data(*(torch.where(happens.view(-1, *[1] * (new.ndim - 1)), new, old) for new, old in pairs))
        self.has_shifted = happens.repeat_interleave(self.copies)

    @torch.enable_grad()
    def train(self, steps: int) -> tuple[Tensor, Tensor]:
        """It returns the mean accuracy and loss."""
        hosts = self.hosts
        floors = unit_floors(hosts)
        rates = learning_rates(hosts)
        weights = [weight.requires_grad_() for weight in hosts.weights]
        inputs, labels = self.samples(steps * BATCH_SIZE)
        results = []
        for x, y in zip(inputs.split(BATCH_SIZE, 1), labels.split(BATCH_SIZE, 1), strict=True):
            with self.machine.autocast():
                accuracy, loss = accuracy_and_loss(self.forward(hosts, x.contiguous(), floors), y)
            adam_step(hosts, torch.autograd.grad(loss.sum(), weights), rates)
            results.append(torch.stack([accuracy, loss.detach()]))
        accuracy, loss = torch.stack(results).mean(0)
        return accuracy, loss

    @torch.no_grad()
    def measure(self) -> Measured:
        x, y = self.samples(MEASURED_SAMPLES)
        floors = unit_floors(self.hosts)
        with self.machine.autocast():
            inputs = [x]
            for block in range(BLOCKS):
                inputs.append(run_block(self.hosts, block, inputs[-1], floors))
            accuracy, loss = accuracy_and_loss(forward(self.hosts, inputs[-1], floors, BLOCKS), y)
            without = torch.stack([accuracy, loss])[..., None].repeat(1, 1, BLOCKS)
            for block in range(BLOCKS):  # only the hosts that have a seed there, and only from there on
                rows = (self.hosts.blueprint[:, block] >= 0).nonzero()[:, 0]
                some = replace(
                    self.hosts, weights=[x[rows] for x in self.hosts.weights], residual=self.hosts.residual[rows]
                )
                muted = floors[rows]
                muted[:, block, SEED_ONE:] = math.inf
                without[:, rows, block] = torch.stack(
                    accuracy_and_loss(forward(some, inputs[block][rows], muted, block), y[rows])
                )
        return Measured(accuracy, loss, *without)

    def rent(self, blueprint: Tensor) -> Tensor:
        """The points that an epoch with these seeds costs."""
        params, flops = size_and_flops(self.hosts, blueprint)
        size = (params / self.twin_params).log2()
        return self.prices.rent * size + self.prices.compute_rent * (flops / self.twin_flops).log2()

    def legal(self) -> Tensor:
        """[hosts, ops, slots, blueprints, blends]"""
        hosts = self.hosts
        is_live = (hosts.blueprint >= 0) & ~hosts.fossil
        legal = is_live.new_zeros(len(is_live), len(OP_PRIOR), BLOCKS, len(SHAPES), len(BLENDS))
        legal[:, Op.WAIT, 0, 0, 0] = True
        legal[:, Op.GERMINATE, :, :, 0] = (hosts.blueprint < 0)[..., None]
        legal[:, Op.CULL, :, 0, 0] = is_live
        legal[:, Op.FOSSILIZE, :, 0, 0] = is_live
        return legal

    def act(self, actions: Tensor) -> None:
        """[hosts, heads]"""
        hosts = self.hosts
        op, slot, blueprint, _ = actions[..., None].unbind(1)
        here = slot == torch.arange(BLOCKS, device=slot.device)
        planted = here & (op == Op.GERMINATE)
        culled = here & (op == Op.CULL)
        reset_seeds(hosts, planted | culled)
        hosts.blueprint = torch.where(planted, blueprint, hosts.blueprint).masked_fill(culled, -1)
        hosts.fossil = hosts.fossil | (here & (op == Op.FOSSILIZE))

    def play_epoch(self, actions: Tensor) -> Epoch:
        hosts = self.hosts
        actions = actions.to(self.machine.device)
        if not self.legal()[torch.arange(len(actions)), *actions.T].all():
            raise ValueError(f"the controller chose an illegal action in epoch {len(self.log)}")
        self.act(actions)
        accuracy, loss = self.train(STEPS_PER_EPOCH)
        params, flops = size_and_flops(hosts, hosts.blueprint)
        costs = self.rent(hosts.blueprint), params, flops * STEPS_PER_EPOCH * BATCH_SIZE
        seeds = hosts.blueprint.clone(), hosts.fossil.clone()
        self.log.append(Epoch(accuracy, loss, *costs, self.has_shifted, actions, *seeds))
        hosts.age = hosts.age + (hosts.blueprint >= 0)
        if not self.done:
            self.shift(self.shift_chance)
            self.measured.append(self.measure())
        return self.log[-1]

    @property
    def done(self) -> bool:
        return len(self.log) == self.args.epochs

    # ------------------------------------------------------------------------------------------------- what is seen

    def features(self) -> tuple[dict[str, Tensor], ...]:
        """By name, from -1 to 1: [hosts], [hosts, slots] and [hosts, slots, blueprints], or what broadcasts to that."""
        hosts = self.hosts
        now, last, before_last = (self.measured[max(0, len(self.log) - ago)] for ago in range(3))
        start = self.measured[0]
        rent = self.rent(hosts.blueprint)
        scalars = {
            "progress": torch.full_like(rent, len(self.log) / self.args.epochs),
            "host_trains": hosts.rate > 0,
            "rent": (rent / 10).tanh(),
            "accuracy": now.accuracy / 100,
            "accuracy_change": ((now.accuracy - last.accuracy) / 40).tanh(),
            "earlier_accuracy_change": ((last.accuracy - before_last.accuracy) / 40).tanh(),
            "accuracy_since_start": ((now.accuracy - start.accuracy) / 40).tanh(),
            "loss_change": change(now.loss, last.loss),
            "earlier_loss_change": change(last.loss, before_last.loss),
            "loss_since_start": change(now.loss, start.loss),
            "loss_over_training": change(now.loss, self.log[-1].loss if self.log else now.loss),
        }

        # What the rent would be with each blueprint, and lastly with none, in each slot: [hosts, slots, choices].
        slot = torch.arange(BLOCKS, device=rent.device)
        choices = torch.tensor([*range(len(SHAPES)), -1], device=rent.device)
        trials = torch.where((slot[:, None] == slot)[:, None, None], choices[:, None, None], hosts.blueprint)
        rises = (self.rent(trials) - rent).permute(2, 0, 1)
        units, nonlinear = seed_shapes(choices)
        sizes = (4 * ((2 * WIDTH + 1) * units + WIDTH * (units > 0)) / self.twin_params[:, None]).tanh()
        occupied = hosts.blueprint >= 0
        slots = {
            "depth": slot / (BLOCKS - 1),
            "occupied": occupied,
            "fossil": hosts.fossil,
            "age": (hosts.age / 4).tanh(),
            "seed_nonlinear": nonlinear[hosts.blueprint],
            "seed_size": sizes.gather(1, hosts.blueprint % len(choices)),
            "rent_of_keeping": (-rises[..., -1] / 6).tanh() * ~hosts.fossil,
            "contribution": ((now.accuracy[:, None] - now.accuracy_without) / 40).tanh(),
            "loss_contribution": change(now.loss_without, now.loss[:, None]),
        }
        options = {
            "nonlinear": nonlinear[:-1],
            "offer_size": sizes[:, None, :-1],
            "offer_rent": (rises[..., :-1] / 6).tanh() * ~occupied[..., None],
        }
        return scalars, slots, options

    def observe(self) -> Obs:
        shape = len(self.hosts.rate), BLOCKS, len(SHAPES)
        scalars, slots, options = (
            torch.stack([x.float().expand(shape[:axes]) for x in part.values()], -1)
            for axes, part in enumerate(self.features(), 1)
        )
        return Obs(scalars, slots, options, self.legal())

    # ------------------------------------------------------------------------------------------------ for a learner

    def reset(self, steps_done: int) -> Obs:
        self.steps_done = steps_done
        first = (steps_done // self.args.epochs + rank() * self.num_envs) // self.group_size
        numbers = range(first, first + self.num_envs // self.group_size)
        self.begin([task_id("train", self.args.seed, number) for number in numbers], self.group_size)
        return self.observe()

    def reward(self, epoch: Epoch) -> Tensor:
        """Less the accuracy at the start, which no action changes."""
        return (
            REWARD_UNIT
            * self.reward_scale
            * (epoch.accuracy - epoch.rent - self.measured[0].accuracy)
            / self.args.epochs
        )

    def step(self, actions: Tensor) -> Step:
        reward = self.reward(self.play_epoch(actions))
        done = torch.full((self.num_envs,), self.done)
        if not self.done:
            return Step(self.observe(), reward, done, torch.zeros_like(done))
        finished = self.finished()
        obs = self.reset(self.steps_done + self.args.num_envs * self.args.epochs)
        return Step(obs, reward, done, torch.zeros_like(done), finished)

    def whole_log(self) -> Epoch:
        """[epochs, hosts, ...]"""
        return Epoch(*map(torch.stack, zip(*self.log, strict=True)))

    def finished(self) -> list[Finished]:
        whole = self.whole_log()
        ops = whole.actions[..., 0]
        metrics = {
            "charts/validation_score": (whole.accuracy - whole.rent).mean(0),
            "growth/rent": whole.rent.mean(0),
            "growth/germinations": (ops == Op.GERMINATE).sum(0),
            "growth/culls": (ops == Op.CULL).sum(0),
            "growth/fossils": (ops == Op.FOSSILIZE).sum(0),
        }
        rows = torch.stack([self.reward(whole).sum(0), *metrics.values()], 1).tolist()
        return [
            Finished(rank() * self.num_envs + env, paid, len(self.log), dict(zip(metrics, values, strict=True)))
            for env, (paid, *values) in enumerate(rows)
        ]
