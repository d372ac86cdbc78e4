"""What the commands that read or make databases share."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from ..data.databases import BACKENDS
from ..data.images import ENCODINGS, extension_of
from .flags import Parser


def add_image_flags(parser: Parser) -> None:
    parser.switch("gray", "store one channel")
    parser.switch("shuffle", "store the images in a random order")
    parser.switch("check_size", "fail unless all images have one size")
    parser.switch("encoded", "store image files, not pixels")
    kinds = "", *ENCODINGS
    parser.flag("encode_type", type=extension_of, choices=kinds, default="", help="implies --encoded (each file's own)")
    parser.flag("resize_height", type=int, default=0, metavar="N", help="resize every image to this height")
    parser.flag("resize_width", type=int, default=0, metavar="N", help="and to this width")


def add_backend(parser: Parser, default: str = "lmdb") -> None:
    parser.flag("backend", type=str.lower, choices=BACKENDS, default=default, help=f"the kind of database ({default})")


def progress(items: Iterable[Any], total: int | None, unit: str = " images") -> Any:
    """A bar, if stderr is a terminal. Use it in `with`, so that it is gone before an error is printed."""
    return tqdm(items, total=total, unit=unit, disable=None, leave=False)
