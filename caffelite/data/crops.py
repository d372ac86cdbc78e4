"""Cropping and mirroring a picture together with the maps that go with it, on the reader's threads."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..devices.formats import Array, Shape
from ..errors import DataError
from .draws import Purpose, draws
from .prefetch import Fill, Reader
from .slot import Slot
from .transform import Transform
from .workers import Workers


class Crop(NamedTuple):
    """It may reach past the bottom and the right of a small picture."""

    rows: slice
    columns: slice
    mirrored: bool

    @classmethod
    def choose(cls, size: Shape, crop: Shape, draw: int, training: bool, mirror: bool) -> "Crop":
        """At a place that the random number gives in training, and otherwise at the centre."""
        parts = []
        for whole, part, bits in zip(size, crop, (draw >> 1 & 0x7FFFFFFF, draw >> 32)):
            spare = max(whole - part, 0)
            start = bits % (spare + 1) if training else spare // 2
            parts.append(slice(start, start + part))
        return cls(parts[0], parts[1], mirror and bool(draw & 1))

    def of(self, array: Array) -> Array:
        return array[..., self.rows, self.columns]

    def put(self, piece: Array, target: Array, padding: float = 0) -> None:
        """`piece` comes from `of`."""
        if piece.shape[-2:] != target.shape[-2:]:
            target[...] = padding
        (target[..., ::-1] if self.mirrored else target)[..., : piece.shape[-2], : piece.shape[-1]] = piece

    def put_picture(self, picture: Array, transform: Transform, target: Array) -> None:
        """The padding is the mean, and so 0."""
        mean = self.of(np.broadcast_to(transform.mean, picture.shape))
        with np.errstate(all="ignore"):
            self.put((self.of(transform.ordered(picture)) - mean) * transform.scale, target)


@dataclass(frozen=True)
class TransformedRows:
    """A reader whose first array holds pictures. Other arrays of planes are cropped and mirrored with them."""

    rows: Reader
    places: Sequence[str]  # of the arrays, for errors
    transform: Transform
    training: bool

    def _follows(self, shape: Shape, pictures: Shape) -> bool:
        return len(shape) > 2 and shape[-2:] == pictures[2:]

    def shapes(self, seed: int) -> list[Shape]:
        pictures, *others = shapes = self.rows.shapes(seed)
        if len(pictures) != 4 or not all(pictures):
            raise DataError(
                f"{self.places[0]}: has rows of shape {pictures[1:]}, but a transform_param needs "
                "(channels, height, width); to scale other data, add a Power layer"
            )
        self.transform.check(pictures[1:], self.places[0])
        for place, shape in zip(self.places[1:], others) if self.transform.crop or self.transform.mirror else ():
            if len(shape) > 2 and min(shape[-2:]) > 1 and not self._follows(shape, pictures):
                raise DataError(
                    f"{place}: has planes of {shape[-2:]}, which cannot be cropped or mirrored with pictures of "
                    f"{pictures[2:]}; if it holds no maps, store its rows flat"
                )
        return [self.transform.cropped(shape) if self._follows(shape, pictures) else shape for shape in shapes]

    @contextlib.contextmanager
    def open(self, seed: int, workers: Workers) -> Iterator[Fill]:
        whole, shapes, transform = Slot(gpu=False), self.shapes(seed), self.transform

        def fill(first: int, slot: Slot) -> None:
            read(first, whole)
            (pictures, *others), random = whole.arrays, draws(seed, Purpose.WINDOW, first, shapes[0][0]).tolist()
            targets = slot.lay_out(*((shape, pictures.dtype) for shape in shapes))
            maps = []
            for array, target in zip(others, targets[1:]):
                if self._follows(array.shape, pictures.shape):
                    maps.append((array, target))
                else:
                    target[...] = array
            for at, draw in enumerate(random):
                crop = Crop.choose(pictures.shape[2:], shapes[0][2:], draw, self.training, transform.mirror)
                crop.put_picture(pictures[at], transform, targets[0][at])
                for array, target in maps:
                    crop.put(crop.of(array[at]), target[at])

        with self.rows.open(seed, workers) as read:
            yield fill
