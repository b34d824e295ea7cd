"""Delay terms as HDF5 groups. The names here are the file format.

An expression is stored as its operations, never as code. Kernels trust its sizes and indices, so reading checks them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import h5py
import numpy as np

from sddenet.support import hdf5, limits
from sddenet.tracing.graph import FORMULAS, Graph, Node
from sddenet.tracing.operations import OPERATIONS
from sddenet.tracing.terms import FOREVER, Expression, Term

_FIELDS = {"signal": "signal", "kind": "kind", "steps": "steps", "decay": "decay", "rule": "quadrature"}
_OPTIONAL = {"short": 0.0, "nearest": 0}  # with the values that are left out
_EXPRESSIONS = "delay", "source"
_ARRAYS = {"constant": ("time", "component"), "sum": ("side", "pair")}  # the operations whose detail is an array
Components = Mapping[str, int]  # of "x" and "u"


def write_term(group: h5py.Group, term: Term) -> None:
    hdf5.put_attributes(group, {stored: getattr(term, name) for stored, name in _FIELDS.items()})
    hdf5.put_attributes(group, {name: getattr(term, name) or None for name in _OPTIONAL})
    if term.weights is not None:
        hdf5.put_array(group, "weights", term.weights, "time", "point", "output", "component")
    for name in _EXPRESSIONS:
        if expression := getattr(term, name):
            _write_expression(group.create_group(name), expression)


def _write_expression(group: h5py.Group, expression: Expression) -> None:
    numbers, entries = {node: i for i, node in enumerate(expression.nodes)}, []
    for node, number in numbers.items():
        formula = next((name for name, text in FORMULAS.items() if text == node.formula), None)
        entry = {"op": node.op, "size": int(node.size), "args": [numbers[arg] for arg in node.args], "formula": formula}
        if node.op == "term":
            write_term(group.create_group(str(number)), node.detail)
        elif node.op in _ARRAYS:
            hdf5.put_array(group, str(number), node.detail, *_ARRAYS[node.op])
        else:
            entry["detail"] = np.asarray(node.detail).tolist()
        entries.append(entry | {"matrix": node.matrix})
    hdf5.put_json(group, "operations", {"first": expression.first, "nodes": entries})


def _is_count(value: Any, low: int = 0, high: int = limits.VALUES) -> bool:
    return type(value) is int and low <= value <= high


def _pairs_fit(node: Node, source: int) -> bool:
    pairs = node.detail
    if pairs.dtype.kind != "i" or pairs.ndim != 2 or len(pairs) != 2:
        return False
    return bool(np.all((pairs >= 0) & (pairs < [[node.size], [source]])))


def _product_fits(node: Node, left: int, right: int) -> bool:
    rows, depth, cols = node.detail
    return all(map(_is_count, node.detail)) and (left, right, node.size) == (rows * depth, depth * cols, rows * cols)


# Whether a node fits the sizes of its arguments.
_FITS: dict[str, Callable[..., bool]] = {
    "constant": lambda node: (
        node.detail.dtype == float and node.detail.shape[1:] == (node.size,) and node.detail.size > 0
    ),
    "view": lambda node, whole: _is_count(node.detail, 0, whole - node.size),
    "join": lambda node, *parts: sum(parts) == node.size,
    "sum": _pairs_fit,
    "matmul": _product_fits,
    "mean": lambda node, each: each == node.size,
    "largest": lambda node, whole: whole % node.size == 0,
    "interp": lambda node, x, knots, values: x == node.size and knots == values,
}


def _node_fits(node: Node, components: Components) -> bool:
    if node.op in OPERATIONS:
        spread = all(arg.size == node.size or (arg.op, arg.size) == ("constant", 1) for arg in node.args)
        return (
            spread and len(node.args) == len(OPERATIONS[node.op].adjoints) and (not node.formula or len(node.args) == 2)
        )
    if node.op == "input":
        return not node.args and (node.detail, node.size) == ("u", components["u"])
    if node.op == "term":
        return not node.args and node.size == node.detail.size(components[node.detail.signal])
    return _FITS[node.op](node, *(arg.size for arg in node.args))


def _read_expression(group: h5py.Group, components: Components) -> Expression:
    stored, nodes = hdf5.get_json(group, "operations"), dict[int, Node]()
    for number, entry in enumerate(stored["nodes"]):
        op, detail = entry["op"], entry.get("detail")
        if op == "term":
            detail = read_term(group[str(number)], components)
        elif op in _ARRAYS:
            detail = group[str(number)][()]
        formula = entry["formula"] and FORMULAS[entry["formula"]]
        args, detail = tuple(nodes[arg] for arg in entry["args"]), tuple(detail) if op == "matmul" else detail
        node = nodes[number] = Node(op, entry["size"], args, detail, bool(entry["matrix"]), formula=formula)
        if not (_is_count(node.size, 1) and _node_fits(node, components)):
            raise ValueError("an expression in a delay term is not valid")
    if not _is_count(stored["first"], -limits.VALUES, 0):
        raise ValueError("an expression in a delay term starts at no valid step")
    return Expression(tuple(Graph([nodes[len(nodes) - 1]], "A stored expression").nodes), stored["first"])


def _is_valid(term: Term, components: int) -> bool:
    if not (_is_count(term.steps, FOREVER, limits.STEPS + 1) and 0 <= term.short < 1 and term.nearest in (0, 1)):
        return False
    if term.source and term.source.reads_control != (term.signal == "u"):
        return False
    if term.delay and (term.kind != "lag" or term.delay.output.size != 1 or term.short or term.steps < 1):
        return False
    if term.kind == "weighted" and term.weights is not None:
        shape, width = term.weights.shape, term.source.output.size if term.source else components
        fits = len(shape) in (2, 4) and shape[1] == term.steps + (term.signal == "x") and shape[3:] in ((), (width,))
        return fits and all(shape) and not term.short
    least = {"lag": 0, "memory": FOREVER}[term.kind]
    return term.weights is None and term.steps >= (1 if term.short else least)


def read_term(group: h5py.Group, components: Components) -> Term:
    facts = hdf5.get_attributes(group)
    inner: dict[str, Any] = {name: _read_expression(group[name], components) for name in _EXPRESSIONS if name in group}
    term = Term(
        **{name: facts[stored] for stored, name in _FIELDS.items()},
        **{name: facts.get(name, usual) for name, usual in _OPTIONAL.items()},
        **inner,
        **hdf5.get_arrays(group),
    )
    if term.signal not in components or term.track or term.first or not _is_valid(term, components[term.signal]):
        raise ValueError("a delay term is not valid")
    return term
