"""Printing to streams that lack some characters, as under a Windows code page."""

from __future__ import annotations

import codecs
import io
import sys
import unicodedata

_HANDLER = "sddenet"
_SPELLED = {"±": "+/-", "∫": "integral", "∇": "grad ", "≤": "<=", "≥": ">=", "²": "^2", "³": "^3", "Δ": "Delta "}


def _spelled(character: str) -> str:
    name = unicodedata.name(character, "")
    if name.startswith("GREEK SMALL LETTER"):
        return name.split()[-1].lower()
    return _SPELLED.get(character) or character.encode("ascii", "backslashreplace").decode()


def _spell(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return "".join(map(_spelled, error.object[error.start : error.end])), error.end


def spell_out_missing_characters() -> None:
    """Make the standard streams write "pi" for a π that their encoding lacks, and never fail on one."""
    codecs.register_error(_HANDLER, _spell)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper) and (stream.encoding, stream.errors) != ("utf-8", "surrogateescape"):
            stream.reconfigure(errors=_HANDLER)
