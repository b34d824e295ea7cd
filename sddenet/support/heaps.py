"""Checking the global heaps of an HDF5 file, where its text attributes lie.

They are the one structure without a checksum, and the HDF5 library can loop for ever over a damaged one.
The layout is that of the HDF5 File Format Specification, "Global Heap", with lengths of eight bytes.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import BinaryIO

_SIGNATURE = b"GCOL\x01\0\0\0"
_HEADER = struct.Struct("<8xQ")  # the heap's size, with this header
_ENTRY = struct.Struct("<H6xQ")  # an object's number and size. Number 0 is the free space, and comes last
_ALIGNMENT = 8
_CHUNK = 2**24  # bytes searched at a time


def _starts(stream: BinaryIO, size: int) -> Iterator[int]:
    for offset in range(0, size, _CHUNK):
        stream.seek(offset)
        chunk = stream.read(_CHUNK + len(_SIGNATURE) - 1)
        yield from (offset + match.start() for match in re.finditer(_SIGNATURE, chunk))


def _is_whole(stream: BinaryIO, start: int, size: int) -> bool:
    """Whether the objects have distinct numbers and fill the heap exactly."""
    stream.seek(start)
    header = stream.read(_HEADER.size)
    if len(header) < _HEADER.size or not _HEADER.size < (length := _HEADER.unpack(header)[0]) <= size - start:
        return False
    objects, place, numbers = stream.read(length - _HEADER.size), 0, set()
    while place + _ENTRY.size <= len(objects):
        number, length = _ENTRY.unpack_from(objects, place)
        if number == 0:
            return bool(place + length == len(objects))
        if number in numbers:
            return False
        numbers.add(number)
        place += _ENTRY.size + length + -length % _ALIGNMENT
    return place <= len(objects)


def require_whole_heaps(stream: BinaryIO, size: int) -> None:
    for start in _starts(stream, size):
        if not _is_whole(stream, start, size):
            raise ValueError(f"the text at byte {start:,} is broken")
