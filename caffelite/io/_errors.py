"""DataErrors that are also the built-in exceptions that pycaffe scripts catch."""

from ..errors import DataError


class BadValueError(DataError, ValueError):
    pass


class UnreadableImageError(DataError, OSError):
    pass


class MissingImageError(UnreadableImageError, FileNotFoundError):
    pass
