"""Choose places for slots in a model that does not name any."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor, nn

import esper_core as core
from esper_core import UserError
from esper_harness.growth.batches import Example
from esper_harness.growth.host_calls import output_part, own_modules, own_parameters
from esper_harness.growth.lora_seeds import layer_problems, named_layers
from esper_harness.growth.seed_sets import SeedSet
from esper_harness.growth.tracing import MATRIX_LAYERS, Call, opening_norm, slot_problems

NOT_A_PLACE = (nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d, nn.Flatten, nn.Dropout, nn.Dropout2d, core.GlobalPool)
OUTSIDE_THE_BLOCKS = (nn.Embedding, nn.LayerNorm, nn.RMSNorm)


def ancestors(name: str) -> list[str]:
    path = name.split(".")
    return [".".join(path[:depth]) for depth in range(1, len(path))]


def evenly_spread(names: Sequence[str], most: int) -> list[str]:
    count = min(len(names), most)
    return [names[round(i * (len(names) - 1) / max(1, count - 1))] for i in range(count)]


class Outline:
    """A host's modules, as one forward pass shows them."""

    def __init__(self, host: nn.Module, calls: Sequence[Call]) -> None:
        self.modules = own_modules(host)
        layers = (name for name, module in self.modules.items() if isinstance(module, MATRIX_LAYERS))
        self.with_matrix_layers = {outer for name in layers for outer in (name, *ancestors(name))}
        self.problems = slot_problems(host, calls)
        self.calls = {call.name: call for call in calls}
        self.logits = output_part(calls[-1].output, "logits")
        self.last_layer = max((call.finished for call in calls if isinstance(call.module, MATRIX_LAYERS)), default=0)

    def usable(self, name: str) -> bool:
        return not self.problems.get(name, "the host itself")

    def output(self, name: str) -> Tensor:
        return core.main_output(self.calls[name].output)

    def is_output(self, name: str) -> bool:
        """Whether it ends in the last layer with weights, or after it, and has the width of the logits."""
        if self.logits is None or self.calls[name].finished < self.last_layer:
            return False
        output = self.output(name)
        widths = {self.logits.shape[1], self.logits.shape[-1]} if self.logits.ndim > 1 else {1}
        return output.numel() == self.logits.numel() or bool(widths & {output.shape[1], output.shape[-1]})

    def has_weights(self, name: str) -> bool:
        return name in self.with_matrix_layers

    def size(self, name: str) -> int:
        return sum(p.numel() for p in own_parameters(self.modules[name]))

    def in_order(self, names: Sequence[str]) -> list[str]:
        return sorted(names, key=lambda name: self.calls[name].finished)

    def parts(self, name: str) -> list[str]:
        """The children that can have a slot; any other child is opened."""
        names = [f"{name}.{child}".lstrip(".") for child, _ in self.modules[name].named_children()]
        return [part for n in names if n in self.modules for part in ([n] if self.usable(n) else self.parts(n))]

    def ends_among(self, parts: list[str]) -> list[str]:
        parts = self.in_order([name for name in parts if not isinstance(self.modules[name], NOT_A_PLACE)])
        first = next((i for i, name in enumerate(parts) if self.has_weights(name)), len(parts))
        found = [a for a, b in zip(parts[first:], parts[first + 1 :], strict=False) if self.has_weights(b)]
        found = [name for name in (*found, *parts[-1:]) if not self.is_output(name)]
        return [name for name in found if self.output(name).ndim > 2] or found

    def ends_of_blocks(self) -> list[str]:
        """Each last module before the next one with weights. The largest container is opened until there are three."""
        parts = self.parts("")
        while len(self.ends_among(parts)) < 3:
            containers = [name for name in parts if sum(map(self.has_weights, self.parts(name))) > 1]
            if not containers:
                break
            largest = max(containers, key=self.size)
            parts = [name for name in parts if name != largest] + self.parts(largest)
        return self.ends_among(parts)

    def blocks_by_class(self) -> list[list[str]]:
        """For each class, its outermost modules that a container holds. The class with the most parameters is first."""
        parents = {name.rpartition(".")[0] for name in self.modules}
        by_class: dict[type, set[str]] = {}
        for name, module in self.modules.items():
            listed = isinstance(self.container(name), nn.Sequential | nn.ModuleList)
            if not (listed and self.usable(name) and name in parents):
                continue
            has_matrix = any(p.ndim > 1 for p in own_parameters(module))  # GPT-2's layers are no nn.Linear
            names = by_class.setdefault(type(module), set())
            if has_matrix and names.isdisjoint(ancestors(name)) and not self.is_output(name):
                names.add(name)
        classes = [self.in_order(list(names)) for names in by_class.values() if names]
        return sorted(classes, key=lambda names: -sum(map(self.size, names)))

    def container(self, name: str) -> nn.Module | None:
        return self.modules.get(name.rpartition(".")[0])

    def stacks(self) -> list[list[str]]:
        """The largest class of repeated blocks, and any list of layers apart from it, such as an encoder's."""
        classes = self.blocks_by_class()
        stacks = [names for names in classes if len(names) > 1][:1]
        for names in classes:
            taken = {name for stack in stacks for name in stack}
            around = {outer for name in taken for outer in (name, *ancestors(name))}
            apart = [name for name in names if name not in around and taken.isdisjoint(ancestors(name))]
            if layers := [name for name in apart if isinstance(self.container(name), nn.ModuleList)]:
                stacks.append(layers)
        return stacks if sum(map(len, stacks)) > 1 else []


def pick_slots(host: nn.Module, calls: Sequence[Call], seeds: SeedSet) -> list[str]:
    """Evenly spread in each of the model's stacks of blocks or, if it has none, among the ends of its layers."""
    outline = Outline(host, calls)
    ends = outline.ends_of_blocks()
    returns_a_tensor = isinstance(outline.calls[""].output, Tensor)
    is_language_model = any(isinstance(outline.modules[name], OUTSIDE_THE_BLOCKS) for name in ends)
    if seeds.slots_at_stage_ends and returns_a_tensor and not is_language_model:
        stacks = [ends]
    else:
        stacks = outline.stacks() or [ends]
    if not stacks[0]:
        problems = Counter(problem for name, problem in outline.problems.items() if problem and outline.size(name))
        cause = "".join(f"Of its modules, {count} cannot have one: each {why}. " for why, count in problems.items())
        raise UserError(
            f"--slots: found no place for a slot in this host; name some modules. {cause}"
            "A slot must fire once, and get a float tensor with 2, 3 or 4 axes"
        )
    names = [name for stack in stacks for name in evenly_spread(stack, seeds.most_slots)]
    if seeds.pairs_slots:
        norms = (opening_norm(outline.calls[name], calls) for name in names)
        names += [norm.name for norm in norms if norm and outline.usable(norm.name)]
    return names


def pick_layers(host: nn.Module, example: Example, calls: Sequence[Call], names: Sequence[str]) -> list[str]:
    """For seeds that merge: those that are named, or else every matrix layer but the output's and those that train."""
    problems = layer_problems(host, example, calls)
    if names:
        return named_layers(names, problems)
    outline = Outline(host, calls)
    layers = [name for name, problem in problems.items() if name and not problem and not outline.is_output(name)]
    if not layers:
        raise UserError("identity.lora needs a Linear, Conv1D or Conv2d before the output, with a weight of its own")
    return [name for name in layers if not host.get_parameter(f"{name}.weight").requires_grad] or layers
