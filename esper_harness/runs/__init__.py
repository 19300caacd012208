"""From a command line to a run folder, and its verdict."""

from esper_harness.runs.command_line import cli, experiment
from esper_harness.runs.evaluation import evaluate, read_rows
from esper_harness.runs.learning_curve import LearningCurve
from esper_harness.runs.recording import (
    Recording,
    Transitions,
    load_transitions,
    read_recording,
    record,
    write_recording,
)
from esper_harness.runs.run import Run
from esper_harness.runs.run_folder import read_record, resumed_checkpoint, resumed_folder

__all__ = [
    "LearningCurve",
    "Recording",
    "Run",
    "Transitions",
    "cli",
    "evaluate",
    "experiment",
    "load_transitions",
    "read_record",
    "read_recording",
    "read_rows",
    "record",
    "resumed_checkpoint",
    "resumed_folder",
    "write_recording",
]
