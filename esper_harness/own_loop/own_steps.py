"""What the callbacks of Trainer and Lightning share: measuring through the user's own step, and a light checkpoint."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from esper_harness.growth.host_calls import Outcome
from esper_harness.own_loop.grower import Grower

__all__: list[str] = []


def run_step(host: nn.Module, step: Callable[[], Tensor]) -> Outcome:
    """`step` gives the loss. The output is the host's first; or, if only its parts are called, the last of theirs."""
    outputs: dict[nn.Module, Any] = {}

    def note(module: nn.Module, args: Any, output: Any) -> None:
        outputs.setdefault(module, output)

    parts = [part for part in host.children() if next(part.parameters(), None) is not None]
    with ExitStack() as hooks:
        for module in (host, *parts):
            hooks.enter_context(module.register_forward_hook(note))
        loss = step()
    return Outcome(outputs.get(host, next(reversed(outputs.values()), None)), loss)


def checkpoint_state(grower: Grower) -> dict[str, Any]:
    """Without the governor's copy of the weights. After a resume, the checkpoint's own are the last good ones."""
    return grower.state_dict() | {"snapshot": {}}
