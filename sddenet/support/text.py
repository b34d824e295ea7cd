"""Numbers, tables and labels as text."""

from __future__ import annotations

import json
import math
from typing import Any


def plus_minus(value: float, error: float | None) -> str:
    """With as many digits as the error warrants. An error that is not known is NaN or None."""
    if error is None or math.isnan(error):
        return f"{value:.6g} (no error bar)"
    digits = 1 - math.floor(math.log10(error)) if error > 1e-9 * abs(value) else 99
    digits = max(digits, 0) if digits > -9 else 99
    return f"{value:.{digits}f} ± {error:.{digits}f}" if digits <= 9 else f"{value:.8g} ± {error:.2g}"


def table(rows: list[tuple[str, str]]) -> str:
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in rows)


def listed(words: list[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"


def shown(value: Any) -> str:
    """A grid value, as it would be typed."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def label(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={shown(value)}" for name, value in values.items())
