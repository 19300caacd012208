"""The sets of seeds. A set is its blueprints, and all that goes with them. To add one, add it to `SEED_SETS`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from esper_core import (
    BLUEPRINTS,
    KINDS,
    Action,
    Blueprint,
    Blueprints,
    Branch,
    Onward,
    Op,
    Reward,
    RewardConfig,
    Rules,
    State,
    UserError,
    make_reward,
)
from esper_harness.growth.features import Features, Observe
from esper_harness.growth.flat_optimizer import BETAS
from esper_harness.growth.identity_seeds import BRANCHES, IDENTITY_RULES, onward_offers
from esper_harness.growth.lora_seeds import LORA, LORA_RANK
from esper_harness.growth.observe_blended import observe as observe_blended
from esper_harness.growth.observe_identity import observe as observe_identity
from esper_harness.growth.observe_together import observe as observe_together
from esper_harness.growth.seed_training import SEED_LR, SeedRate
from esper_harness.growth.stream_seeds import STREAM_BRANCHES
from esper_harness.growth.stream_seeds import observe as observe_stream
from esper_harness.growth.thrift import with_thrift


@dataclass(frozen=True, slots=True, eq=False)
class SeedSet(Mapping[str, Blueprint | Branch]):
    """It reads as the table of its blueprints, and goes wherever one is asked for."""

    name: str  # states, recordings and checkpoints carry it
    blueprints: Blueprints
    rules: Rules
    observe: Observe
    op_prior: tuple[float, ...]  # an untrained agent's logits of WAIT, GERMINATE, CULL and FOSSILIZE
    seed_lr: SeedRate  # None takes the host's rate, where that suits
    most_slots: int  # the blocks that get one, in a model which names none
    slots_at_stage_ends: bool = False  # in a plain model; otherwise after its repeated blocks
    pairs_slots: bool = False  # a pre-norm block gets a second slot, where a seed changes what its attention sees
    rank: int = 0  # above 0, the slots are the model's own matrix layers, for seeds of this rank
    thrift: bool = False  # a controller is told at least thrift's rents, and a learner pays them
    betas: tuple[float, float] = BETAS  # Adam's, for seeds that start as the identity
    fossils_learn: bool = True
    data_shifts: bool = False  # so a `Grower` reads and measures all anew before each decision
    also_plays: tuple[str, ...] = ()  # sets whose states its controllers see as if they were of this one

    def __getitem__(self, name: str) -> Blueprint | Branch:
        return self.blueprints[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.blueprints)

    def __len__(self) -> int:
        return len(self.blueprints)

    @property
    def joins_at_once(self) -> bool:
        """Whether all its seeds start as the identity."""
        return all(isinstance(blueprint, Branch) for blueprint in self.values())


# Seeds that incubate, and are then faded in.
BLENDED = SeedSet(
    name="blended",
    blueprints=dict(BLUEPRINTS),
    rules=Rules(),
    observe=observe_blended,
    # An untrained controller keeps what it has planted, so that an episode's score says something about the planting.
    op_prior=(1.0, 0.0, -2.0, 3.0),
    seed_lr=None,
    most_slots=4,
    slots_at_stage_ends=True,
)
# Seeds that start at zero, and join at once.
IDENTITY_BLUEPRINTS = SeedSet(
    name="identity",
    blueprints=dict(BRANCHES),
    rules=IDENTITY_RULES,
    observe=observe_identity,
    # They pay from the first epoch on, and can be removed for as long as they are not fossils.
    op_prior=(0.0, -1.5, -3.5, -3.5),
    seed_lr=SEED_LR,
    most_slots=8,
)
# The same, and one decision can fill any number of slots.
TOGETHER = replace(
    IDENTITY_BLUEPRINTS,
    name="together",
    blueprints={**BRANCHES, **onward_offers(BRANCHES)},
    observe=observe_together,
    most_slots=29,  # an even spread of 29 holds an even spread of 8, so seeds of the other set still have their slots
    pairs_slots=True,
    thrift=True,
    also_plays=("identity",),
)
# A LoRA on each of the host's matrix layers.
MERGING = replace(
    TOGETHER,
    name="lora",
    blueprints={"identity.lora": LORA, **onward_offers({"identity.lora": LORA})},
    rank=LORA_RANK,
    thrift=False,
    also_plays=(),
)
# Small bypasses that come and go, for data that keeps changing.
STREAM = SeedSet(
    name="stream",
    blueprints=dict(STREAM_BRANCHES),
    rules=replace(IDENTITY_RULES, min_contribution_points=-1e9, embargo_epochs=0, cull_harmful=False),
    observe=observe_stream,
    op_prior=(1.0, -0.5, -1.0, -2.5),
    seed_lr=2 * SEED_LR,
    most_slots=3,
    betas=(0.6, 0.9),  # a short memory, since the gradients of before a shift mislead
    fossils_learn=False,
    data_shifts=True,
)
# For a user's table with both kinds. It needs the blended seeds' gates and features.
MIXED = replace(BLENDED, name="mixed", seed_lr=SEED_LR, most_slots=8, slots_at_stage_ends=False)

SEED_SETS = MappingProxyType(
    {seeds.name: seeds for seeds in (BLENDED, IDENTITY_BLUEPRINTS, TOGETHER, MERGING, STREAM, MIXED)}
)
KNOWN_BLUEPRINTS = MappingProxyType({name: seeds[name] for seeds in SEED_SETS.values() for name in seeds})


def with_onward_offers(blueprints: Blueprints) -> SeedSet:
    """These branches as the set `together`. Each gets `NAME_onward`, the offer to plant it in later slots too."""
    singles = {name: b for name, b in blueprints.items() if not isinstance(b, Onward)}
    return replace(TOGETHER, blueprints=singles | onward_offers(singles))


def seed_set(given: Blueprints | None) -> SeedSet:
    """What a user passes as `blueprints`. A plain table stands for the set that has its classes of blueprint."""
    if given is None:
        return BLENDED
    for name, blueprint in given.items():
        is_named = isinstance(blueprint, Branch) or name.startswith(("cnn.", "transformer."))
        if not is_named or blueprint.kind not in KINDS:
            raise UserError(f"blueprint {name!r} must be named cnn.* or transformer.*, with a kind from {KINDS}")
    if isinstance(given, SeedSet):
        if (given.observe, given.thrift) != (named_set(given.name).observe, named_set(given.name).thrift):
            raise UserError(f"a set with another observation than {given.name!r} needs its own name in SEED_SETS")
        return given
    if not all(isinstance(blueprint, Branch) for blueprint in given.values()):
        usual = MIXED if any(isinstance(blueprint, Branch) for blueprint in given.values()) else BLENDED
    else:
        usual = TOGETHER if any(isinstance(blueprint, Onward) for blueprint in given.values()) else IDENTITY_BLUEPRINTS
    return replace(usual, blueprints=dict(given))


def named_set(name: str) -> SeedSet:
    if name not in SEED_SETS:
        raise UserError(f"there is no set of seeds {name!r} in SEED_SETS, which has: {', '.join(SEED_SETS)}")
    return SEED_SETS[name]


def as_told(state: State) -> State:
    """With the rents that a learned controller is told. Its observation and its reward both come from here."""
    return with_thrift(state) if named_set(state.seed_set).thrift else state


def observe(state: State) -> Features:
    """The observation of the state's set of seeds."""
    return named_set(state.seed_set).observe(as_told(state))


def charging_thrift(reward: Reward, scale: float) -> Reward:
    """A planting pays the rent that the controller was told. Otherwise it would learn to ignore that."""

    def charged(before: State, action: Action, after: State) -> dict[str, float]:
        components = reward(before, action, after)
        if action.op != Op.GERMINATE or (told := as_told(before)) is before:
            return components
        seen, true = (state.blueprints[action.blueprint].rent_points[action.slot] for state in (told, before))
        return components | {"thrift": -scale * (seen - true)}

    return charged


def learners_reward(config: RewardConfig, gamma: float) -> Reward:
    """What every learner is paid, unless a user brings a reward of their own."""
    return charging_thrift(make_reward(config, gamma), config.reward_scale)
