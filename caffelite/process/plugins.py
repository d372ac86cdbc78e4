"""Installed packages that offer layers or engines, through entry points in the group `caffelite`."""

import threading

from ..errors import logger

GROUP = "caffelite"

_lock = threading.RLock()
_tried: set[tuple[str, str]] = set()


def load_plugins() -> bool:
    """Import those that have not been tried yet, and tell whether there were any. One that fails gets a notice."""
    from importlib.metadata import entry_points

    with _lock:
        new = [point for point in entry_points(group=GROUP) if (point.name, point.value) not in _tried]
        for point in new:
            _tried.add((point.name, point.value))
            try:
                offered = point.load()
                if callable(offered) and not isinstance(offered, type):
                    offered()
            except Exception as error:
                logger.warning("The caffelite plugin %r (%s) cannot be loaded: %r", point.name, point.value, error)
        return bool(new)
