import functools
import gc
import inspect
import os

import pytest
import torch

from esper_harness.tasks.data import dataset
from esper_harness.tasks.data.dataset import SHAPES_COUNTS
from esper_harness.tasks.data.readers import ImageOptions
from esper_harness.tasks.zoo import drawing, training


def pytest_addoption(parser):
    parser.addoption(
        "--device", choices=("cuda", "cpu"), help="where test_gpu.py runs; without it, on a GPU or a stand-in"
    )


def pytest_configure(config):
    if config.getoption("--device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError(f"torch {torch.__version__} finds no GPU. To rehearse: make gpu-check DEVICE=cpu")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ESPER_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    gc.set_threshold(100_000)
    dataset.SHAPES_COUNTS = (2000, 1024, 400)
    dataset.prepare_data("shapes", None, ImageOptions(14), 0)  # other processes find it in the cache


@pytest.fixture(scope="session", autouse=True)
def quick_plumbing():
    """Flushing each file to the disk, and finding each class's source again, are a tenth of a tiny run's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inspect, "getsource", functools.lru_cache(inspect.getsource))
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture
def whole_shapes(monkeypatch):
    """The generated images at their full number, as stored runs have them."""
    monkeypatch.setattr(dataset, "SHAPES_COUNTS", SHAPES_COUNTS)
    monkeypatch.setenv("ESPER_CACHE", f"{os.environ['ESPER_CACHE']}/whole")


@pytest.fixture(scope="module", autouse=True)
def settled_imports():
    """The collector would walk the half million objects of the imported libraries again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def brief_zoo(monkeypatch):
    """The same zoo with two steps an epoch, few samples and hardly any pretraining."""
    for name in ("MLP_STEPS", "OTHER_STEPS"):
        monkeypatch.setattr(drawing, name, (2,))
    sizes = {"PRETRAINING_STEPS": 3, "TEST_SAMPLES": 64, "FINAL_VALIDATION_SAMPLES": 64, "FINAL_VALIDATION_FACTOR": 1}
    for name, value in sizes.items():
        monkeypatch.setattr(training, name, value)


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_timeline(request, monkeypatch):
    """Drawing it is a third of a tiny run's time."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("esper_harness.runs.evaluation.draw_timeline", lambda *arguments: None)


@pytest.fixture
def refused(capsys):
    """Run a script that must end with this status, and return its message."""
    from helpers import run

    def check(script, *flags, status=2, **options):
        with pytest.raises(SystemExit) as ended:
            run(script, *flags, **options)
        message = capsys.readouterr().err
        assert ended.value.code == status, message
        assert "Traceback" not in message
        return message

    return check
