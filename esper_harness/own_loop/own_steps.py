"""What the callbacks of Trainer and Lightning share: measuring through the user's own step, and a light checkpoint."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from esper_harness.growth.host_calls import Outcome, slots_of
from esper_harness.own_loop.anchoring import adapters_are_disabled
from esper_harness.own_loop.grower import Grower


def run_step(host: nn.Module, step: Callable[[], Tensor]) -> Outcome:
    """`step` gives the loss. The output is the host's first; or, if only its parts are called, the last of theirs.

    A pass with the seeds or the adapters off gives a reference, and is not the model's output.
    """
    outputs: dict[nn.Module, Any] = {}
    parts_off: dict[nn.Module, int] = {}
    slots = slots_of(host)

    def note(module: nn.Module, args: Any, output: Any) -> None:
        off = sum(slot.muted for slot in slots) + bool(adapters_are_disabled(host))
        if off < parts_off.get(module, off + 1):
            outputs[module] = output
            parts_off[module] = off

    parts = [part for part in host.children() if next(part.parameters(), None) is not None]
    with ExitStack() as hooks:
        for module in (host, *parts):
            hooks.enter_context(module.register_forward_hook(note))
        loss = step()
    return Outcome(outputs.get(host, next(reversed(outputs.values()), None)), loss)


def checkpoint_state(grower: Grower) -> dict[str, Any]:
    """Without the governor's copy of the weights, if the checkpoint's own can serve as the last good ones."""
    state = grower.state_dict()
    return state if state["excess"] > 1 else state | {"snapshot": {}}
