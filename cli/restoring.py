"""The problem that a saved run is scored on: the model as it now is, with the values that training was given."""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import Any

from sddenet.model.parameters import constructor_arguments, parameters
from sddenet.model.traced import Model
from sddenet.problems import PROBLEMS
from sddenet.results import provenance
from sddenet.results.provenance import is_stored, plain
from sddenet.results.result import Result
from sddenet.support import checks
from sddenet.support.text import label, shown

from .loading import POLICY, assemble, build_problem, find_problem, required_arguments

log = logging.getLogger("sddenet")
Values = dict[str, Any]


def _source(saved: Result | None, spec: str | None) -> Any:
    if spec is not None:
        return find_problem(spec)
    if saved and saved.problem["built_in"]:
        return PROBLEMS[checks.choice("problem", saved.problem["name"], PROBLEMS)]
    owner = f"This run was trained on your own {saved.problem['name']}" if saved else "No results file was given"
    raise ValueError(f"{owner}. Name the problem with --problem, as in --problem model.py:Class.")


def _stored(name: str, value: Any) -> Any:
    if not is_stored(value):
        raise ValueError(f"{name} could not be stored in the file. Give it with --set, or use sd.evaluate.")
    return value


def _recorded(source: Any, typed: Values, values: Values) -> Values:
    """Training's --set values, apart from any whose parameter the model has since lost."""
    kept = {name: _stored(name, value) for name, value in typed.items() if name not in values}
    arguments = constructor_arguments(source if isinstance(source, type) else type(source))
    if kept.keys() <= arguments.keys():
        return kept
    problem = assemble(source, {name: value for name, value in (kept | values).items() if name in arguments})
    known = {*arguments, *parameters(problem), *problem._settings}
    return {name: value for name, value in kept.items() if name in known}


def _was_given(then: Values, problem: Any, name: str) -> bool:
    """Whether a saved value that the model no longer arrives at was given to training, or the model has changed."""
    old, now, defaults = then["parameters"][name], plain(getattr(problem, name)), provenance.class_defaults(problem)
    if then["built_in"]:
        return True
    if name not in defaults and (isinstance(now, list) or not is_stored(now)):
        return False  # data that the constructor loads or works out
    if "given" in then and name in defaults and (name not in then["given"] or now == defaults[name]):
        return name in then["given"]
    raise ValueError(
        f"{name} was {shown(old)[:60]} in training and is {shown(now)[:60]} in the model, and the file does not record "
        f"whether it was set then or edited since. Say which to use with --set {name}=VALUE, or use sd.evaluate."
    )


def _inferred(source: Any, then: Values, values: Values) -> Values:
    """The values that training was given, where it ran from Python or its file is of format 1."""
    saved = then["parameters"]
    kept = {n: _stored(n, saved[n]) for n in required_arguments(source) if n in saved and n not in values}
    as_trained = values | {name: saved[name] for name in values if name in saved and is_stored(saved[name])}
    # The constructor's arguments come first, so that what it derives from them is not taken for given.
    for names in constructor_arguments(source if isinstance(source, type) else type(source)), saved:
        problem = assemble(source, kept | as_trained)
        for name in [name for name in names if name in saved and name not in values and hasattr(problem, name)]:
            if plain(getattr(problem, name)) != saved[name] and _was_given(then, problem, name):
                kept[name] = _stored(name, saved[name])
    return kept


def _carried(source: Any, then: Values, values: Values) -> Values:
    """Nothing carries over to another class."""
    kind = source if isinstance(source, type) else type(source)
    if PROBLEMS.get(then["name"]) is not kind and (then["built_in"] or then["name"] != kind.__name__):
        return {}
    return _recorded(source, then["set"], values) if "set" in then else _inferred(source, then, values)


def _changes(then: Values, problem: Any, source: Any, carried: Values, values: Values) -> list[str]:
    """The parameters that differ, and the equations and data that differ for a reason other than the new `values`."""
    now = provenance.describe(Model(problem))
    parts = provenance.computed_differences(then, now)
    if parts and values:
        restored = {name: old for name, old in then["parameters"].items() if name in values and is_stored(old)}
        with suppress(ValueError, TypeError):  # then all are named
            before = provenance.describe(Model(assemble(source, carried | restored)))
            parts = [part for part in parts if part in provenance.computed_differences(then, before)]
    lost = [name for name in then.get("set", ()) if name not in carried and name not in values]
    return provenance.named_differences(then, now) + [f"--set {name} is not carried over" for name in lost] + parts


def problem_of(saved: Result | None, spec: str | None, values: Values) -> tuple[Any, list[str]]:
    """The problem to score on, and how it differs from the one that the run was trained on."""
    if fixed := [name for name in values if name.startswith(POLICY)]:
        raise ValueError(f"{fixed[0]} cannot be changed after training. Leave it out.")
    source = _source(saved, spec)
    carried = _carried(source, saved.problem, values) if saved else {}
    if carried:
        log.info("Keeping from training: %.200s.", label(carried))
    problem = build_problem(source, carried | values, values)
    return problem, _changes(saved.problem, problem, source, carried, values) if saved else []
