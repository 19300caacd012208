import pytest
import torch
from helpers import growth_batch, noise_for, replay
from torch import nn

import ppo_lstm_factored as ppo
from esper_harness.base import load_checkpoint
from esper_harness.controllers.encoding import encode, growth_spec
from esper_harness.controllers.saved_agents import load_agent
from esper_harness.growth import Features, observe


def richer(state):
    """Each part gets a new feature at its front, and the old ones in reverse."""
    seen = observe(state)

    def extended(features, name):
        return {name: state.epoch / 7} | dict(reversed(features.items()))

    options = [[extended(option, "new_offer") for option in slot] for slot in seen.options]
    return Features(extended(seen.scalars, "new_scalar"), [extended(slot, "new_slot") for slot in seen.slots], options)


def played(observe, partial):
    states = growth_batch()[2]
    agent = ppo.Agent(growth_spec(states[0], observe))
    load_agent(agent, load_checkpoint("shapes"), partial)
    raw = encode(states, observe, agent.spec)
    unseen = agent.normalizer.sums[0] == 0  # training would fill these in at once
    agent.normalizer.sums[:, unseen] = agent.normalizer.moments(raw)[:, unseen]
    obs = agent.normalizer(raw).apply(lambda x: x[:, None].expand(-1, 4, *x.shape[1:]))
    return agent, replay(agent, obs, noise=noise_for(obs))


def test_with_new_features_an_agent_at_first_acts_as_before_and_can_learn_them():
    with pytest.warns(UserWarning, match="new features start with zero weights: new_offer, new_scalar, new_slot$"):
        agent, now = played(richer, partial=True)
    _, before = played(observe, partial=False)
    assert torch.equal(now.actions, before.actions) and (now.actions[..., 0] == 1).any()
    assert torch.allclose(now.logprob, before.logprob, atol=1e-4) and torch.allclose(now.value, before.value, atol=1e-4)
    now.logprob.sum().backward()
    assert agent.encoder[0].weight.grad[:, 0].any()


def test_a_feature_that_is_gone_is_named():
    def poorer(state):
        seen = observe(state)
        del seen.scalars["plateau"]
        return seen

    with pytest.warns(UserWarning, match="features that are gone are left out: plateau$"):
        played(poorer, partial=True)


def test_a_replaced_module_starts_anew_and_the_others_are_loaded():
    agent = ppo.Agent(growth_batch()[0])
    agent.lstm[0] = nn.GRUCell(64, 64)
    fresh = agent.lstm[0].weight_hh.clone()
    with pytest.warns(UserWarning, match=r"modules start anew: lstm\.0$"):
        load_agent(agent, load_checkpoint("shapes"), partial=True)
    assert torch.equal(agent.lstm[0].weight_hh, fresh)
    assert torch.equal(agent.op_head.weight, load_checkpoint("shapes")["agent"]["op_head.weight"])
