"""Batches of pictures with a label for each pixel, from a list of files."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ..devices.formats import Array, Shape
from ..errors import DataError, ModelError
from .crops import Crop
from .draws import Purpose, draws
from .image_readers import list_sampler
from .images import Colours, checked_size, decode_label_map, load_image, read_bytes
from .lists import Line, check_labels, folder_prefix, pinned_path, read_lines, whole_number
from .prefetch import Fill
from .resize import resize
from .slot import Slot
from .transform import Transform
from .workers import Workers

LabelType = Literal["PIXEL", "IMAGE", "NONE"]  # after a picture's name: a map's name, one class, or nothing that counts


class Pair(NamedTuple):
    picture: str
    label: str | int  # a map's name, or the label of every pixel
    line: int


def _pick(labels: Array, size: Shape) -> Array:
    """Resize as OpenCV's INTER_NEAREST does, so that no new value arises."""
    for axis, (old, new) in enumerate(zip(labels.shape[1:], size), 1):
        if new != old:
            labels = labels.take(np.minimum((np.arange(new) * (1 / (new / old))).astype(int), old - 1), axis)
    return labels


class PairList:
    """Lines of two names. Where names hold spaces, a lone tab parts them, or else the gap that leaves real files."""

    def __init__(self, source: str, root: str, colours: Colours, label_type: LabelType, no_label: int) -> None:
        self._source, self._root, self._colours = source, folder_prefix(root), colours
        self._folder, self._label_type, self._no_label = pinned_path(""), label_type, no_label
        self.entries = [self._pair(line) for line in read_lines(source)]

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, self._root + name)

    def _pair(self, line: Line) -> Pair:
        text, place = line.text, f"{self._source}: line {line.number}"
        if self._label_type == "IMAGE":
            *name, word = text.rsplit(None, 1)
            if not name or (label := whole_number(word)) is None:
                raise DataError(
                    f"{place}: {text[:200]!r} needs a name and a whole number; for label maps, set `label_type: PIXEL`"
                )
            return Pair(name[0], label, line.number)
        labelled = self._label_type == "PIXEL"
        gaps = list(re.finditer(r"\s+", text))
        if not labelled and (not gaps or os.path.isfile(self._path(text))):
            return Pair(text, self._no_label, line.number)
        if not gaps:
            raise DataError(f"{place}: {text[:200]!r} needs a picture's name, then a space, then its label map's")
        tabs = [gap for gap in gaps if "\t" in gap[0]]
        ways = ((text[: gap.start()], text[gap.end() :]) for gap in (tabs if len(tabs) == 1 else gaps))
        sure = 1 in (len(tabs), len(gaps))
        found = [way for way in ways if sure or all(os.path.isfile(self._path(name)) for name in way[: 1 + labelled])]
        if len(found) != 1:
            raise DataError(
                f"{place}: {text[:200]!r} can be read as the names of a picture and a label map that exist in "
                f"{len(found)} ways; where names hold spaces, put a tab between the two"
            )
        return Pair(found[0][0], found[0][1] if labelled else self._no_label, line.number)

    def place(self, pair: Pair, name: str | None = None) -> str:
        return f"{self._source}: line {pair.line}: {self._root}{(name or pair.picture)[:500]}"

    def load(self, pair: Pair) -> tuple[Array, Array]:
        """Both are (channels, height, width)."""
        name = pair.picture
        try:
            picture = load_image(self._path(name), self._colours)
            if isinstance(pair.label, int):
                return picture, np.broadcast_to(np.int32(pair.label), (1, *picture.shape[1:]))
            labels = decode_label_map(read_bytes(self._path(name := pair.label)))
        except DataError as error:
            raise DataError(f"{self.place(pair, name)}: {error}") from None
        if labels.shape[1:] != picture.shape[1:]:
            ours, theirs = (f"{array.shape[1]} high and {array.shape[2]} wide" for array in (labels, picture))
            raise DataError(f"{self.place(pair, name)}: is {ours}, but its picture {pair.picture[:500]} is {theirs}")
        return picture, labels


class _Sample(NamedTuple):
    picture: Array
    labels: Array
    stored_size: Shape


@dataclass(frozen=True)
class LabelMapReader:
    """Gives the pictures, their label maps, and how much of the top's height and width each stored picture covers."""

    pairs: PairList
    transform: Transform  # for its arithmetic, which labels never get
    batch: int
    rand_skip: int
    shuffle: bool
    training: bool
    size: Shape | None
    scale_factors: tuple[float, ...]
    crop: Shape | None
    mirror: bool
    padding: int | None  # the label for what a crop takes from outside a small picture; None refuses those
    label_divisor: int

    def _sample(self, pair: Pair, choice: int) -> _Sample:
        picture, labels = self.pairs.load(pair)
        place, stored = self.pairs.place(pair), picture.shape[1:]
        if labels.dtype.kind in "iu" and labels.itemsize > 2:
            check_labels(np.unique(labels), self.transform.element.storage, lambda _: place)
        sizes = [self.size or stored]
        if self.scale_factors:
            factor = np.float32(self.scale_factors[choice % len(self.scale_factors)])
            sizes.append(tuple(max(int(np.float32(side) * factor), 1) for side in sizes[0]))
            try:
                checked_size(sizes[1][0], sizes[1][1], f"after a scale factor of {factor:g} its sides")
            except ModelError as error:
                raise DataError(f"{place}: {error}") from None
        for size in sizes:
            picture = resize(picture, *size)
        height, width = picture.shape[1:]
        if min(height, width) < self.label_divisor:
            raise DataError(f"{place}: is {height} high and {width} wide, too small for its label_divide_factor")
        if self.crop and self.padding is None and (self.crop[0] > height or self.crop[1] > width):
            raise DataError(f"{place}: is {height} high and {width} wide, too small for a crop of {self.crop}")
        self.transform.check_mean(picture.shape, place)
        for size in *sizes[:-1], (height // self.label_divisor, width // self.label_divisor):
            labels = _pick(labels, size)
        return _Sample(picture, labels, stored)

    def _shapes(self, sample: _Sample) -> list[Shape]:
        planes = [(self.batch, len(array), *(self.crop or array.shape[1:])) for array in sample[:2]]
        return [*planes, (self.batch, 1, 1, 2)]

    def shapes(self, seed: int) -> list[Shape]:
        pair = list_sampler(self.pairs.entries, seed, self.rand_skip, self.shuffle)(0)
        return self._shapes(self._sample(pair, int(draws(seed, Purpose.CHOICE, 0, 1)[0])))

    @contextlib.contextmanager
    def open(self, seed: int, workers: Workers) -> Iterator[Fill]:
        entry = list_sampler(self.pairs.entries, seed, self.rand_skip, self.shuffle)

        def fill(first: int, slot: Slot) -> None:
            pairs = [entry(number) for number in range(first, first + self.batch)]
            choices, windows = (
                draws(seed, why, first, self.batch).tolist() for why in (Purpose.CHOICE, Purpose.WINDOW)
            )
            samples = workers.map(lambda at: self._sample(pairs[at], choices[at]), range(self.batch))
            shapes = self._shapes(samples[0])
            for pair, sample in zip(pairs, samples):
                if self._shapes(sample) != shapes:
                    raise DataError(
                        f"{self.pairs.place(pair)}: has shape {sample.picture.shape}, but {self.pairs.place(pairs[0])} "
                        f"in the same batch has {samples[0].picture.shape}; "
                        "resize or crop them, or use a batch_size of 1"
                    )
            pictures, labels, sizes = slot.lay_out(*((shape, self.transform.element.storage) for shape in shapes))

            def put(at: int) -> None:
                sample, size = samples[at], shapes[0][2:]
                crop = Crop.choose(sample.picture.shape[1:], size, windows[at], self.training, self.mirror)
                crop.put_picture(sample.picture, self.transform, pictures[at])
                crop.put(crop.of(sample.labels), labels[at], self.padding or 0)
                sizes[at] = np.minimum(sample.stored_size, size)

            workers.map(put, range(self.batch))

        yield fill
