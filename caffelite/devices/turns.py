"""A lock that a forked child finds free."""

import os
import threading
import weakref

_all: "weakref.WeakSet[Turns]" = weakref.WeakSet()


class Turns:
    """Threads take turns in `with turns.lock:`, which may nest."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _all.add(self)


def _renew() -> None:
    for turns in _all:
        turns.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)
