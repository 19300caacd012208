"""The never-grown twins, and their cache."""

from pathlib import Path

from helpers import environment

from esper_core import WAIT
from esper_harness.episodes import twins

HOST = "from esper_core import cnn_host\ndef build(num_classes):\n    return cnn_host(1, num_classes, (4, 4), {})\n"


def test_a_cached_twin_is_keyed_by_all_that_affects_it_and_nothing_else():
    def key(*flags, task=0, split="test"):
        return twins.twin_key(environment(*flags).setup, task, split)

    changes = ["--epochs 5", "--host-lr 0.1", "--host-batches 2", "--host-batch-size 8", "--host-val-size 8", "--amp"]
    changes += ["--host-optimizer adamw", "--host-max-grad-norm 2", "--host-image-size 8", "--host-kinds faint+loud"]
    keys = [key(), key(task=10), key(split="val"), *map(key, changes)]
    for code in (HOST, HOST + "# changed\n"):
        Path("model.py").write_text(code)
        keys.append(key("--host model.py:build"))
    assert len(set(keys)) == len(keys)
    assert key("--rent 5 --compute-rent 1 blending_epochs=2 --seed 9 --num-envs 8") == keys[0]


def test_a_twin_is_trained_once(monkeypatch):
    env = environment()
    first = twins.twin(env.setup, 990, "val")
    assert first["curve"] == [env.reset(990).val_accuracy] + [env.play_epoch(WAIT).val_accuracy for _ in range(4)]
    monkeypatch.delattr(twins, "train_alone")
    assert twins.twin(env.setup, 990, "val") == first
