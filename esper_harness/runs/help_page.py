"""Regroup a script's flags for --help: those that people need first, then the script's own, then the shared ones."""

import ast
import functools
import inspect
import itertools
import re
import textwrap
from dataclasses import field, fields, is_dataclass, make_dataclass
from typing import Annotated, Any, get_type_hints

import tyro

from esper_harness.tasks.settings import Experiment

__all__: list[str] = []

FIRST = ("env_id", "data", "host", "export", "rent", "compute_rent", "eval_episodes", "seed", "run_dir", "resume")
Flags = dict[str, tuple[str, Any, Any]]  # by name, as `make_dataclass` takes them


def help_texts(kind: type) -> dict[str, str]:
    """The string under each field. Python keeps those only in the source."""
    texts = {}
    for parent in reversed([parent for parent in kind.__mro__ if is_dataclass(parent)]):
        definition = ast.parse(textwrap.dedent(inspect.getsource(parent))).body[0]
        for line, following in itertools.pairwise(getattr(definition, "body", ())):
            match line, following:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    texts[name] = text
    return texts


def flags_of(args: Any) -> Flags:
    texts = help_texts(type(args))
    hints = get_type_hints(type(args), include_extras=True)
    flags = {}
    for name in (item.name for item in fields(args) if not is_dataclass(getattr(args, item.name))):
        hint = Annotated[hints[name], tyro.conf.arg(help=texts.get(name))]  # type: ignore[valid-type]
        flags[name] = name, hint, field(default_factory=functools.partial(getattr, args, name))
    return flags


def grouped_flags(kind: type[Experiment]) -> type:
    args = kind()
    shared = {item.name for item in fields(Experiment)}
    top = flags_of(args)
    nested = {item.name: part for item in fields(args) if is_dataclass(part := getattr(args, item.name))}
    groups = {"algorithm": ("This script's own.", {name: flag for name, flag in top.items() if name not in shared})}
    groups |= {name: (part.__doc__ or "", flags_of(part)) for name, part in nested.items() if name not in shared}
    groups["run"] = "The episodes and the run.", {name: flag for name, flag in top.items() if name in shared}
    groups |= {name: (part.__doc__ or "", flags_of(part)) for name, part in nested.items() if name in shared}
    first = [flags.pop(name) for name in (*args.first_flags, *FIRST) for _, flags in groups.values() if name in flags]
    for name, (about, flags) in groups.items():
        group = make_dataclass(name, flags.values(), namespace={"__doc__": about})
        first.append((name, group, field(default_factory=group)))
    about = re.sub(r"(?m)^(?=python |torchrun )", "\n", kind.__doc__ or "")  # or tyro joins the commands into one line
    return make_dataclass("Args", first, namespace={"__doc__": about})
