"""Batches of any structure, and the metrics that judge them."""

import itertools
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from esper_core import UserError
from esper_harness import Everywhere, Grower, WholeSet
from esper_harness.growth import whole_set

X = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] * X[:, 1] > 0).long()  # no linear host can learn this
Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    x: torch.Tensor
    y: torch.Tensor


class Graph:
    """Opaque, as the batches of graph libraries are."""

    x = X


class Reads(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.body, self.head = read, nn.Linear(4, 16), nn.Linear(16, 2)
        self.requires_grad_(False)

    def forward(self, *args, **kwargs):
        return self.head(self.body(self.read(*args, **kwargs)))


def grow(host, validation, loss_of, steps=48, **options):
    options = {"controller": Everywhere("identity.mlp"), "seed_lr": 0.02, "slots": ["body"]} | options
    grower = Grower(host, None, validation, 4, steps=steps, **options)
    for _ in range(steps):
        (loss := loss_of()).backward()
        grower.step(loss)
    return grower


BATCHES = {
    "a named tuple": ((Pair(X[:, :2], X[:, 2:]), Y), lambda pair: torch.cat([pair.left, pair.right], 1)),
    "a dict as one argument": (({"x": X}, Y), lambda inputs: inputs["x"]),
    "a dict with its labels": ({"x": X, "label": Y}, lambda batch: batch["x"]),
    "labels of another name": ({"x": X, "target": Y}, lambda x: x),
    "three parts": ((X[:, :2], X[:, 2:], Y), lambda left, right: torch.cat([left, right], 1)),
    "a list of ragged samples": (
        ([row.repeat(1 + i % 3, 1) for i, row in enumerate(X)], Y),
        lambda rows: torch.stack([row.mean(0) for row in rows]),
    ),
    "samples on the second axis": (((X, X.repeat(3, 1, 1)), Y), lambda x, layers: x / 2 + layers[2] / 2),
    "strings": (([str(i) for i in range(64)], Y), lambda names: X[[int(name) for name in names]]),
    "an opaque object": ((Graph(), Y), lambda graph: graph.x),
}


@pytest.mark.parametrize("kind", BATCHES)
def test_a_batch_of_any_structure_is_measured_as_the_model_takes_it(kind):
    batch, read = BATCHES[kind]
    host = Reads(read)
    grower = grow(host, [batch], lambda: F.cross_entropy(host.head(host.body(X.clone().requires_grad_())), Y))
    real = 100 * (host.head(host.body(X)).argmax(1) == Y).float().mean().item()
    assert real > 90 and grower.state.val_accuracy == pytest.approx(real) and grower.state.validation_labels == 64


def test_a_batch_that_is_one_object_goes_to_the_users_loss_whole():
    host = Reads(lambda record: record.x)

    def loss_function(output, record):
        return F.cross_entropy(output, record.y)

    batch = Record(X, Y)
    grower = grow(host, [batch], lambda: loss_function(host(batch), batch), loss_function=loss_function)
    assert grower.state.val_loss == pytest.approx(loss_function(host(batch), batch).item(), rel=1e-4)
    assert grower.state.val_loss < 0.3


def test_a_model_that_takes_time_first_has_its_samples_on_the_second_axis():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.rnn, self.head = nn.Linear(4, 8), nn.GRU(8, 8), nn.Linear(8, 2)

        def forward(self, x):
            return self.head(self.rnn(self.body(x))[0][-1])

    host, x = Tagger().requires_grad_(False), X.repeat(5, 1, 1)
    grower = grow(host, [(x, Y)], lambda: F.cross_entropy(host(x), Y), steps=4, validation_samples=16)
    assert grower.model.slots[0].site.layout.batch_axis == 1
    assert grower.state.val_loss == pytest.approx(F.cross_entropy(host(x), Y).item())


@pytest.mark.parametrize("side", [6, 8])
@pytest.mark.parametrize("last", [False, True])
def test_channels_are_found_at_either_end_also_of_a_cube(side, last):
    class Block(nn.Sequential):
        def forward(self, x):
            x = super().forward(x)
            return x.permute(0, 2, 3, 1).contiguous() if last else x

    blocks = Block(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()), nn.Sequential(nn.Tanh(), nn.Flatten())
    host = nn.Sequential(*blocks, nn.Linear(8 * side**2, 2)).requires_grad_(False)
    grower = Grower(host, None, [(torch.randn(64, 3, side, side), Y)], 2, slots=["0"])
    assert grower.model.slots[0].site.layout.feature_axis == (3 if last else 1)


def test_a_model_of_volumes_is_refused_for_its_axes():
    host = nn.Sequential(nn.Conv3d(1, 4, 1), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(4, 2))
    with pytest.raises(UserError, match="5 axes"):
        Grower(host.requires_grad_(False), None, [(torch.randn(64, 1, 2, 2, 2), Y)], 2)


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.repeat((X[:8], Y[:8]))


def test_endless_data_is_sampled_and_a_long_loader_is_not_read_through():
    class Long(Dataset):
        read = 0

        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            Long.read += 1
            return X[index % 64], int(index >= 50_000)

    def labels(validation, **options):
        return Grower(Reads(lambda x: x), None, validation, 2, **options).state.validation_labels

    assert labels(DataLoader(Endless(), None), validation_samples=100) == 100
    assert labels(iter(Endless()), validation_samples=100) == 100
    with pytest.warns(UserWarning, match="no end in sight"):
        assert labels(DataLoader(Endless(), None)) == 1000
    grower = Grower(Reads(lambda x: x), None, DataLoader(Long(), 8), 2, validation_samples=100)
    assert Long.read < 1000 and 30 < sum(int(y.sum()) for _, y in grower.growth.measurer.validation) < 70


@pytest.mark.parametrize("options", [{"steps": 64}, {}])
def test_the_order_of_ragged_batches_does_not_change_the_offers(options):
    batches = [(x, x) for x in (torch.randint(16, (32, length)) for length in (1, 3, 20))]

    def offers(batches):
        host = nn.Sequential(nn.Embedding(16, 24), nn.Linear(24, 16)).requires_grad_(False)
        state = Grower(host, None, batches, 4, Everywhere("identity.conv"), slots=["0"], **options).state
        return {blueprint.name for blueprint in state.blueprints if blueprint.params[0]}

    assert "identity.conv" in offers(batches) and offers(batches) == offers(batches[::-1])


def auc(output, labels):
    scores = output[:, 1] - output[:, 0]
    return 100 * (scores[labels == 1][:, None] > scores[labels == 0]).float().mean()


def by_class(size):
    return list(zip(X[Y.argsort()].split(size), Y.sort().values.split(size), strict=True))


@pytest.mark.parametrize("metric", [auc, WholeSet(auc)])
def test_a_metric_is_that_of_the_whole_set(metric):
    host = Reads(lambda x: x)
    before = auc(host(X), Y).item()
    grower = grow(host, by_class(8), lambda: F.cross_entropy(host(X), Y), metric=metric)
    after = auc(host(X), Y).item()
    assert grower.state.val_accuracy == pytest.approx(after) and after > before + 20
    assert grower.state.slots[0].contribution_points == pytest.approx(after - before, abs=1e-3)


def test_past_a_limit_only_a_metric_that_is_no_mean_has_all_outputs_kept(monkeypatch):
    monkeypatch.setattr(whole_set, "USUAL_BYTES", 200)
    host, sizes = Reads(lambda x: x), []

    def accuracy(output, labels):
        sizes.append(len(labels))
        return 100 * (output.argmax(1) == labels)

    def measured(metric):
        return Grower(host, None, by_class(3), 2, metric=metric).state.val_accuracy

    assert measured(accuracy) == pytest.approx(accuracy(host(X), Y).float().mean().item()) and max(sizes[:-1]) <= 18
    assert measured(auc) == pytest.approx(auc(host(X), Y).item())
    monkeypatch.setattr(whole_set, "MOST_BYTES", 400)
    with pytest.raises(UserError, match=r"validation_samples=.*WholeSet"):
        measured(auc)
    assert measured(WholeSet(auc)) == pytest.approx(auc(host(X), Y).item())


def token_f1(output, labels):
    answers, wanted = output.argmax(-1) == 0, labels == 0
    return 200 * (answers & wanted).sum() / (answers.sum() + wanted.sum())


def masked_token_f1(output, labels):
    return token_f1(output[labels >= 0], labels[labels >= 0])


def whole_sentences(output, labels):
    return 100 * ((output.argmax(-1) == labels).float().mean(1) > 0.45).float().mean()


@pytest.mark.parametrize("metric", [token_f1, masked_token_f1, whole_sentences])
def test_padding_never_changes_the_metric_of_ragged_batches(metric):
    host = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 2)).requires_grad_(False)
    batches = [(torch.randint(9, size), (torch.rand(size) < 1 / size[1]).long()) for size in ((9, 2), (20, 7), (4, 30))]
    outputs, labels = (
        torch.cat([x.flatten(0, 1) for x in part]) for part in zip(*((host(x), y) for x, y in batches), strict=True)
    )
    by_sentence = sum(len(x) * whole_sentences(host(x), y) for x, y in batches) / 33
    expected = by_sentence if metric is whole_sentences else token_f1(outputs, labels)
    assert Grower(host, None, batches, 2, slots=["0"], metric=metric).state.val_accuracy == pytest.approx(
        expected.item()
    )


def test_labels_that_are_lists_of_words_are_joined_too():
    host, words = Reads(lambda x: x), [("no", "yes")[y] for y in Y]
    batches = [(X[i : i + 10], words[i : i + 10]) for i in range(0, 64, 10)]

    def as_numbers(function):
        return lambda output, labels: function(output, torch.tensor([word == "yes" for word in labels]).long())

    grower = Grower(host, None, batches, 2, loss_function=as_numbers(F.cross_entropy), metric=as_numbers(auc))
    assert grower.state.val_accuracy == pytest.approx(auc(host(X), Y).item())


def test_a_list_of_batches_that_is_changed_in_place_is_measured_anew():
    host, batches = Reads(lambda x: x), by_class(16)
    grower = Grower(host, None, batches, 9)
    batches[3][0].neg_()
    expected = F.cross_entropy(host(torch.cat([x for x, _ in batches])), Y.sort().values).item()
    assert grower.end_epoch().val_loss == pytest.approx(expected) != grower.state.start_loss
