"""The exceptions that caffelite raises. All are RuntimeErrors, which is what pycaffe scripts catch."""

import difflib
import logging
from collections.abc import Iterable

logger = logging.getLogger("caffelite")

_LONGEST_WORD = 200  # comparing two words takes time in the square of their length


class CaffeliteError(RuntimeError):
    """The base of every error that caffelite raises itself."""


class ModelError(CaffeliteError):
    """A prototxt, weight file, setting or shape cannot be used."""


class OutOfMemoryError(ModelError, MemoryError):
    """A layer needs more memory than the host has."""


class DataError(CaffeliteError):
    """A value met during a pass, such as a label, cannot be used."""


class EngineError(CaffeliteError):
    """A device, library or engine is missing, or cannot do what was asked."""


class OutOfGpuMemoryError(EngineError, MemoryError):
    """A layer needs more memory than the GPU has."""


class GradientError(CaffeliteError):
    """A backward pass disagrees with finite differences."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelt word; empty if nothing is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:_LONGEST_WORD].lower(), by_lower_case, n=1)
    return f"; did you mean {by_lower_case[close[0]]!r}?" if close else ""
