"""Build the `State` that a controller sees: the model's costs, its places, the offers and the legal actions."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import esper_core as core
from esper_core import BLENDS, WAIT, Action, Op, SeedSlot, State, Usage
from esper_harness.growth.flops import FlopMeter
from esper_harness.growth.grown_model import GrownModel, Seed
from esper_harness.growth.measuring import Measurement
from esper_harness.growth.progress import Progress
from esper_harness.growth.seed_sets import SeedSet

HISTORY_EPOCHS = 3
TREND_EPOCHS = 2


@functools.cache  # one object for each action, so that a message of many states pickles it once
def planting(slot: int, blueprint: int, blend: str) -> Action:
    return Action(Op.GERMINATE, slot, blueprint, BLENDS.index(blend))


def bend(curve: list[float], joined: int) -> float:
    """How far the curve's end lies above the trend that it had at `joined`, a straight line in log time."""
    first = max(0, joined - TREND_EPOCHS)
    slope = (curve[joined] - curve[first]) / math.log((1 + joined) / (1 + first))
    return curve[-1] - curve[joined] - slope * math.log(len(curve) / (1 + joined))


def bends(slot: SeedSlot, progress: Progress) -> tuple[float, float]:
    """Of the metric, and of the loss as a share, since this slot's seed joined."""
    joined = progress.epoch - slot.state.age
    if slot.state.alpha == 0 or joined < 1:
        return 0.0, 0.0
    loss_then = max(abs(progress.losses[joined]), 1e-12)
    return bend(progress.metrics, joined), bend(progress.losses, joined) / loss_then


class Offer(NamedTuple):
    """What one blueprint would cost in one slot, if it joined now and stayed."""

    rent_points: float = 0.0
    compute_rent_points: float = 0.0
    flops_share: float = 0.0
    params: int = 0


@dataclass(slots=True)
class Describer:
    model: GrownModel
    blueprints: SeedSet
    flops: FlopMeter
    prices: core.Prices
    epochs: int
    metric_name: str

    def describe(self, progress: Progress, seen: Measurement) -> State:
        usage = self.usage(progress)
        trainable_params = sum(p.numel() for p in self.flops.parameters if p.requires_grad)
        step_flops = self.flops.cost(self.model.present_seeds()).training
        rises = (slot.loss_contribution for slot in seen.slots)
        return State(
            epoch=progress.epoch,
            epochs=self.epochs,
            train_loss=seen.train_loss,
            val_loss=seen.loss,
            val_accuracy=seen.metric,
            start_loss=progress.losses[0],
            start_accuracy=progress.metrics[0],
            loss_history=tuple(progress.losses[-1 - HISTORY_EPOCHS : -1]),
            accuracy_history=tuple(progress.metrics[-1 - HISTORY_EPOCHS : -1]),
            plateau_epochs=progress.plateau_epochs,
            stabilised=progress.stabilised,
            rent_points=self.prices.charge(usage),
            rollbacks=progress.rollbacks,
            slots=tuple(slot.state for slot in self.model.slots),
            places=self.places(seen),
            blueprints=self.blueprint_states(progress, usage),
            legal=self.legal_actions(),
            seed_set=self.blueprints.name,
            metric=self.metric_name,
            compute_rent_points=self.prices.compute_charge(usage),
            train_flops=progress.train_flops,
            twin_flops=progress.twin_flops,
            steps=progress.steps,
            validation_labels=seen.labels,
            host_params=self.model.host_params,
            room_params=self.model.room,
            trainable_share=trainable_params / self.model.host_params,
            prices=(self.prices.rent, self.prices.compute_rent),
            bends=tuple(bends(slot, progress) for slot in self.model.slots),
            groups=tuple(tuple(map(self.model.slots.index, group)) for group in self.model.groups() if len(group) > 1),
            unmeasured_epochs=progress.unmeasured_epochs,
            step_flops=max(step_flops, 1.0) / max(self.flops.cost({}).training, 1.0),
            loss_contributions=tuple(rise if math.isfinite(rise) else 0.0 for rise in rises),
        )

    def usage(self, progress: Progress) -> Usage:
        """For the whole episode: the twin's FLOPs are projected to its end, and the seeds' are those spent so far."""
        twin = self.flops.cost({})
        twin_flops = progress.twin_flops + self.samples_left(progress) * twin.training
        flops = twin_flops + progress.train_flops - progress.twin_flops
        inference = self.flops.cost(self.model.present_seeds()).inference
        return Usage(self.model.params, self.model.host_params, flops, twin_flops, inference, twin.inference)

    def samples_left(self, progress: Progress) -> float:
        """Before the first epoch only ratios are known, so an epoch counts as one sample."""
        per_epoch = progress.samples / progress.epoch if progress.epoch and progress.samples else 1.0
        return per_epoch * (self.epochs - progress.epoch)

    def places(self, seen: Measurement) -> tuple[core.Place, ...]:
        trains = self.flops.host_pass(()).output_has_gradient
        places: list[core.Place] = []
        for i, (slot, found) in enumerate(zip(self.model.slots, seen.slots, strict=True)):
            std, mean = (max(found.std, 1e-6), found.mean) if math.isfinite(found.std + found.mean) else (1e6, 0.0)
            source = slot.site.source_layout
            place = replace(
                slot.site.place,
                log_scale=math.log10(std),
                log_gain=math.log10(std) - (places[-1].log_scale if places else 0.0),
                offset=mean / std,
                dead_share=found.dead_share,
                source_layout=source.kind if source else "",
                source_width=source.width if source else 0,
                trains=trains[i],
            )
            places.append(place)
        return tuple(places)

    def blueprint_states(self, progress: Progress, usage: Usage) -> tuple[core.BlueprintState, ...]:
        samples = self.samples_left(progress)
        present = self.model.present_seeds()
        by_slot = [self.offers(index, present, usage, samples) for index in range(len(self.model.slots))]
        states = []
        for name, blueprint in self.blueprints.items():
            rent_points, compute_rent_points, flops_share, params = zip(*(own[name] for own in by_slot), strict=True)
            state = core.BlueprintState(
                name=name,
                kind=blueprint.kind,
                receptive_field=blueprint.receptive_field,
                failure_penalty=progress.failures.get(self.model.onward.get(name, name), 0.0),
                rent_points=rent_points,
                compute_rent_points=compute_rent_points,
                flops_share=flops_share,
                params=params,
                bypass=blueprint.bypass,
                nonlinear=blueprint.nonlinear,
                onward=name in self.model.onward,
            )
            states.append(state)
        return tuple(states)

    def offers(self, index: int, present: dict[int, Seed], usage: Usage, samples_left: float) -> dict[str, Offer]:
        """Each blueprint's in this slot; where it has no place, nothing.

        An offer takes the place of an identity seed or its group, so that its own offer is the rent of keeping it.
        Controllers of the blended seeds learned on offers that come on top of a slot's seed.
        """
        slots = self.model.slots
        slot = slots[index]
        members = set(self.model.members(index))
        base = usage
        if slot.branch:
            base = replace(usage, params=usage.params - sum(slots[i].state.params for i in members))
        charge = self.prices.charge(base)
        compute_charge = self.prices.compute_charge(base)
        others = {i: seed for i, seed in present.items() if i not in members}
        before = self.flops.cost(others)
        twin_step_flops = max(self.flops.cost({}).training, 1.0)

        offers = dict.fromkeys(self.blueprints, Offer())
        for name, (seeds, params) in self.plantings(index).items():
            after = self.flops.cost(others | seeds)
            grown = Usage(
                params=base.params + params,
                twin_params=usage.twin_params,
                train_flops=usage.train_flops + samples_left * (after.training - before.training),
                twin_train_flops=usage.twin_train_flops,
                inference_flops=usage.inference_flops + after.inference - before.inference,
                twin_inference_flops=usage.twin_inference_flops,
            )
            offers[name] = Offer(
                rent_points=self.prices.charge(grown) - charge,
                compute_rent_points=self.prices.compute_charge(grown) - compute_charge,
                flops_share=(after.training - before.training) / twin_step_flops,
                params=params,
            )
        return offers

    def plantings(self, index: int) -> dict[str, tuple[dict[int, Seed], int]]:
        """For each blueprint that has a place in this slot: the seeds that it would plant, and their parameters."""
        sizes = self.model.sizes[index]
        found = {name: ({index: Seed(name)}, params) for (name, blend), params in sizes.items() if blend == "linear"}
        for name, planted in self.model.onward.items():
            if by_slot := self.model.onward_sizes(index, name):
                found[name] = dict.fromkeys(by_slot, Seed(planted)), sum(by_slot.values())
        return found

    def legal_actions(self) -> tuple[Action, ...]:
        numbers = {name: number for number, name in enumerate(self.blueprints)}
        legal = [WAIT]
        for i, slot in enumerate(self.model.slots):
            legal += [planting(i, numbers[name], blend) for name, blend in self.model.fitting(i)]
            if slot.can_cull():
                legal.append(Action(Op.CULL, i))
            if slot.can_fossilize():
                legal.append(Action(Op.FOSSILIZE, i))
        return tuple(legal)
