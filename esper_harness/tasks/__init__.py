"""What is trained: `Task`, the built-in ones, the zoo and data; and the flags that choose among them."""

from esper_harness.tasks.environment import Environment
from esper_harness.tasks.settings import (
    MAX_STEPS_AT_ONCE,
    Alerts,
    Count,
    Evaluation,
    Experiment,
    Fraction,
    HostTraining,
    Lifecycle,
    Natural,
    NotNegative,
    Positive,
    Share,
    between,
    flag_names,
)
from esper_harness.tasks.task import Task, task_id
from esper_harness.tasks.zoo.families import ZOO_KINDS

__all__ = [
    "MAX_STEPS_AT_ONCE",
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
    "Task",
    "between",
    "flag_names",
    "task_id",
]
