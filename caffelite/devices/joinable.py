"""Launches on the host that can run back to back with no Python between them."""

import abc
from collections.abc import Sequence
from typing import Any

from .launch import Launch


class Joinable(abc.ABC):
    """A launch that touches only the buffers that it is bound to, and cannot fail."""

    @abc.abstractmethod
    def __call__(self) -> None: ...

    @staticmethod
    @abc.abstractmethod
    def join(launches: Sequence[Any]) -> Launch:
        """One launch that does the work of these, which are of this class."""
