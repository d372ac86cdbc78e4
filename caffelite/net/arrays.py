"""Checking the names and arrays that a call gives a net."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..blob import Blob
from ..devices.convert import fill_on_host
from ..errors import ModelError, did_you_mean
from .recipe import names


def listed(given: Iterable[str] | None, inputs: Sequence[str]) -> list[str]:
    found = [] if given is None or (isinstance(given, str) and not given) else names(given)
    if not all(isinstance(name, str) for name in found):
        example = f"forward({[*inputs, 'data'][0]}=array)"
        raise ModelError(f"the first argument lists blobs to return by name; arrays go by keyword, as in {example}")
    return found


def known(blobs: Mapping[str, Blob], wanted: list[str]) -> list[str]:
    for name in wanted:
        if name not in blobs:
            raise ModelError(f"the net has no blob {name!r}{did_you_mean(name, blobs)}")
    return wanted


def assign(
    blobs: Mapping[str, Blob], field: str, arrays: Mapping[str, Any], expected: Sequence[str], kind: str
) -> None:
    if arrays and set(arrays) != set(expected):
        raise ModelError(f"the keywords {sorted(arrays)} must be the net's {kind}, {sorted(expected)}")
    for name, array in arrays.items():
        blob, shape = blobs[name], np.shape(array)
        # As in pycaffe, the batch size must match and the other axes may broadcast.
        fits = len(shape) <= len(blob.shape) and all(a in (1, b) for a, b in zip(shape[::-1], blob.shape[::-1]))
        if not fits or shape[:1] != blob.shape[:1]:
            raise ModelError(
                f"an array of shape {shape} does not fit blob {name!r} of shape {blob.shape}; "
                f"to change the size, call net.blobs[{name!r}].reshape first"
            )
        fill_on_host(getattr(blob, field), array)
