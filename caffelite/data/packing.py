"""Batches of pictures that must be decoded. Each thread leaves its picture in the slot, so no batch is copied."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..devices.formats import Array, Shape
from .crops import Crop
from .jpeg import WORD, Canvas, planes_of, words_of
from .lists import Label
from .slot import Slot
from .transform import Transform
from .workers import Workers

_MOST_WASTE = 2  # pictures with more than so many times the crop's pixels are cropped before they travel

Load = Callable[[int, Canvas | None], tuple[Array, Label]]  # by its place in the batch; it may use the canvas


class _Sheet:
    """A slot's arrays, with a place of one shape for each picture."""

    def __init__(self, transform: Transform, slot: Slot, images: Sequence[Array], label_shape: Shape) -> None:
        self._transform, self.shape = transform, images[0].shape
        cropped = transform.cropped(self.shape)
        wasteful = math.prod(self.shape) > _MOST_WASTE * math.prod(cropped) and not transform.mean_file
        if wasteful or any(image.shape != self.shape for image in images):
            self.shape = cropped
        self._dtype = np.result_type(*{image.dtype for image in images})
        self._words = self._dtype == np.uint8 and any(words_of(image) is not None for image in images)
        pixels = ((len(images), *self.shape[1:]), WORD) if self._words else ((len(images), *self.shape), self._dtype)
        self.arrays = transform.lay_out(slot, pixels, label_shape)
        self._canvases: dict[int, Canvas] = {}

    def canvas(self, at: int) -> Canvas | None:
        if at not in self._canvases and (self._words or (self.shape[0] == 1 and self._dtype == np.uint8)):
            self._canvases[at] = Canvas(self.arrays[0][at])
        return self._canvases.get(at)

    def put(self, at: int, image: Array, draw: int) -> bool:
        """Whether it fits. Of a picture of another shape only the window is kept, at the top left."""
        transform, source = self._transform, words_of(image) if self._words else None
        if image.dtype not in (np.uint8, self._dtype) or len(image) != self.shape[0]:
            return False
        size = image.shape[1:]
        if image.shape != self.shape:
            if not (crop := transform.crop_shape) or crop[0] > size[0] or crop[1] > size[1]:
                return False
            window, size = Crop.choose(size, crop, draw, transform.training, False), crop
            image, source = window.of(image), None if source is None else window.of(source)
        target = self.arrays[0][at, ..., : size[0], : size[1]]
        if source is not None:
            target[...] = source
        elif self._words:
            for plane, own in zip(planes_of(target), image):  # together, NumPy would loop over three bytes at a time
                plane[...] = own
        else:
            target[...] = image
        return True


class _Loaded(NamedTuple):
    shape: Shape
    label: Label
    image: Any  # None once it is in the slot


class Packer:
    """One lane's. It expects a slot's next batch to be like its last, and lays the slot out anew if it is not."""

    def __init__(self, transform: Transform, workers: Workers) -> None:
        self._transform, self._workers = transform, workers
        self._sheets: dict[Slot, _Sheet] = {}

    def pack(self, load: Load, place: Callable[[int], str], random: Array, slot: Slot) -> None:
        """As `Transform.pack`."""

        def load_and_put(at: int) -> _Loaded:
            image, label = load(at, canvas := sheet and sheet.canvas(at))
            there = sheet and ((canvas and image is canvas.planes) or sheet.put(at, image, draws[at]))
            return _Loaded(image.shape, label, None if there else image)

        transform, draws, sheet = self._transform, random.tolist(), self._sheets.get(slot)
        if sheet and sheet.arrays is not slot.arrays:
            sheet = None
        slot.wait()
        shapes, each_label, images = zip(*self._workers.map(load_and_put, range(len(draws))))
        labels = transform.labels(each_label, place)
        windows = transform.choose_windows(shapes, place, random)
        if not sheet or labels.shape != sheet.arrays[2].shape or any(image is not None for image in images):
            whole = [load(at, None)[0] if image is None else image for at, image in enumerate(images)]
            sheet = self._sheets[slot] = fresh = _Sheet(transform, slot, whole, labels.shape)
            self._workers.map(lambda at: fresh.put(at, whole[at], draws[at]), range(len(draws)))
        windows[[shape != sheet.shape for shape in shapes], :2] = 0
        sheet.arrays[1][...], sheet.arrays[2][...] = windows, labels
