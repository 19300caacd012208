"""Files, checkpoints and intervals."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SAMPLES
from properties import HealthCheck, given, settings, st

from esper_core import UserError
from esper_harness.base import checkpoint
from esper_harness.base.checkpoint import load_checkpoint, save_checkpoint
from esper_harness.base.files import atomic
from esper_harness.base.stats import estimate

V1 = SAMPLES / "v1"


def test_an_interrupted_write_leaves_the_old_file():
    Path("twin.json").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(Path("twin.json")) as file:
        file.write(b"ne")
        raise KeyboardInterrupt
    assert Path("twin.json").read_text() == "old" and os.listdir() == ["twin.json"]


def test_intervals_are_paired_and_count_the_spread_between_seeds():
    tasks = np.random.default_rng(0).normal(0, 10, 400)
    assert estimate(tasks).high - estimate(tasks).mean == pytest.approx(1.96 * tasks.std() / 20, rel=0.1)
    assert estimate(tasks + 1, tasks) == pytest.approx((1, 1, 1))
    assert estimate([tasks + 3, tasks - 1], tasks) == pytest.approx((1, 1 - 2 * 12.706, 1 + 2 * 12.706), rel=0.01)


@pytest.mark.parametrize("seed_spread", [0.0, 0.1, 0.3, 3.0])
def test_two_equal_scripts_with_three_seeds_are_seldom_called_different(seed_spread):
    rng = np.random.default_rng(0)

    def differs():
        luck = rng.normal(0, 5, 200)
        found = estimate(*(luck + rng.normal(0, seed_spread, (3, 1)) + rng.normal(0, 2, (3, 200)) for _ in range(2)))
        return not found.low <= 0 <= found.high

    assert sum(differs() for _ in range(1000)) <= 60


def test_tasks_that_share_a_host_count_as_one():
    hosts = np.random.default_rng(0).normal(0, 1, 10)
    shared = estimate(hosts.repeat(20), shared=[f"host {number}" for number in np.arange(10).repeat(20)])
    assert shared == pytest.approx(estimate(hosts))


def test_an_older_checkpoint_migrates_and_a_newer_one_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(checkpoint, "CHECKPOINT_VERSION", 3)
        save_checkpoint(Path("newer.pt"), {})
    assert load_checkpoint(V1 / "run")["seed_set"] == "blended"
    with pytest.raises(UserError, match=r"newer\.pt has format version 3"):
        load_checkpoint("newer.pt")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_flipped_byte_or_cut_is_refused_by_name(data):
    raw = bytearray((V1 / "run/checkpoint.pt").read_bytes())
    position = data.draw(st.integers(0, len(raw) - 1) | st.integers(len(raw) - 100, len(raw) - 1))
    if data.draw(st.booleans()):
        raw[position] ^= data.draw(st.integers(1, 255))
    else:
        del raw[position:]
    Path("broken.pt").write_bytes(raw)
    with pytest.raises(UserError, match=r"broken\.pt is damaged"):
        load_checkpoint("broken.pt")


def test_every_cut_in_the_checksum_or_just_before_it_is_refused():
    raw = (V1 / "run/checkpoint.pt").read_bytes()
    for missing in range(1, 200):
        Path("broken.pt").write_bytes(raw[:-missing])
        with pytest.raises(UserError, match=r"broken\.pt is damaged"):
            load_checkpoint("broken.pt")


def test_a_checkpoint_that_was_edited_and_saved_with_plain_torch_opens():
    torch.save(torch.load(V1 / "run/checkpoint.pt", weights_only=True) | {"step": 7}, "edited.pt")
    assert load_checkpoint("edited.pt")["step"] == 7
