"""From a command line to a run folder, and its verdict."""

from esper_harness.runs.command_line import cli, experiment
from esper_harness.runs.evaluation import evaluate, read_rows
from esper_harness.runs.online import OnlineExperiment, train_and_evaluate
from esper_harness.runs.ppo_metrics import ppo_metrics
from esper_harness.runs.recording import (
    Recording,
    Transitions,
    load_transitions,
    read_recording,
    record,
    write_recording,
)
from esper_harness.runs.run import Run
from esper_harness.runs.run_folder import read_record, resumed_folder
from esper_harness.runs.stream_runs import evaluate_on_stream, stream_experiment

__all__ = [
    "OnlineExperiment",
    "Recording",
    "Run",
    "Transitions",
    "cli",
    "evaluate",
    "evaluate_on_stream",
    "experiment",
    "load_transitions",
    "ppo_metrics",
    "read_record",
    "read_recording",
    "read_rows",
    "record",
    "resumed_folder",
    "stream_experiment",
    "train_and_evaluate",
    "write_recording",
]
