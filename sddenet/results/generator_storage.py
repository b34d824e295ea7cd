"""A generator as HDF5, laid out as docs/results.md says. The fields of its parts are the file format."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import h5py
import numpy as np

from sddenet.series.corrections import FEATURES, Network, heads
from sddenet.series.filters import Correlation, Mean, Variance
from sddenet.series.process import Filters, Process
from sddenet.series.shocks import Shocks
from sddenet.support import hdf5, limits

from .generator import Generator

_DOCUMENTS = "names", "settings", "training", "versions"
_PARTS = {"mean": Mean, "variance": Variance, "correlation": Correlation, "network": Network, "shocks": Shocks}


def write_generator(group: h5py.Group, generator: Generator) -> None:
    for name in _DOCUMENTS:
        hdf5.put_json(group, name, getattr(generator, name))
    hdf5.put_array(group, "data", generator.data, "path", "time", "component")
    for name in "centre", "scale":
        hdf5.put_array(group, name, getattr(generator, name), "component")
    parts = vars(generator.process.filters) | vars(generator.process)
    for name in (name for name in _PARTS if parts[name] is not None):
        own = group.create_group(name)
        for field in fields(parts[name]):
            if np.ndim(value := getattr(parts[name], field.name)):
                hdf5.put_array(own, field.name, value)
            else:
                hdf5.put_attributes(own, {field.name: value})


def _fits_together(generator: Generator) -> bool:
    process, dim = generator.process, generator.dim
    filters, mean = process.filters, process.filters.mean
    vectors = [
        generator.centre,
        mean.intercept,
        mean.reach,
        *vars(filters.variance).values(),
        *vars(process.shocks).values(),
    ]
    fits = all(vector.shape == (dim,) for vector in vectors) and generator.data.shape[2:] == (dim,)
    fits &= mean.source.shape == mean.lag.shape == mean.decay.shape == mean.shape.shape == mean.weights.shape[1:]
    fits &= bool(np.all((mean.source >= 0) & (mean.source < dim) & (mean.lag >= 1) & (mean.lag <= limits.STEPS)))
    fits &= filters.correlation.usual.shape == (dim, dim) and len(generator.labels) == len(mean.weights) == dim
    if network := process.network:
        columns = network.units + FEATURES * dim + 1
        fits &= (network.gates.shape, network.output.shape) == (
            (4 * network.units, columns),
            (len(heads(dim)), columns),
        )
    return fits


def read_generator(group: h5py.Group) -> Generator:
    parts: dict[str, Any] = {
        name: kind(**hdf5.get_arrays(group[name]), **hdf5.get_attributes(group[name]))
        for name, kind in _PARTS.items()
        if name in group
    }
    filters = Filters(parts["mean"], parts["variance"], parts["correlation"])
    generator = Generator(
        Process(filters, parts.get("network"), parts["shocks"]),
        *(group[name][()] for name in ("data", "centre", "scale")),
        **{name: hdf5.get_json(group, name) for name in _DOCUMENTS},
    )
    if not _fits_together(generator):
        raise ValueError("the generator's arrays do not fit together")
    return generator
