"""From what was typed to problems and networks."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from sddenet.model.parameters import constructor_arguments, rebuilt
from sddenet.model.pde import PDE
from sddenet.model.problem import Problem
from sddenet.problems import PDES, PROBLEMS
from sddenet.results.effects import require_effects
from sddenet.results.provenance import note_typed
from sddenet.results.storage import load_kind
from sddenet.support import checks
from sddenet.support.mpi import launched_ranks

from .modules import run_file

NAMED: dict[str, type] = {**PROBLEMS, **PDES}
_BASES = Problem, PDE
POLICY = "policy."
_EXAMPLES = {
    "float": 0.0,
    "int": 0,
    "bool": False,
    "str": "",
    "tuple": (),
    "ndarray": np.zeros(0),
    "NDArray": np.zeros(0),
}
_WORDS = {
    "true": True,
    "false": False,
    "none": None,
    "null": None,
    "inf": math.inf,
    "infinity": math.inf,
    "nan": math.nan,
}


def parse_value(text: str) -> Any:
    """A number, a fraction such as 29/365, true, false, none or a list of these; anything else is text."""

    def value(node: ast.expr) -> Any:
        if isinstance(node, ast.Tuple | ast.List):
            return [value(item) for item in node.elts]
        if isinstance(node, ast.Name):
            return _WORDS[node.id.lower()]
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return -value(node.operand)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
            return value(node.left) / value(node.right)
        return ast.literal_eval(node)

    text = text.strip()
    try:
        return value(ast.parse(text.replace("\N{MINUS SIGN}", "-"), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, TypeError, ArithmeticError, RecursionError):
        return text


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    values = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        name = name.strip().replace("-", "_")
        if not (name and equals and text.strip()):
            raise ValueError(f"{assignment!r} is not of the form NAME=VALUE, such as sigma=0.3.")
        if name in values:
            raise ValueError(f"{name} is set twice. Keep one.")
        values[name] = parse_value(text)
    return values


def _from_file(path: Path, name: str) -> Any:
    if not path.is_file():
        raise ValueError(f"There is no file {path}. Give the problem as FILE.py:Class.")
    module = run_file(path)
    found = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, _BASES) or (isinstance(value, type) and issubclass(value, _BASES) and value not in _BASES)
    }
    own = [key for key, value in found.items() if value.__module__ == module.__name__ and isinstance(value, type)]
    if not found:
        raise ValueError(f"{path} defines no subclass of sddenet.Problem or sddenet.PDE.")
    if not name and len(own) != 1:
        raise ValueError(f"Say which problem, as in {path}:{next(iter(found))}. The file has {', '.join(found)}.")
    return found[checks.choice(f"problem in {path}:", name or own[0], found)]


def find_problem(spec: str) -> Any:
    """The class, or the instance, that `spec` names."""
    if spec.endswith(".py"):
        return _from_file(Path(spec).expanduser(), "")
    file, _, name = spec.rpartition(":")
    if file.endswith(".py"):
        return _from_file(Path(file).expanduser(), name)
    return NAMED[checks.choice("problem", spec.strip().lower(), [*NAMED, "FILE.py:Class"])]


def find_start(spec: str, problem: Any) -> Any:
    """The policy, rule or constant that `--start` names."""
    spec = spec.strip()
    file, _, name = spec.rpartition(":")
    if spec.endswith(".h5") or (Path(spec).is_file() and not spec.endswith(".py")):
        return load_kind(Path(spec).expanduser(), "run")
    if not file.endswith(".py"):
        if isinstance(value := parse_value(spec), int | float | list):
            return value
        if callable(rule := getattr(problem, spec, None)):
            return rule
        raise ValueError(
            f"--start {spec} is no method of {type(problem).__name__}. "
            "Give one's name, a number, a list such as 0.5,1, FILE.h5 or FILE.py:function."
        )
    if not (path := Path(file).expanduser()).is_file():
        raise ValueError(f"There is no file {path}. Give the rule as FILE.py:function.")
    found = {key: value for key, value in vars(run_file(path)).items() if inspect.isfunction(value)}
    return found[checks.choice(f"function in {path}:", name, found)]


def _like(name: str, value: Any, current: Any) -> Any:
    """A typed value, made the kind of thing that it replaces."""
    if value is None:
        return None
    if isinstance(current, bool | np.bool_):
        if value not in (True, False):
            raise ValueError(f"{name} must be true or false, not {value!r}.")
        return bool(value)
    if isinstance(current, int | float | np.number):
        if not isinstance(value, int | float) or isinstance(value, bool) or math.isnan(value):
            raise ValueError(f"{name} must be one number, such as 0.25, not {value!r}.")
        return int(value) if isinstance(current, int | np.integer) and not value % 1 else float(value)
    if isinstance(current, np.ndarray):
        array = checks.real_array(name, value)
        return array.astype(current.dtype) if (array == array.astype(current.dtype)).all() else array
    if isinstance(current, tuple | list):
        items = value if isinstance(value, list) else [value]
        return tuple(items) if isinstance(current, tuple) else items
    return str(value) if isinstance(current, str) else value


def _example(kind: type, argument: inspect.Parameter) -> Any:
    """A value of the sort that an argument takes: its default, or failing that, one that fits its annotation."""
    field = getattr(kind, "__dataclass_fields__", {}).get(argument.name)
    if field and field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    if argument.default is not None and argument.default is not argument.empty:
        return argument.default
    annotation = argument.annotation
    text = annotation.__name__ if isinstance(annotation, type) else re.sub(r"\[.*\]", "", str(annotation))
    choices = {part.strip().rpartition(".")[2] for part in text.split("|")} - {"None"}
    return _EXAMPLES.get(choices.pop()) if len(choices) == 1 else None


def required_arguments(source: Any) -> list[str]:
    arguments = constructor_arguments(source) if isinstance(source, type) else {}
    return [name for name, item in arguments.items() if item.default is item.empty]


def assemble(source: Any, values: dict[str, Any]) -> Any:
    """A problem or a PDE from its class or an instance, with values as they were typed."""
    values = {name: value for name, value in values.items() if not name.startswith(POLICY)}
    arguments = constructor_arguments(source) if isinstance(source, type) else {}
    if missing := [name for name in required_arguments(source) if name not in values]:
        raise ValueError(f"{source.__name__} has no default for {missing[0]}. Add --set {missing[0]}=VALUE.")

    def convert(name: str, value: Any, current: Any) -> Any:
        return _like(name, value, _example(source, arguments[name]) if name in arguments else current)

    problem = rebuilt(source, values, convert)
    note_typed(problem, values)
    return problem


def require_set_values_act(source: Any, grid: dict[str, list[Any]], names: Iterable[str]) -> None:
    if names := [name for name in names if not name.startswith(POLICY)]:
        require_effects(functools.partial(assemble, source), grid, names)


def build_problem(source: Any, values: dict[str, Any], new: Iterable[str] | None = None) -> Any:
    """As `assemble`, but refuses any of the `new` names, by default all, whose value has no effect."""
    require_set_values_act(source, {name: [value] for name, value in values.items()}, values if new is None else new)
    return assemble(source, values)


def network_settings(values: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """What is said of the network: by `policy.NAME` values, and by its own options, which are taken from `options`."""
    typed = {name: options.pop(name, None) for name in ("policy", "hidden", "window", "inputs", "activation")}
    kind = typed.pop("policy")
    settings = {name: parse_value(text) for name, text in typed.items() if text is not None}
    settings |= {"kind": kind.lower()} if kind else {}
    return settings | {name.removeprefix(POLICY): value for name, value in values.items() if name.startswith(POLICY)}


def wants_mpi(flag: bool | None) -> bool:
    if flag is None and launched_ranks() > 1:
        raise ValueError(
            f"This is one of {launched_ranks()} copies started together. Add --mpi to share one run among them, "
            "or --no-mpi if each has a run and a file of its own."
        )
    return bool(flag)
