"""Released controllers, observations and environments do what they did, and pickled models open."""

import json
from pathlib import Path

import pytest
from helpers import SAMPLES, finish, rows, run, start

import heuristic_baseline as baselines
import ppo_lstm_factored as ppo
from esper_harness.growth import observe
from esper_harness.runs.recording import read_recording

V1, V2, V3 = (SAMPLES / f"v{version}" for version in (1, 2, 3))


def stored(file):
    return json.loads(file.read_text())


OPEN_PICKLES = """
import pickle, sys, torch
for name, saved in torch.load(sys.argv[1], weights_only=False).items():
    model = saved["model"]
    assert torch.allclose(model(saved["x"]), saved["output"], atol=1e-5), name
    model.load_state_dict(saved["state_dict"])
    assert torch.allclose(pickle.loads(pickle.dumps(model))(saved["x"]), saved["output"], atol=1e-5), name
    print("opened")
"""


@pytest.mark.parametrize("release", [V2, V3], ids=["v2", "v3"])
def test_models_that_were_pickled_whole_open_with_the_same_outputs_where_only_torch_is_imported(release):
    Path("open.py").write_text(OPEN_PICKLES)
    assert finish(start("open.py", release / "whole_models.pt", cold=True)).count("opened") >= 3


@pytest.mark.parametrize(
    ("release", "name"), [(V1, "shapes"), (V1, "fashion-mnist"), (V2, "general"), (V2, "zoo-clone"), (V3, "general")]
)
def test_a_released_controller_acts_as_it_did(release, name):
    episodes = read_recording(release / f"actions_{name}.jsonl.gz")
    checkpoint = (
        V2 / "general.pt" if (release, name) == (V2, "general") else name
    )  # another controller has that name now
    for episode in episodes:
        controller, memory = ppo.load_controller(checkpoint), None
        for state, action in zip(episode.states, episode.actions, strict=False):
            chosen, memory = controller.act([state], memory)
            assert chosen == [action]
    assert sum(len(set(episode.actions)) > 1 for episode in episodes) > 1


@pytest.mark.parametrize(("release", "name"), [(V1, "shapes"), (V2, "general"), (V3, "general")])
def test_a_released_observation_is_frozen(release, name):
    seen = observe(read_recording(release / f"actions_{name}.jsonl.gz")[0].states[5])
    scalars, slots, options = stored(release / "observation.json")
    for now, then in zip([seen.scalars, *seen.slots, *seen.options[0]], [scalars, *slots, *options], strict=True):
        assert list(now) == list(then) and now == pytest.approx(then)


@pytest.mark.parametrize(
    ("flags", "expected"),
    (stored(V1 / "scores.json") | stored(V3 / "scores.json")).items(),  # V2's are of version 1 of the zoo
    ids=["sgd", "adamw", "text", "zoo"],
)
def test_the_released_environments_give_the_scores_that_they_gave(flags, expected, whole_shapes):
    Path("a.txt").write_text("to be or not to be, that is the question. " * 200)
    run(baselines, flags, "--no-cuda --eval-every 0 --run-dir run", tiny=False)
    # Another processor's rounding may move a few samples across a class boundary.
    tolerances = {"accuracy": 0.5, "twin_accuracy": 0.5, "score": 0.5, "validation_score": 1.0}
    for now, then in zip(rows("run"), expected, strict=True):
        for column, value in then.items():
            assert float(now[column]) == pytest.approx(value, abs=tolerances.get(column, 2e-3)), column
