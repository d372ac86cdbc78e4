"""Text files that list images or other files."""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from ..devices.formats import Array
from ..errors import DataError

_LONGEST_LINE = 1 << 16
_HDF5_START = "\udc89HDF\n"  # its signature, read as text
_NUMBER = re.compile(r"[-+]?(?:[0-9]{1,40}(?:\.[0-9]{0,100})?|\.[0-9]{1,100})(?:[eE][-+]?[0-9]{1,3})?")


class Line(NamedTuple):
    number: int  # from 1
    text: str


Label = int | tuple[float, ...]


class ListedImage(NamedTuple):
    name: str
    label: Label
    line: int


def read_lines(path: str, may_be_empty: bool = False) -> Iterator[Line]:
    """The lines that are not blank, trimmed. Names that are not UTF-8 keep their bytes."""
    found = may_be_empty
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                if line == _HDF5_START:
                    raise DataError(f"{path}: is an HDF5 file; a text file that lists such files is needed")
                if "\0" in line or len(line) == _LONGEST_LINE:
                    raise DataError(f"{path}: line {number} is binary, UTF-16 or too long; a list in UTF-8 is needed")
                if text := line.strip():
                    found = True
                    yield Line(number, text)
    except (OSError, ValueError) as error:
        raise DataError(f"{path}: cannot be read: {reason(error)}") from None
    if not found:
        raise DataError(f"{path}: lists nothing")


def reason(error: Exception) -> str:
    """A library's complaint, without the path that our message already has."""
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error) or repr(error)


def whole_number(word: str) -> int | None:
    """None unless `word` is an integer that a Datum can hold, in any notation: `numpy.savetxt` writes 3.0e+00."""
    if not _NUMBER.fullmatch(word):
        return None
    whole = int(exact := Decimal(word))
    return whole if whole == exact and abs(whole) < 2**31 else None


def _label_kind(label: Label) -> str:
    return f"{len(label)} real-valued labels" if isinstance(label, tuple) else "one whole label"


def check_labels(labels: Sequence[Label] | Array, dtype: str, place: Callable[[int], str]) -> None:
    """Labels that serve as identifiers would otherwise reach the net as their neighbours. Real ones may be rounded."""
    if tuple in map(type, labels):
        for at, label in enumerate(labels):
            if _label_kind(label) != _label_kind(labels[0]):
                raise DataError(f"{place(at)}: has {_label_kind(label)}, but {place(0)} has {_label_kind(labels[0])}")
        if (bad := ~(abs(np.asarray(labels)) <= np.finfo(dtype).max)).any():
            at = int(bad.any(axis=1).argmax())
            raise DataError(f"{place(at)}: the label {np.asarray(labels[at])[bad[at]][0]} is not finite in {dtype}")
        return
    given = np.asarray(labels)
    if (changed := given.astype(dtype) != given).any():
        at = int(changed.argmax())
        raise DataError(
            f"{place(at)}: the label {given[at]} would become {given[at].astype(dtype):.0f}, because float32 is exact "
            "only up to 2^24; number the labels from 0, or use the precision fp64"
        )


def _with_real_labels(path: str, line: Line, count: int) -> ListedImage:
    name, *words = line.text.rsplit(None, count)
    place = f"{path}: line {line.number}"
    if len(words) < count:
        raise DataError(f"{place}: {line.text[:200]!r} needs a name, then {count} labels, with spaces between")
    for word in words:
        if not (_NUMBER.fullmatch(word) and math.isfinite(float(word))):
            raise DataError(f"{place}: the label {word[:200]!r}, one of the last {count} words, is not a finite number")
    return ListedImage(name, tuple(map(float, words)), line.number)


def ends_in_number(name: str) -> bool:
    return bool(_NUMBER.fullmatch(name.rsplit(None, 1)[-1])) and len(name.split()) > 1


def read_image_list(path: str, label_size: int = 0) -> list[ListedImage]:
    """Lines of `name label`, split at the last space or tab; or of a name and `label_size` real numbers.

    The count is never guessed, because a name may end in numbers too.
    """
    if label_size:
        return [_with_real_labels(path, line, label_size) for line in read_lines(path)]
    images = []
    for number, text in read_lines(path):
        *name, word = text.rsplit(None, 1)
        if not name:
            raise DataError(f"{path}: line {number}: {text[:200]!r} needs a name, then a space, then a label")
        if (label := whole_number(word)) is None:
            problem = f"the label {word[:200]!r} is not a whole number of 32 bits"
            hint = "; for real-valued labels, set label_size" * bool(_NUMBER.fullmatch(word))
            raise DataError(f"{path}: line {number}: {problem}{hint}")
        images.append(ListedImage(name[0], label, number))
    return images


def folder_prefix(root: str) -> str:
    """What goes in front of listed names. Caffe just joins the two, so a folder's closing slash is easily missed."""
    return os.path.join(root, "") if os.path.isdir(root) else root


def pinned_path(path: str) -> str:
    """A path or prefix that still holds after the working directory changes."""
    return os.path.join(os.getcwd(), path)
