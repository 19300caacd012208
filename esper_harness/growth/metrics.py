"""The loss and the metric that suit a model's outputs and labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import esper_core as core
from esper_core import UserError
from esper_harness.base.nested import all_tensors
from esper_harness.growth.batches import unpack
from esper_harness.growth.host_calls import call_host, inspecting, model_output, output_part
from esper_harness.growth.whole_set import IGNORED, Metric, Result, Results, Scorer, Weights

VOID = 255  # a label that does not count, in masks of 0 and 1


@dataclass(frozen=True, slots=True)
class Objective:
    """Turns batches into sums, and sums into points. This one has only a loss, and measures its fall from the start."""

    loss_function: core.LossFunction | None = None
    name = "loss reduction"

    def default_loss(self, output: Any, labels: Any) -> Tensor:
        if labels is None:
            raise UserError("the model returns no loss, so a batch must be (inputs, labels), or pass loss_function=")
        raise UserError("the model returns no loss, and its labels match no usual one; pass loss_function=")

    def loss(self, output: Any, labels: Any) -> Tensor:
        if self.loss_function is not None:
            return self.loss_function(model_output(output), labels)
        own = output_part(output, "loss")
        return self.default_loss(output, labels) if own is None else own

    def sums(self, output: Any, labels: Any) -> list[Tensor | float]:
        """The batch's weight, then whatever `points` needs."""
        candidates = [labels, output_part(output, "logits"), *all_tensors([labels, output])]
        return [next((len(x) for x in candidates if isinstance(x, Tensor) and x.ndim), 1)]

    def tally(self, output: Any, labels: Any) -> Tensor:
        """[weight x loss, *sums]. Tallies add up over batches and over ranks."""
        loss = self.loss(output, labels).float().mean()
        sums = [torch.as_tensor(x, dtype=torch.float32, device=loss.device) for x in self.sums(output, labels)]
        weighted = torch.where(sums[0] > 0, sums[0] * loss, 0.0)  # a batch with no label that counts has a NaN loss
        return torch.cat([x.flatten() for x in (weighted, *sums)])

    def labels(self, tally: Sequence[float]) -> float:
        """How many counted."""
        return tally[1]

    def mean_loss(self, tally: Sequence[float]) -> float:
        if self.labels(tally) == 0:
            raise UserError("no validation label counts: they are all ignored")
        return tally[0] / tally[1]

    def points(self, tally: Sequence[float], start_loss: float) -> float:
        return 100 * (start_loss - self.mean_loss(tally)) / max(abs(start_loss), 1e-12)


@dataclass(frozen=True, slots=True)
class OwnMetric(Objective):
    """The user's metric, of the whole set. `base` supplies the loss."""

    base: Objective = Objective()
    scorer: Scorer | None = None
    name = "own metric"

    def loss(self, output: Any, labels: Any) -> Tensor:
        return self.base.loss(output, labels)

    def sums(self, output: Any, labels: Any) -> list[Tensor | float]:
        return self.base.sums(output, labels)[:1]

    def points(self, tally: Sequence[float], start_loss: float) -> float:
        return tally[2]


class Tallies:
    """Those of one pass over the batches. If `rows` raises `NeedsMoreRoom`, make the pass again."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.by_batch: list[Tensor] = []
        self.results = Results(objective.scorer) if isinstance(objective, OwnMetric) and objective.scorer else None

    def add(self, output: Any, labels: Any) -> None:
        tally = self.objective.tally(output, labels)
        self.by_batch.append(tally)
        if self.results is not None:
            (samples,) = Objective.sums(self.objective, output, labels)
            self.results.add(
                Result(model_output(output), labels), Weights(float(samples), float(tally[1])), tally.device
            )

    def rows(self, ranks: Any = None) -> Tensor:
        """[batches, numbers], whose sum is the set's tally. A user's metric stands in the first row."""
        rows = torch.stack(self.by_batch)
        if self.results is None:
            return rows
        rows = F.pad(rows, (0, 1))
        rows[0, -1] = self.results.value(rows.device, ranks)
        return rows


@dataclass(frozen=True, slots=True)
class Accuracy(Objective):
    """Of class logits, over the labels that count."""

    classes: int = 2
    class_axis: int = -1
    shifted: bool = False  # each position predicts the next one's label, as in a causal language model
    name = "accuracy"

    def rows(self, output: Any, labels: Tensor) -> tuple[Tensor, Tensor]:
        """[predictions, classes], and each one's label or row of probabilities."""
        logits = logits_of(output).movedim(self.class_axis, -1)
        soft = labels.is_floating_point() and labels.numel() == logits.numel()
        labels = labels.movedim(self.class_axis, -1) if soft else labels.reshape(logits.shape[:-1]).long()
        if self.shifted:
            logits = logits[:, :-1]
            labels = labels[:, 1:]
        return logits.flatten(0, -2), labels.flatten(0, -2 if soft else -1)

    def default_loss(self, output: Any, labels: Tensor) -> Tensor:
        logits, labels = self.rows(output, labels)
        return F.cross_entropy(logits.float(), labels)

    def sums(self, output: Any, labels: Tensor) -> list[Tensor | float]:
        logits, labels = self.rows(output, labels)
        labels = labels.argmax(1) if labels.ndim == 2 else labels
        ignored = getattr(self.loss_function, "ignore_index", IGNORED)
        counts = (labels >= 0) & (labels < self.classes) & (labels != ignored)
        return [counts.sum(), (counts & (logits.argmax(1) == labels)).sum()]

    def points(self, tally: Sequence[float], start_loss: float) -> float:
        return 100 * tally[2] / tally[1]


@dataclass(frozen=True, slots=True)
class BinaryAccuracy(Objective):
    """One output for each label of 0 or 1."""

    probabilities: bool = False  # whether the outputs have been through a sigmoid
    name = "binary accuracy"

    def default_loss(self, output: Any, labels: Tensor) -> Tensor:
        counts = (labels.flatten() == 0) | (labels.flatten() == 1)
        outputs = logits_of(output).flatten()[counts].float()
        logits = outputs.logit(1e-7) if self.probabilities else outputs
        return F.binary_cross_entropy_with_logits(logits, labels.flatten()[counts].float())

    def sums(self, output: Any, labels: Tensor) -> list[Tensor | float]:
        labels = labels.flatten().long()
        answers = logits_of(output).flatten() > 0.5 * self.probabilities
        return [((labels == 0) | (labels == 1)).sum(), (answers.long() == labels).sum()]

    def points(self, tally: Sequence[float], start_loss: float) -> float:
        return 100 * tally[2] / tally[1]


@dataclass(frozen=True, slots=True)
class RSquared(Objective):
    """100 x R squared. Several targets are pooled, each about its own mean."""

    centre: tuple[float, ...] = (0.0,)  # near the targets' means, so that float32 sums of squares keep their digits
    name = "100 x R squared"

    def default_loss(self, output: Any, labels: Tensor) -> Tensor:
        return F.mse_loss(logits_of(output).flatten().float(), labels.flatten().float())

    def sums(self, output: Any, labels: Tensor) -> list[Tensor | float]:
        targets = labels.reshape(-1, len(self.centre)).float()
        errors = logits_of(output).reshape(targets.shape).float() - targets
        centred = targets - targets.new_tensor(self.centre)
        return [len(targets), errors.square().sum(), centred.square().sum(), centred.sum(0)]

    def points(self, tally: Sequence[float], start_loss: float) -> float:
        _, count, errors, squares, *totals = tally
        spread = squares - sum(total * total for total in totals) / count
        if spread <= 0:
            raise UserError("the validation targets do not vary, so R squared has no meaning; pass metric=")
        return 100 * (1 - errors / spread)


def logits_of(output: Any) -> Tensor:
    logits = output_part(output, "logits")
    assert logits is not None
    return logits


def for_classes(base: Objective, output: Any, labels: Tensor, axis: int) -> Objective:
    plain = Accuracy(base.loss_function, logits_of(output).shape[axis], axis)
    if labels.ndim != 2 or axis != -1 or logits_of(output).ndim != 3 or labels.shape[1] < 2:
        return plain
    # A language model's loss may shift the labels by one. Follow whichever reading comes closer to that loss.
    readings = plain, replace(plain, shifted=True)
    known = labels.masked_fill((labels < 0) | (labels >= plain.classes), IGNORED)
    known = known.masked_fill(known == getattr(base.loss_function, "ignore_index", IGNORED), IGNORED)
    gaps = [float(reading.default_loss(output, known) - plain.loss(output, labels)) for reading in readings]
    return readings[abs(gaps[1]) < abs(gaps[0])]


class SigmoidWatch(TorchFunctionMode):
    """Notes every tensor that is known to hold probabilities: a sigmoid made it, or a loss took it as such."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") in ("sigmoid", "sigmoid_", "special_expit", "binary_cross_entropy"):
            self.seen.append(args[0] if function is F.binary_cross_entropy else result)
        return result

    def holds_probabilities(self, x: Tensor) -> bool:
        return any(torch.equal(p.flatten().float().sort()[0], x.flatten().float().sort()[0]) for p in self.seen)


def for_one_label_each(base: Objective, output: Any, labels: Tensor, batches: core.Batches) -> Objective:
    """As many labels as outputs: class probabilities, yes-or-no answers, or a regression's targets."""
    axis = 1 if labels.ndim > 3 else -1
    binary = True
    distributions = labels.ndim > 1 and labels.shape[axis] > 1 and labels.is_floating_point()
    for y in (unpack(batch, torch.device("cpu"))[1].float() for batch in batches):
        binary &= bool(torch.isin(y, torch.tensor([0, 1, IGNORED, VOID if y.ndim > 2 else 0])).all())
        distributions = distributions and bool((y >= 0).all() and ((y.sum(axis) - 1).abs() < 1e-3).all())
        if not (binary or distributions):
            break
    if distributions:
        return Accuracy(base.loss_function, labels.shape[axis], axis)
    if binary:
        return BinaryAccuracy(base.loss_function)
    columns = labels.float().reshape(-1, labels.shape[1] if labels.ndim == 2 else 1)
    return RSquared(base.loss_function, tuple(columns.mean(0).tolist()))


def by_shape(base: Objective, output: Any, labels: Any, batches: core.Batches) -> Objective:
    logits = output_part(output, "logits")
    if logits is None or not isinstance(labels, Tensor):
        return base
    if labels.numel() == logits.numel() and labels.squeeze().shape == logits.squeeze().shape:
        return for_one_label_each(base, output, labels, batches)
    # Where both would fit: tokens have their classes last, and images first, as torch's losses take them.
    for axis in ((-1, 1) if logits.ndim < 4 else (1, -1)) if logits.ndim > 1 else ():
        if labels.squeeze().shape == logits.select(axis, 0).squeeze().shape:
            classes = torch.arange(logits.shape[axis], device=labels.device)
            if not labels.is_floating_point() or bool(torch.isin(labels, classes).all()):
                return for_classes(base, output, labels, axis)
    return base


@torch.no_grad()
def choose_objective(
    host: nn.Module,
    batches: core.Batches,
    loss_function: core.LossFunction | None,
    metric: Metric | None,
    batch: core.Batch = None,
) -> Objective:
    """From the labels, and from the host's output for one `batch`: by default the first."""
    with inspecting(host):
        inputs, labels = unpack(next(iter(batches)) if batch is None else batch, next(host.parameters()).device)
        with SigmoidWatch() as watch:
            output = call_host(host, inputs)
            if loss_function is not None:
                loss_function(model_output(output), labels)
        objective = by_shape(Objective(loss_function), output, labels, batches)
        if isinstance(objective, BinaryAccuracy):
            objective = replace(objective, probabilities=watch.holds_probabilities(logits_of(output)))
        objective.tally(output, labels)  # so that a loss which cannot work fails here
    return objective if metric is None else OwnMetric(base=objective, scorer=Scorer(metric))
