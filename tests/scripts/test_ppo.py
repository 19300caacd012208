import functools
import math

import pytest
import torch
from helpers import Garden, Recall, curve, events, growth_batch, noise_for, replay, run, same, train_on, weights
from properties import given, settings, st

import ppo_lstm_factored as ppo
from esper_core import Action, Op, RewardConfig, make_reward
from esper_harness.base.checkpoint import load_checkpoint
from esper_harness.base.errors import RunFailure
from esper_harness.controllers.encoding import HEADS, Obs
from esper_harness.controllers.saved_agents import Normalizer, gumbel_noise
from esper_harness.episodes.vector import flat_obs, flat_spec


@pytest.fixture
def losses(monkeypatch):
    """The arguments of every call of the loss."""
    calls, real = [], ppo.ppo_loss
    monkeypatch.setattr(ppo, "ppo_loss", lambda *arguments: calls.append(arguments) or real(*arguments))
    return calls


@pytest.fixture
def forwards(monkeypatch):
    calls, real = [], ppo.Agent.forward

    def forward(self, obs, memory, starts, actions=None, noise=None):
        out = real(self, obs, memory, starts, actions, noise)
        kind = "replay" if actions is not None else "act" if noise is not None else "value"
        seen = {"obs": obs.scalars.clone(), "memory": memory, "out": out, "storage": obs.scalars.untyped_storage()}
        calls.append(seen | {"kind": kind, "grad": torch.is_grad_enabled()})
        return out

    monkeypatch.setattr(ppo.Agent, "forward", forward)
    return calls


@pytest.mark.parametrize(("flags", "solved"), [("", True), ("--feed-forward", False)])
def test_train_learns_a_memory_task_only_with_memory(flags, solved):
    train_on(Recall, "--learning-rate 1e-2 --ent-coef 0.01 --update-epochs 3", flags, updates=20)
    returns = curve("run", "charts/episodic_return")[-100:]
    assert sum(returns) > 95 if solved else sum(returns) < 70


@pytest.mark.parametrize(("flags", "tolerance"), [("", 1e-5), ("lstm_layers=3", 1e-5), ("--amp", 1e-2)])
def test_every_ratio_is_one_before_the_first_gradient_step(losses, flags, tolerance):
    train_on(Recall, "--update-epochs 1 --num-minibatches 1 --learning-rate 0.05", flags, updates=3)
    run(ppo, "--update-epochs 1 --num-minibatches 1 --num-steps 8 --total-timesteps 64 --learning-rate 0.05", flags)
    assert len(losses) == 5
    for out, old, *_ in losses:
        assert ((out.logprob.sum(-1) - old.logprob).exp() - 1).abs().max() < tolerance


def test_the_normaliser_updates_first_and_the_normalised_observation_is_replayed(forwards):
    agent = train_on(Recall, "--num-minibatches 1", updates=1)
    acted = torch.cat([call["obs"] for call in forwards if call["kind"] == "act"])
    assert acted[0, :, 0].mean().item() == pytest.approx(0, abs=1e-6)
    assert acted[0, :, 0].std(correction=0).item() == pytest.approx(1)
    assert torch.equal(forwards[-1]["obs"], acted)
    assert torch.equal(weights("run")["normalizer.sums"], agent.normalizer.sums)
    assert agent.normalizer.sums[0, 0] == 128


def test_the_normaliser_is_frozen_in_evaluation():
    run(ppo, "--run-dir run --eval-episodes 0")
    controller = ppo.load_controller("run")
    controller.act([Garden().grower.state], None)
    (agent,) = controller.agents.values()
    assert same(agent.state_dict(), weights("run"))


def test_a_moving_average_forgets_and_a_constant_feature_stays_silent():
    for momentum, expected in ((1.0, 1.0), (0.5, 0.0)):
        normalizer = Normalizer(flat_spec(2, 2))
        for level in [0.0] * 30 + [10.0] * 30:
            normalizer.update(normalizer.moments(flat_obs(torch.tensor([[level - 1, 3], [level + 1, 3]]), 2)), momentum)
        varied, constant = normalizer(flat_obs(torch.tensor([[10.0, 1e6]]), 2)).scalars[0]
        assert (varied.item(), constant.item()) == pytest.approx((expected, 0), abs=0.03)


def test_a_settled_normaliser_keeps_what_it_knew_and_still_learns_a_constant_or_new_feature():
    def update(rows):
        normalizer.update(normalizer.moments(flat_obs(torch.tensor(rows), 2)))

    normalizer = Normalizer(flat_spec(3, 2))
    update([[-1.0, 3, 0], [1.0, 3, 0]])
    normalizer.sums[:, 2] = 0  # as a warm start leaves a new feature
    normalizer.settle()
    update([[50.0, 5, 10], [70.0, 5, 30]])
    assert normalizer(flat_obs(torch.tensor([[2.0, 6, 40]]), 2)).scalars[0].tolist() == pytest.approx([2, 2, 2])


@pytest.mark.parametrize(("flags", "stays"), [("", True), ("obs_momentum=0.9", False)])
def test_a_warm_start_sees_its_features_as_it_learned_them_unless_they_are_to_move(flags, stays):
    start = train_on(Recall, folder="start").normalizer
    later = train_on(Recall, "--init-from start --seed 2", flags, updates=3).normalizer
    probe = flat_obs(torch.ones(1, 2), 2)
    assert torch.allclose(later(probe).scalars, start(probe).scalars) == stays


def test_gae_matches_hand_computed_values():
    rewards, values = torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([[0.5], [1.0], [1.5]])
    ended = torch.tensor([[False], [True], [False]])
    for bootstrap, expected in ((0.0, [1.25, 1.0, 2.5]), (4.0, [1.75, 3.0, 2.5])):  # termination, truncation
        next_values = torch.tensor([[1.0], [bootstrap], [2.0]])
        assert ppo.gae(rewards, values, next_values, ended, 0.5, 0.5)[:, 0].tolist() == expected


@pytest.mark.parametrize("truncate", [False, True])
def test_only_a_truncation_bootstraps_and_from_the_state_after_the_action(monkeypatch, forwards, truncate):
    seen, real = [], ppo.gae
    monkeypatch.setattr(ppo, "gae", lambda *arguments: seen.append(arguments) or real(*arguments))
    train_on(functools.partial(Recall, truncate=truncate), updates=1)
    _, values, next_values, ended, *_ = seen[0]
    assert torch.equal(next_values[:-1][~ended[:-1]], values[1:][~ended[:-1]])
    if truncate:
        final = next(call for call in forwards if call["kind"] == "value")
        assert torch.equal(next_values[2, ::2], final["out"].value[0, ::2])
        assert torch.equal(final["memory"], forwards[2]["out"].memory)
        assert (final["obs"][0, ::2, 1] > forwards[2]["obs"][0, ::2, 1]).all()  # later in the episode, not reset
    else:
        assert (next_values[ended] == 0).all()


def test_minibatches_are_shuffled_whole_sequences_from_their_stored_memory(forwards, losses):
    train_on(Recall, "--update-epochs 3 --target-kl None")
    acts = [call for call in forwards if call["kind"] == "act"]
    rollout, memory, orders = torch.cat([call["obs"] for call in acts[8:]]), acts[8]["memory"], []
    for call in [call for call in forwards if call["kind"] == "replay"][6:]:
        match = (call["memory"][:, :, :, None] == memory[:, :, None]).all((0, 1, 4))  # [minibatch, envs]
        match &= (call["obs"][:, :, None] == rollout[:, None]).all((0, 3))
        assert match.any(1).all()
        orders.append(call["obs"])
    assert memory.abs().sum() > 0
    assert not torch.equal(orders[0], orders[2])
    assert torch.allclose(orders[0].sum(1) + orders[1].sum(1), rollout.sum(1), atol=1e-5)
    out, old, *_ = losses[-1]
    assert out.value.requires_grad and not torch.allclose(out.value, old.value)
    assert not any(call["grad"] for call in acts)
    assert len({call["storage"].data_ptr() for call in acts}) == 1  # one buffer, allocated once


def test_the_kl_stop_ends_an_update_early():
    train_on(Recall, "--target-kl None", folder="all", updates=1)
    train_on(Recall, "--target-kl 1e-12", folder="stopped", updates=1)
    assert curve("all", "charts/gradient_steps") == [12]
    assert curve("stopped", "charts/gradient_steps") == [2]


def test_the_ratio_is_joint_and_entropy_is_averaged_where_each_head_is_in_use():
    in_use = torch.tensor([[[1.0, 1, 1, 1], [1, 0, 0, 0]]])
    logprob, entropy = -0.1 * in_use, in_use * torch.tensor([1.0, 2, 3, 4])
    out = ppo.Output(None, in_use, logprob, entropy, 2 * entropy, torch.zeros(1, 2), None)
    old = ppo.Targets(torch.zeros(1, 2), torch.zeros(1, 2), torch.ones(1, 2), torch.zeros(1, 2))
    loss, stats = ppo.ppo_loss(out, old, in_use.sum((0, 1)), torch.tensor([0, 0, 0.1, 0]), torch.ones(()), 0.5, 1.0)
    policy = -(math.exp(-0.4) + math.exp(-0.1)) / 2
    assert stats[5:9].tolist() == [1, 2, 3, 4]
    assert loss.item() == pytest.approx(policy - 0.3)


def test_a_head_that_the_op_does_not_use_gets_a_gradient_of_zero():
    spec, obs, _ = growth_batch()
    agent = ppo.Agent(spec)
    out = replay(agent, obs, actions=torch.zeros(6, 4, 4, dtype=torch.long))
    (out.logprob.sum() + out.entropy.sum()).backward()
    moved = {head: any(p.grad.any() for p in ppo.parameter_groups(agent)[head]) for head in HEADS}
    assert moved == {"op": True, "slot": False, "blueprint": False, "blend": False}


def test_entropy_has_head_weights_anneals_and_is_logged_as_a_share():
    run(ppo, "--run-dir run --eval-episodes 0 --ent-coef 0.1 ent_head_weights=[1,2,3,4]")
    assert curve("run", "charts/ent_coef/blueprint") == pytest.approx([0.3, 0.15])
    assert curve("run", "losses/head_entropy/blend")[0] == pytest.approx(math.log(3), abs=0.01)
    assert curve("run", "losses/entropy_share/blend")[0] == pytest.approx(1, abs=0.01)


def test_an_entropy_target_raises_the_coefficient_when_entropy_is_low_and_lowers_it_when_high():
    for target, rises in ((1.0, True), (0.1, False)):
        train_on(Recall, f"--ent-target {target} anneal_ent=false --learning-rate 0.03", folder=str(target), updates=3)
        first, *_, last = curve(str(target), "charts/ent_coef/op")
        assert (last > first) == rises


def test_a_huge_value_gradient_does_not_starve_the_policy_head(monkeypatch):
    norms, real = [], torch.optim.Adam.step

    def step(self):
        head = next(p for p in self.param_groups[0]["params"] if p.shape == (2, 16))
        norms.append(head.grad.norm().item())
        return real(self)

    monkeypatch.setattr(torch.optim.Adam, "step", step)
    for vf_coef in ("0.5", "1e6"):
        train_on(Recall, "--update-epochs 1 --num-minibatches 1 --vf-coef", vf_coef, folder=vf_coef, updates=1)
    assert norms[0] == norms[1] > 0
    assert curve("1e6", "health/grad_norm/value")[0] > 1e4


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.sampled_from([torch.float32, torch.bfloat16, torch.float16]), st.floats(1, 1e3))
def test_masking_is_finite_and_never_samples_an_illegal_action(seed, dtype, gain):
    spec, obs, states = growth_batch()
    torch.manual_seed(seed)
    agent = ppo.Agent(spec, 16)
    agent.op_head.weight.data.mul_(gain)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        out = replay(agent, obs, noise=noise_for(obs, seed))
    assert out.logprob.isfinite().all() and out.entropy.isfinite().all()
    assert all(Action(*a) in state.legal for row, state in zip(out.actions.tolist(), states, strict=True) for a in row)
    assert (out.entropy <= out.max_entropy + 1e-5).all()  # illegal choices enter no mean
    assert out.max_entropy[0, 0, 0].item() == pytest.approx(math.log(2))


def test_acting_reads_no_value_from_the_device():
    spec, obs, _ = growth_batch()
    agent = ppo.Agent(spec, 16).to("meta")  # any sync on a tensor without data raises
    on_meta = obs.apply(lambda x: x.to("meta"))
    starts = torch.zeros(6, 4, dtype=torch.bool, device="meta")
    assert agent(on_meta, agent.initial_memory(4), starts, noise=noise_for(on_meta)).actions.shape == (6, 4, 4)


def test_sampling_follows_the_probabilities():
    spec, obs, _ = growth_batch()
    agent, first = ppo.Agent(spec, 16), obs.apply(lambda x: x[:1, :1].expand(1, 4000, *x.shape[2:]))
    noise = gumbel_noise(1, 4000, obs.legal, torch.Generator().manual_seed(0))
    ops = agent(first, agent.initial_memory(4000), torch.zeros(1, 4000).bool(), noise=noise).actions[..., 0]
    assert (ops == Op.GERMINATE).float().mean().item() == pytest.approx(1 / (1 + math.e), abs=0.03)


@pytest.mark.parametrize(("shape", "group"), [((1, 1), 1), ((5, 4), 1), ((5, 4), 2)])
def test_normalising_advantages_is_safe_for_one_sample_and_a_constant_batch(shape, group):
    assert ppo.normalise_advantages(torch.full(shape, 3.3), group, True).abs().max() < 1e-2


def test_groups_remove_what_the_task_explains():
    advantages = torch.tensor([[101.0, 99.0, -52.0, -48.0]])
    first, second = 1 / 2.5**0.25, 2 / (2 * 2.5**0.5) ** 0.5  # the groups' spreads are 1 and 2, the batch's sqrt(2.5)
    assert ppo.normalise_advantages(advantages, 2, True)[0].tolist() == pytest.approx([first, -first, -second, second])
    assert ppo.normalise_advantages(advantages, 2, False).tolist() == [[1, -1, -2, 2]]


def test_initialisation_is_orthogonal_with_an_open_forget_gate():
    agent = ppo.Agent(growth_batch()[0], 16, lstm_layers=2)
    for layer, gain in ((agent.encoder[0], 2**0.5), (agent.op_head, 0.01), (agent.value_head[2], 1)):
        assert torch.allclose(layer.weight @ layer.weight.T, gain**2 * torch.eye(len(layer.weight)), atol=1e-5 * gain)
    for cell in agent.lstm:
        assert (cell.bias_ih + cell.bias_hh).tolist() == [0] * 16 + [1] * 16 + [0] * 32


def test_the_learning_rate_warms_up_then_decays_and_the_value_clip_follows_the_returns(losses):
    train_on(functools.partial(Recall, pay=lambda reward, _: 1000 * reward), "--learning-rate 3e-3", updates=6)
    assert curve("run", "charts/learning_rate") == pytest.approx([1e-3, 2e-3 * 5 / 6, 2e-3, 1.5e-3, 1e-3, 5e-4])
    assert load_checkpoint("run")["optimizer"]["param_groups"][0]["eps"] == 1e-5
    assert losses[0][4].item() == pytest.approx(0.4 * curve("run", "health/return_std")[0])


def test_every_finished_episode_is_logged_on_a_step_of_its_own():
    train_on(Recall, updates=3)
    steps = [point.step for point in events("run").Scalars("charts/episodic_return")]
    assert len(set(steps)) == len(steps) == 8 * 8 + 8 * 6


def test_no_weight_depends_on_the_number_of_slots():
    spec, obs, _ = growth_batch()
    wide = Obs(obs.scalars, *(x.repeat_interleave(4, axis) for x, axis in zip(obs[1:], (2, 2, 3), strict=True)))
    agent = ppo.Agent(spec)
    assert torch.allclose(replay(agent, wide).value, replay(agent, obs).value, atol=1e-5)


def test_the_reward_gets_the_trainers_gamma(monkeypatch):
    seen = []
    monkeypatch.setattr(
        "esper_harness.growth.seed_sets.make_reward",
        lambda config, gamma: seen.append(gamma) or make_reward(config, gamma),
    )
    run(ppo, "--gamma 0.7 --reward-mode shaped --eval-episodes 0")
    assert seen == [0.7] and not hasattr(RewardConfig(), "gamma")


def nan_between(first, last):
    return functools.partial(Recall, pay=lambda reward, step: reward * (math.nan if first < step <= last else 1))


def test_a_non_finite_update_is_skipped_and_counted():
    agent = train_on(nan_between(8, 16), "--target-kl None", updates=3)
    assert curve("run", "health/skipped_steps") == [0, 12, 0]
    assert all(p.isfinite().all() for p in agent.parameters())


def test_repeated_non_finite_updates_stop_the_run_with_the_last_good_checkpoint():
    with pytest.raises(RunFailure, match="3 updates in a row"):
        train_on(nan_between(8, 999), updates=10)
    assert load_checkpoint("run")["step"] == 128
    assert all(x.isfinite().all() for x in weights("run").values())


def test_what_a_group_shares_does_not_reach_the_critic(monkeypatch):
    targets, real = [], ppo.Targets
    monkeypatch.setattr(ppo, "Targets", lambda *parts: targets.append(real(*parts)) or targets[-1])
    train_on(functools.partial(Recall, pay=lambda reward, _: reward + 100), "--group-size 4", updates=1)
    moves = (targets[0].returns - targets[0].value).unflatten(1, (-1, 4))
    assert moves.mean(2).abs().max() < 1e-3 < moves.abs().max()
