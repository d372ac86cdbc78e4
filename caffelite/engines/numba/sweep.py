"""Several kernels in one call. A unit takes its part through all of them, so what lies between stays in its cache."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...devices.formats import Array
from .calls import OWN_FLOATS, Call
from .kernels.arguments import LANES
from .kernels.conv_arguments import Sweep

_FOR_WORDS = 1 << 13  # values at the start of a thread's own memory
MOST_STAGES = 80
ROOM = OWN_FLOATS - 2 * _FOR_WORDS  # which allows for the space between buffers


@functools.cache
def _stand_in() -> Array:
    """For a thread's own memory. Only its addresses are used."""
    return np.empty(OWN_FLOATS, np.float32)


def own_buffers(*sizes: int) -> list[Array]:
    """Stages that are bound to these get their thread's own memory."""
    starts = np.cumsum([_FOR_WORDS, *((size // LANES + 2 | 1) * LANES for size in sizes)]).tolist()
    assert starts[-1] <= OWN_FLOATS
    return [_stand_in()[start:end] for start, end in itertools.pairwise(starts)]


def fields_of(given: Any) -> Iterator[tuple[str, Any]]:
    """In the order of their words."""
    for name, field in given._asdict().items():
        yield from fields_of(field) if isinstance(field, tuple) else [(name, field)]


def sweep(stages: list[tuple[Call, dict[str, Array]]]) -> Call:
    """Each call comes with the values of some fields for each unit. For an array that is the index of its start."""
    words: list[int] = []
    owned, changes, low = [], {}, _stand_in().ctypes.data
    for call, varying in stages:
        fields, first = list(fields_of(call.arguments)), len(words) + 3
        words += [3 + len(fields), *call.words[: 2 + len(fields)].tolist()]
        for place, (name, field) in enumerate(fields, first):
            is_array = isinstance(field, np.ndarray)
            if is_array and 0 <= words[place] - low < _stand_in().nbytes:
                owned.append(place)
                words[place] -= low
            if name in varying and field is not None:
                changes[place] = varying[name] * field.itemsize if is_array else varying[name] - field
    assert 2 * len(words) < _FOR_WORDS
    tables: Any = [
        each for part in ([*words, 0], owned, list(changes)) for each in (np.array(part, np.int64), len(part))
    ]
    by_unit = np.stack(list(changes.values()), axis=1).astype(np.int64)
    whole = Call(Sweep._make([*tables, by_unit]), len(by_unit))
    whole.parts = [call for call, _ in stages]
    return whole
