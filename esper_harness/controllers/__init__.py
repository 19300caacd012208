"""Observations as tensors, the shipped agents, and fixed plans."""

from esper_harness.controllers.agent import Agent, Output, layer, load_controller, pick, pool_slots
from esper_harness.controllers.encoding import HEADS, PADDING, Obs, Spec, encode, growth_spec
from esper_harness.controllers.plans import Everywhere, Params, Policy, germinate, tend
from esper_harness.controllers.saved_agents import AgentController, Normalizer, gumbel_noise, start_from

__all__ = [
    "HEADS",
    "PADDING",
    "Agent",
    "AgentController",
    "Everywhere",
    "Normalizer",
    "Obs",
    "Output",
    "Params",
    "Policy",
    "Spec",
    "encode",
    "germinate",
    "growth_spec",
    "gumbel_noise",
    "layer",
    "load_controller",
    "pick",
    "pool_slots",
    "start_from",
    "tend",
]
