import math
from dataclasses import fields, replace

import pytest
from helpers import Garden, parasitised
from properties import given, settings, st

import esper_core as core
from esper_core import WAIT, Action, Op, RewardConfig, Rules, SlotState, Stage, make_reward

MODES = tuple(core.REWARD_MODES)
AMOUNTS = [field.name for field in fields(RewardConfig) if field.name != "reward_mode"]
gammas = st.floats(0, 1)
points = st.floats(-100, 100)


@pytest.fixture(scope="module")
def base():
    return Garden().grower.state


def play(data):
    """A real trajectory under random legal actions, with some epochs ruined."""
    garden = Garden(epochs=10, rules=Rules(min_contribution_points=-100.0))
    states, actions = [garden.grower.state], []
    while not states[-1].done:
        op = data.draw(st.sampled_from(sorted({a.op for a in states[-1].legal})))
        actions.append(data.draw(st.sampled_from([a for a in states[-1].legal if a.op == op])))
        if data.draw(st.integers(0, 9)) == 9:
            garden.host.head[1].bias.data.fill_(math.nan)
        states.append(garden.epoch(actions[-1]))
    return states, actions


def discounted(reward, states, actions, gamma, component=None):
    paid = map(reward, states, actions, states[1:])
    return sum(gamma**t * (parts[component] if component else sum(parts.values())) for t, parts in enumerate(paid))


@settings(max_examples=25)
@given(st.data(), gammas)
def test_stage_shaping_telescopes_and_nothing_beats_waiting_when_nothing_improves(data, gamma):
    states, actions = play(data)
    shaped = make_reward(RewardConfig("shaped"), gamma)
    assert discounted(shaped, states, actions, gamma, "stage") == pytest.approx(0, abs=1e-12)

    first, claimed = states[0], data.draw(st.floats(0, 100))  # whatever the seeds claim to contribute
    flat = {"gain_since_germination": 0.0, "gain_since_blending": 0.0}
    frozen = [
        replace(
            state,
            val_accuracy=first.val_accuracy,
            val_loss=first.val_loss,
            slots=tuple(replace(s, contribution_points=claimed if s.alpha else None, **flat) for s in state.slots),
        )
        for state in states
    ]
    waiting = [replace(first, epoch=epoch) for epoch in range(len(states))]
    for mode in MODES:
        reward = make_reward(RewardConfig(mode), gamma)
        assert discounted(reward, frozen, actions, gamma) <= discounted(reward, waiting, [WAIT] * 10, gamma) + 1e-12


slots = st.builds(
    SlotState,
    stage=st.sampled_from(Stage),
    epochs_in_stage=st.integers(0, 10**6),
    age=st.integers(0, 10**6),
    contribution_points=st.none() | points,
    gain_since_germination=points,
    gain_since_blending=points,
)


def situations(base):
    numbers = {name: st.floats(0, 1e30) for name in ("val_loss", "start_loss")}
    numbers |= {name: st.floats(0, 100) for name in ("val_accuracy", "start_accuracy", "rent_points")}
    numbers |= {"epoch": st.integers(0, base.epochs), "rollbacks": st.integers(0, 3), "slots": st.tuples(slots, slots)}
    legal = (WAIT, Action(Op.FOSSILIZE, 0), Action(Op.FOSSILIZE, 1))
    state = st.fixed_dictionaries(numbers).map(lambda changes: replace(base, legal=legal, **changes))
    return st.tuples(state, st.builds(Action, st.sampled_from(Op), st.integers(0, 1)), state)


@given(data=st.data(), mode=st.sampled_from(MODES), gain=st.floats(0, 50), fall=st.floats(0, 1))
def test_better_accuracy_or_lower_loss_never_lowers_the_reward(base, data, mode, gain, fall):
    before, action, after = data.draw(situations(base))
    gained = [
        replace(
            s,
            contribution_points=None if s.contribution_points is None else s.contribution_points + gain,
            gain_since_germination=s.gain_since_germination + gain,
            gain_since_blending=s.gain_since_blending + gain,
        )
        for s in after.slots
    ]
    better = replace(after, val_accuracy=after.val_accuracy + gain, val_loss=after.val_loss * fall, slots=tuple(gained))
    reward = make_reward(RewardConfig(mode, hacking_penalty=0.0), 1.0)
    assert sum(reward(before, action, better).values()) >= sum(reward(before, action, after).values()) - 1e-9


@given(data=st.data(), mode=st.sampled_from(MODES), gamma=gammas)
def test_any_finite_input_and_config_gives_a_finite_reward(base, data, mode, gamma):
    scales, others = st.floats(0, 1e6, exclude_min=True), st.just(0.0) | st.floats(0, 1e6)
    config = RewardConfig(mode, **{name: data.draw(scales if "scale" in name else others) for name in AMOUNTS})
    assert all(map(math.isfinite, make_reward(config, gamma)(*data.draw(situations(base))).values()))


@given(data=st.data())
def test_penalties_are_bounded_and_one_scale_multiplies_every_component(base, data):
    situation = data.draw(situations(base))
    paid = make_reward(RewardConfig("shaped", reward_scale=1.0), 1.0)(*situation)
    assert -0.2 <= paid["holding"] <= 0 and -0.05 <= paid["action_cost"] <= 0 and -0.5 <= paid["hacking"] <= 0
    for mode in MODES:
        once, twice = (make_reward(RewardConfig(mode, reward_scale=scale), 1.0)(*situation) for scale in (1.0, 2.0))
        assert twice == pytest.approx({name: 2 * value for name, value in once.items()})


def test_each_mode_pays_the_hand_computed_amount(base):
    before = replace(base, epoch=11, start_accuracy=10.0, val_accuracy=50.0, start_loss=2.0, val_loss=1.0)
    after = replace(before, epoch=12, val_accuracy=53.0, val_loss=0.9, rent_points=1.0)
    for config, expected in (
        (RewardConfig("score"), 0.2),
        (RewardConfig("loss"), 0.4),
        (RewardConfig("sparse"), 4.2),
        (RewardConfig("sparse", sparse_scale=100.0), 420.0),
        (RewardConfig("shaped"), 4.2),
    ):
        assert sum(make_reward(config, 1.0)(before, WAIT, after).values()) == pytest.approx(expected)
    assert sum(make_reward(RewardConfig("sparse"), 1.0)(before, WAIT, replace(after, epoch=11)).values()) == 0


@pytest.mark.parametrize(
    ("contribution", "since_germination", "since_blending", "expected"),
    [(None, 5, 5, 0), (-3, 5, 5, -3), (4, 9, 9, 4), (9, 4, 4, 6), (9, -1, 1, 0), (9, 4, -1, 6 / (1 + math.exp(3)))],
)
def test_credit_is_the_contribution_that_progress_bears_out(contribution, since_germination, since_blending, expected):
    gains = {"gain_since_germination": since_germination, "gain_since_blending": since_blending}
    assert core.credit(SlotState(contribution_points=contribution, **gains)) == pytest.approx(expected)


def test_the_detectors_fire_on_a_parasitic_seed():
    state = parasitised()
    assert state.rollbacks == 0 and state.slots[1].stage == Stage.PROBATIONARY
    assert core.is_ransomware(state.slots[1]) and core.is_hacking(state.slots[1])
    assert Action(Op.FOSSILIZE, 1) not in state.legal


def test_the_detectors_stay_quiet_on_a_helpful_seed():
    garden = Garden(host=core.cnn_host(1, 4, (8, 8), {"blind": [0, 1]}))
    slot = garden.plant(0, "cnn.conv_light", wait=4, batches=8).slots[0]
    assert slot.contribution_points > 1
    assert not core.is_ransomware(slot) and not core.is_hacking(slot)
