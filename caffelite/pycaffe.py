"""`caffe.pycaffe`: its Timer, the calls of 2014 scripts, and whatever else the package exports."""

import time
from typing import Any

from . import _caffe
from .devices.mode import gpu_mode, synchronize
from .errors import logger
from .net import Net

__all__ = ["Net", "Timer", "set_phase_test", "set_phase_train"]


class Timer:
    """Wall time from `start` to `stop`, including the GPU's work that was queued between them."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._seconds = 0.0

    def start(self) -> None:
        if self._started is None:
            self._started = _now()

    def stop(self) -> None:
        if self._started is not None:
            self._seconds, self._started = _now() - self._started, None

    @property
    def ms(self) -> float:
        """The last span, in milliseconds. As in Caffe, reading it stops the timer."""
        self.stop()
        return 1000 * self._seconds


def _now() -> float:
    if gpu_mode():
        synchronize()
    return time.perf_counter()


def set_phase_test() -> None:
    """For scripts from 2014. There is nothing to do, because their `Net(prototxt, weights)` is a TEST net."""


def set_phase_train() -> None:
    """For scripts from 2014. A solver's net trains anyway, and any other net keeps the phase it is built with."""
    logger.warning("set_phase_train() changes no net: build one with Net(prototxt, TRAIN), or use a solver")


def __getattr__(name: str) -> Any:
    return _caffe.exported(name, __name__)
