"""Safe reading and atomic writing of this project's HDF5 files."""

from __future__ import annotations

import io
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from .files import replacing
from .heaps import require_whole_heaps

FORMAT, VERSION = "sddenet", 2
CHECKSUM = "_crc32"  # ends the name of the attribute that holds a text attribute's
ONE_CHUNK = 2**20  # bytes of an array that is stored whole, which is quicker than letting h5py choose its chunks
_VERSION_1_RULES = "midpoint", "trapezoid"
_DAMAGE = OSError, LookupError, TypeError, ValueError, AttributeError, RuntimeError, OverflowError, SystemError


@contextmanager
def writing(path: Path, kind: str, overwrite: bool) -> Iterator[h5py.File]:
    """The file is built in memory, because HDF5 does not recover from a failed write."""
    image = io.BytesIO()
    with h5py.File(image, "w", libver=("v110", "v110")) as file:  # which checksums headers and attributes
        file.attrs.update(format=FORMAT, format_version=VERSION, kind=kind)
        yield file
    try:
        with replacing(path, overwrite) as temporary:
            temporary.write_bytes(image.getbuffer())
    except OSError as error:
        raise OSError(
            error.errno, f"Cannot write {path}: {error.strerror}. What was there before is unharmed."
        ) from None


def _require_self_contained(file: h5py.File, size: int) -> None:
    """Nothing may lead to another file, load a filter plug-in or unpack to more than is there."""
    links: list[tuple[str, Any]] = []
    file.visititems_links(lambda name, link: links.append((name, link)))
    for name, link in links:
        item = file[name] if isinstance(link, h5py.HardLink) else None
        if isinstance(item, h5py.Dataset):
            layout = item.id.get_create_plist()
            filters = {layout.get_filter(i)[0] for i in range(layout.get_nfilters())}
            if item.is_virtual or item.external or filters - {h5py.h5z.FILTER_FLETCHER32} or item.nbytes > size:
                item = None
        if item is None:
            raise ValueError(f"{name} is a link, or is stored elsewhere or compressed")


@contextmanager
def reading(path: str | os.PathLike[str], *kinds: str) -> Iterator[h5py.File]:
    """Whatever goes wrong while the file is read becomes a ValueError that names it."""
    try:
        stream = Path(path).expanduser().open("rb")
    except OSError as error:
        raise ValueError(
            f"Cannot read {path}: {error.strerror}. Give a file written by `sddenet train` or result.save."
        ) from None
    refusal = None
    try:
        with stream, h5py.File(stream, "r") as file:
            size = os.fstat(stream.fileno()).st_size
            require_whole_heaps(stream, size)
            if str(file.attrs.get("format")) != FORMAT:
                refusal = (
                    "is an HDF5 file, but not one of sddenet's. Give a file written by `sddenet train` or result.save."
                )
            elif (version := file.attrs["format_version"]) > VERSION:
                refusal = f"has format version {version}, and this sddenet reads up to {VERSION}. Upgrade sddenet."
            elif file.attrs["kind"] not in kinds:
                refusal = f"holds a {file.attrs['kind']}, and a {' or '.join(kinds)} is needed here."
            else:
                _require_self_contained(file, size)
                yield file
    except _DAMAGE as error:
        refusal = f"is damaged or is not an sddenet results file ({error}). Restore it from a copy, or train again."
    if refusal:
        raise ValueError(f"{path} {refusal}")


def put_array(group: h5py.Group, name: str, values: Any, *dimensions: str) -> None:
    values = np.asarray(values)
    chunks = values.shape if 0 < values.nbytes <= ONE_CHUNK else None
    dataset = group.create_dataset(name, data=values, chunks=chunks, fletcher32=values.size > 0, track_times=False)
    for axis, label in enumerate(dimensions[: values.ndim]):
        h5py.h5ds.set_label(dataset.id, axis, label.encode())


def put_json(group: h5py.Group, name: str, value: Any) -> None:
    """HDF5 has no checksum for a scalar, so the text carries its own."""
    text = json.dumps(value).encode()
    group.create_dataset(name, data=np.bytes_(text), track_times=False).attrs["crc32"] = zlib.crc32(text)


def get_json(group: h5py.Group, name: str) -> Any:
    text = group[name][()]
    if group[name].attrs.get("crc32") not in (None, zlib.crc32(text)):
        raise ValueError(f"{name} does not match its checksum")
    return json.loads(text)


def put_attributes(group: h5py.Group, values: dict[str, Any]) -> None:
    """None is left out. HDF5 has no checksum for text, so each gets its own."""
    texts = {name: value for name, value in values.items() if isinstance(value, str)}
    group.attrs.update({name: value for name, value in values.items() if value is not None})
    group.attrs.update({name + CHECKSUM: zlib.crc32(text.encode()) for name, text in texts.items()})


def _is_plausible(group: h5py.Group, name: str, text: str) -> bool:
    """Whether text without a checksum is what format 1 could have held. Its readers check the other words."""
    if group.file.attrs["format_version"] != 1:
        return True
    if name == "risk":
        while "settings" not in group and group.name != "/":
            group = group.parent
        return bool(text == get_json(group, "settings")["risk"])
    return name != "rule" or text in _VERSION_1_RULES


def get_attributes(group: h5py.Group) -> dict[str, Any]:
    stored = {name: value.item() if isinstance(value, np.generic) else value for name, value in group.attrs.items()}
    values = {name: value for name, value in stored.items() if not name.endswith(CHECKSUM)}
    for name, text in values.items():
        if name + CHECKSUM in stored:
            if stored[name + CHECKSUM] != zlib.crc32(text.encode()):
                raise ValueError(f"{name} in {group.name} does not match its checksum")
        elif isinstance(text, str) and not _is_plausible(group, name, text):
            raise ValueError(f"{name} in {group.name} cannot be {text!r}")
    return values


def get_arrays(group: h5py.Group) -> dict[str, Any]:
    return {name: item[()] for name, item in group.items() if isinstance(item, h5py.Dataset)}
