"""Batches of pictures that must be decoded. The GPU decodes JPEGs; a thread leaves its picture in the slot."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..devices.formats import Array, Shape
from ..errors import DataError, OutOfGpuMemoryError
from .baseline import Baseline, baseline
from .crops import Crop
from .gpu_jpeg import Files, GpuDecoder
from .images import Colours, decoded_shape
from .jpeg import WORD, Canvas, planes_of, words_of
from .lists import Label
from .slot import Slot
from .transform import Transform
from .workers import Workers

_MOST_WASTE = 2  # pictures with more than so many times the crop's pixels are cropped before they travel

_PATIENCE = 8  # batches that the host decodes after one that the GPU could not, before that is tried again


class Batch(NamedTuple):
    """Its pictures go by their places in it."""

    load: Callable[[int, Canvas | None], tuple[Array, Label]]  # it may use the canvas
    files: Callable[[], tuple[Files, Sequence[Label]]]
    place: Callable[[int], str]
    random: Array


def _copy(image: Array, target: Array) -> None:
    if target.dtype == WORD:
        for plane, own in zip(planes_of(target), image):  # together, NumPy would loop over three bytes at a time
            plane[...] = own
    else:
        target[...] = image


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
        self.arrays = slot.lay_out(pixels, *transform.after_pixels(len(images), label_shape))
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
        else:
            _copy(image, target)
        return True


class _Loaded(NamedTuple):
    shape: Shape
    label: Label
    image: Any  # None once it is in the slot


class Packer:
    """One lane's. `colours` and `new_size` are how the pictures are loaded."""

    def __init__(
        self, transform: Transform, workers: Workers, colours: Colours, new_size: tuple[int, int] | None = None
    ) -> None:
        self._transform, self._workers, self._colours, self._new_size = transform, workers, colours, new_size
        self._sheets: dict[Slot, _Sheet] = {}
        self._decoder: GpuDecoder | None = None
        self._header: Baseline | None = None
        self._left_to_host = 0

    def pack(self, batch: Batch, slot: Slot) -> None:
        """As `Transform.pack`. Every error is the host's, so that it is the same with a GPU and without."""
        if self._left_to_host:
            self._left_to_host -= 1
        elif slot.gpu:
            with contextlib.suppress(DataError, OutOfGpuMemoryError):
                if self._on_gpu(batch, slot):
                    return
            self._left_to_host = _PATIENCE
        self._on_host(batch, slot)

    def _on_gpu(self, batch: Batch, slot: Slot) -> bool:
        transform, (files, each_label), headers = self._transform, batch.files(), []
        for file in files.contents:
            headers.append(header := baseline(file, self._colours != "as stored", self._header))
            self._header = header or self._header
        others = [at for at, header in enumerate(headers) if header is None]
        if 2 * len(others) > len(headers):
            return False
        images = dict(zip(others, self._workers.map(lambda at: batch.load(at, None)[0], others)))
        decoded = {stored: self._shape(stored) for stored in {header.shape for header in headers if header}}
        shapes = [decoded[header.shape] if header else images[at].shape for at, header in enumerate(headers)]
        labels = transform.labels(each_label, batch.place)
        windows = transform.choose_windows(shapes, batch.place, batch.random)
        if any(image.dtype != np.uint8 for image in images.values()):
            return False
        shape, corners = shapes[0], np.zeros_like(windows[:, :2])
        if not transform.mean_file:  # which is cropped with the picture, later
            shape, corners, windows = transform.cropped(shape), windows[:, :2], windows * (0, 0, 1)
        for at, image in images.items():
            window, (top, left) = np.zeros(shape[1:], WORD if shape[0] == 3 else np.uint8), corners[at]
            _copy(image[:, top : top + shape[1], left : left + shape[2]], window)
            files.contents[at], files.places[at] = window.tobytes(), -1
        arrays = slot.lay_out(*transform.after_pixels(len(headers), labels.shape))
        arrays[0][...], arrays[1][...] = windows, labels
        self._decoder = self._decoder or GpuDecoder(self._new_size)
        return self._decoder.decode(files, headers, corners, shape, slot)

    def _shape(self, stored: Shape) -> Shape:
        return decoded_shape((stored[0], *self._new_size) if self._new_size else stored, self._colours)

    def _on_host(self, batch: Batch, slot: Slot) -> None:
        """A slot's next batch is expected to be like its last. If it is not, the slot is laid out anew."""
        load, _, place, random = batch

        def load_and_put(at: int) -> _Loaded:
            image, label = load(at, canvas := sheet.canvas(at) if sheet else None)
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
