"""What is trained: `Task`, the built-in ones, the zoo and data; and the flags that choose among them."""

from esper_core import NotNegative
from esper_harness.tasks.environment import Environment
from esper_harness.tasks.settings import (
    Alerts,
    Count,
    Evaluation,
    Experiment,
    Fraction,
    HostTraining,
    Lifecycle,
    Natural,
    Positive,
    Share,
    StreamOrTask,
    between,
)
from esper_harness.tasks.task import Task, task_id
from esper_harness.tasks.zoo.families import ZOO_KINDS

__all__ = [
    "ZOO_KINDS",
    "Alerts",
    "Count",
    "Environment",
    "Evaluation",
    "Experiment",
    "Fraction",
    "HostTraining",
    "Lifecycle",
    "Natural",
    "NotNegative",
    "Positive",
    "Share",
    "StreamOrTask",
    "Task",
    "between",
    "task_id",
]
