"""Log lines in glog's format, which Caffe's log parsers expect.

They go to stderr until the program sets up `logging` itself. `GLOG_minloglevel=1` hides progress, and 2 notices too.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime

from ..errors import CaffeliteError, ModelError, logger

# By glog's levels. DEBUG has the lines about setting up a net, which Caffe prints at its lowest level.
_LEVELS = logging.DEBUG, logging.WARNING, logging.ERROR, logging.CRITICAL


class _GlogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        letter = "I" if record.levelno < logging.WARNING else record.levelname[0]
        time, place = datetime.fromtimestamp(record.created), f"{record.filename}:{record.lineno}"
        return f"{letter}{time:%m%d %H:%M:%S.%f} {record.process:5} {place}] {record.getMessage()}"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        handlers = logger.handlers + (logging.root.handlers if logger.propagate else [])
        if not all(isinstance(each.formatter, _GlogFormatter) for each in handlers):
            return
        from tqdm import tqdm  # its `write` keeps a progress bar whole

        try:
            tqdm.write(self.format(record), sys.stderr)
        except Exception:
            self.handleError(record)


class _CopyHandler(logging.FileHandler):
    """A run is worth more than a copy of its log, so a full disk ends only the copy."""

    _failed = False

    def emit(self, record: logging.LogRecord) -> None:
        if not self._failed:
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        if isinstance(error := sys.exception(), OSError):
            self._failed = True
            self.close()
            logger.error("%s: cannot be written: %s. Going on without it", self.baseFilename, error.strerror)
        else:
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):  # each line was flushed, so a failure has been reported
            super().close()


def copy_log_to(path: str) -> None:
    try:
        handler = _CopyHandler(path, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise ModelError(f"{path}: cannot be written: {error.strerror}") from None
    handler.setFormatter(_GlogFormatter())
    logger.addHandler(handler)


@contextmanager
def command_log() -> Iterator[None]:
    """A command keeps glog's format even if a Python layer sets up `logging`. Copies of its log get its error too."""
    handlers, level, propagate = list(logger.handlers), logger.level, logger.propagate
    logger.propagate, stderr_level = False, _handler.level
    try:
        yield
    except CaffeliteError as error:
        logger.removeHandler(_handler)  # on stderr the command prints it
        logger.addHandler(logging.NullHandler())
        logger.error("%s", error)
        raise
    finally:
        for added in set(logger.handlers) - {*handlers, _handler}:
            added.close()
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)
        _handler.setLevel(stderr_level)


def _environment_level() -> int:
    level = os.environ.get("GLOG_minloglevel", "").strip()  # noqa: SIM112
    return int(level) if level.isdecimal() else 0


def init_log(level: int | None = None, stderr: bool = True) -> None:
    """Show all that Caffe logs (level 0), or only warnings (1) or errors (2). The default is `GLOG_minloglevel`."""
    level = _environment_level() if level is None else level
    logger.setLevel(_LEVELS[min(max(level, 0), len(_LEVELS) - 1)])
    _handler.setLevel(logging.NOTSET)
    (logger.addHandler if stderr else logger.removeHandler)(_handler)


def log(message: str) -> None:
    logger.info("%s", message, stacklevel=2)


_handler = _StderrHandler()
_handler.setFormatter(_GlogFormatter())
logger.addHandler(_handler)
if _environment_level():
    init_log()
    # The variable quiets stderr. A program's own handlers still get the notices.
    _handler.setLevel(logger.level)
    logger.setLevel(logging.WARNING)
elif not logger.level:
    logger.setLevel(logging.INFO)
