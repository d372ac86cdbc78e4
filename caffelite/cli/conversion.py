"""What the commands that read or make databases share."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from ..data.databases import BACKENDS
from .flags import Parser


def add_backend(parser: Parser, default: str = "lmdb") -> None:
    parser.flag("backend", type=str.lower, choices=BACKENDS, default=default, help=f"the kind of database ({default})")


def progress(items: Iterable[Any], total: int | None, unit: str = " images") -> Any:
    """A bar, if stderr is a terminal. Use it in `with`, so that it is gone before an error is printed."""
    return tqdm(items, total=total, unit=unit, disable=None, leave=False)
