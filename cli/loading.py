"""From what was typed to problems and networks."""

from __future__ import annotations

import ast
import dataclasses
import importlib.util
import inspect
import math
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from sddenet.model.parameters import constructor_arguments, rebuilt
from sddenet.model.pde import PDE
from sddenet.model.problem import Problem
from sddenet.model.traced import Model
from sddenet.problems import BUILT_IN, PDES
from sddenet.results.provenance import describe, is_stored, plain_parameters, problem_differences
from sddenet.results.result import Result
from sddenet.support import checks
from sddenet.support.errors import blaming
from sddenet.support.mpi import launched_ranks

NAMED: dict[str, type] = {**BUILT_IN, **PDES}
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
    spec = importlib.util.spec_from_file_location(f"sddenet_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # as for a script, so that it can import its neighbours
    with blaming(path):
        spec.loader.exec_module(module)
    found = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, _BASES) or (isinstance(value, type) and issubclass(value, _BASES) and value not in _BASES)
    }
    own = [key for key, value in found.items() if value.__module__ == spec.name and isinstance(value, type)]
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


def build_problem(source: Any, values: dict[str, Any]) -> Any:
    """A problem or a PDE from its class or an instance, with values as they were typed."""
    values = {name: value for name, value in values.items() if not name.startswith(POLICY)}
    arguments = constructor_arguments(source) if isinstance(source, type) else {}
    if missing := [name for name, item in arguments.items() if item.default is item.empty and name not in values]:
        raise ValueError(f"{source.__name__} has no default for {missing[0]}. Add --set {missing[0]}=VALUE.")

    def convert(name: str, value: Any, current: Any) -> Any:
        return _like(name, value, _example(source, arguments[name]) if name in arguments else current)

    return rebuilt(source, values, convert)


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


def problem_of(saved: Result | None, spec: str | None, values: dict[str, Any]) -> Any:
    """The problem that a run was trained on, with its saved parameters unless `values` changes them."""
    if fixed := [name for name in values if name.startswith(POLICY)]:
        raise ValueError(f"{fixed[0]} cannot be changed after training. Leave it out.")
    if spec is not None:
        source = find_problem(spec)
    elif saved and saved.problem["built_in"]:
        source = BUILT_IN[checks.choice("problem", saved.problem["name"], BUILT_IN)]
    else:
        owner = f"This run was trained on your own {saved.problem['name']}" if saved else "No results file was given"
        raise ValueError(f"{owner}. Name the problem with --problem, as in --problem model.py:Class.")
    kind = source if isinstance(source, type) else type(source)
    if saved is None or (BUILT_IN.get(saved.problem["name"]) is not kind and saved.problem["name"] != kind.__name__):
        return build_problem(source, values)
    kept = {name: value for name, value in saved.problem["parameters"].items() if is_stored(value)}
    unsaved = [name for name in saved.problem["parameters"] if name not in kept and name not in values]
    if unsaved and saved.problem["built_in"]:
        raise ValueError(f"{unsaved[0]} could not be stored in the file. Give it with --set, or use sd.evaluate.")
    return build_problem(source, _overrides(source, kept, values) | values)


def _overrides(source: Any, kept: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """The saved values that the problem would not arrive at by itself. Derived ones then follow `values`."""
    accepted = constructor_arguments(source) if isinstance(source, type) else {}
    required = [name for name, item in accepted.items() if item.default is item.empty]
    overrides = {name: value for name, value in (values | kept).items() if name in required}
    for names in accepted or getattr(source, "__dataclass_fields__", {}), kept:
        own = plain_parameters(build_problem(source, overrides))
        known = [name for name in names if name in kept and (name in own or name in Problem._settings)]
        overrides |= {name: kept[name] for name in known if own.get(name) != kept[name]}
    return overrides


def changes_since(saved: Result, problem: Problem) -> str:
    """How the problem differs from the one that the run was trained on, if at all."""
    return "; ".join(problem_differences(saved.problem, describe(Model(problem))))
