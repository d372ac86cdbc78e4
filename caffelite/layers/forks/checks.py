"""Checks that several of the forks' layers make."""

import math
from collections.abc import Iterable

import numpy as np

from ...blob import Blob
from ...devices.formats import Array
from ...errors import DataError, ModelError
from ..base import peek


def all_positive(name: str, values: Iterable[float]) -> list[float]:
    values = list(values)
    if bad := [value for value in values if not 0 < value < math.inf]:
        raise ModelError(f"{name} must be finite and above 0, not {bad[0]:g}")
    return values


def not_negative(name: str, value: float) -> float:
    if not value >= 0:
        raise ModelError(f"{name} must be 0 or more, not {value:g}")
    return value


def peek_finite(blob: Blob, role: str) -> Array:
    """NaN would sort nowhere and overlap nothing, so a net that has diverged would seem to find no objects."""
    values = peek(blob)
    if not (finite := np.isfinite(values)).all():
        index = [int(i) for i in np.unravel_index(finite.argmin(), values.shape)]
        raise DataError(f"the {role} hold {values[tuple(index)]} at {index}")
    return values
