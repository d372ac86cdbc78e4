"""R-CNN's window files: boxes in images, sampled as objects or background and warped to one size."""

import contextlib
import math
import os
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..devices.formats import Array, Shape
from ..errors import DataError, ModelError
from .draws import Purpose, draws
from .images import decode_image, read_bytes
from .lists import Line, folder_prefix, pinned_path, read_lines, whole_number
from .prefetch import Fill
from .resize import resize
from .slot import Slot
from .transform import Transform
from .workers import Workers

_KINDS = "background", "foreground"
_FIELDS = 7  # a window is its image's number, its line, its label, then left, top, right and bottom, all inclusive


def _nearest(value: Any) -> int:
    """C's rounding: halves go away from zero."""
    return int(math.copysign(math.floor(abs(float(value)) + 0.5), value))


class WindowFile:
    """For each image: `# index`, its path, its channels, height and width, a count, and that many windows."""

    def __init__(self, source: str, foreground_overlap: float, background_overlap: float) -> None:
        self.source = source
        self.images: list[str] = []
        self.channels = 0
        self._line = Line(0, "")
        self._lines = read_lines(source)
        self._words: list[str] = []
        found = array("i"), array("i")
        for line in self._lines:
            self._line = line
            if not self._line.text.startswith("#"):
                raise self._error(f"expected '# IMAGE_INDEX', not {self._line.text[:100]!r}")
            self.images.append(self._next_line("the image's path"))
            self.channels, _, _, count = map(self._integer, ("channels", "height", "width", "the number of windows"))
            if self.channels not in (1, 3):
                raise self._error(f"an image has 1 or 3 channels, not {self.channels}")
            for _ in range(count):
                label, overlap = self._integer("a window's class"), self._overlap()
                box = [self._integer(name) for name in ("x1", "y1", "x2", "y2")]
                if overlap >= foreground_overlap:
                    if label < 1:
                        raise self._error(f"a foreground window's class must be above 0, not {label}")
                    found[1].extend([len(self.images) - 1, self._line.number, label, *box])
                elif overlap < background_overlap:
                    found[0].extend([len(self.images) - 1, self._line.number, 0, *box])
            if self._words:
                raise self._error(f"{self._words[-1][:100]!r} follows the image's last window")
        self.windows = [np.asarray(kind).reshape(-1, _FIELDS) for kind in found]  # by _KINDS

    def _error(self, problem: str) -> DataError:
        return DataError(f"{self.source}: line {self._line.number}: {problem}")

    def _next_line(self, wanted: str) -> str:
        if (line := next(self._lines, None)) is None:
            raise self._error(f"the file ends where {wanted} should follow")
        self._line = line
        return line.text

    def _word(self, wanted: str) -> str:
        self._words = self._words or self._next_line(wanted).split()[::-1]
        return self._words.pop()

    def _integer(self, wanted: str) -> int:
        if (value := whole_number(word := self._word(wanted))) is None:
            raise self._error(f"{wanted} must be a whole number, not {word[:100]!r}")
        return value

    def _overlap(self) -> float:
        """In float32, like the thresholds that it is compared with."""
        word = self._word("the overlap")
        with contextlib.suppress(ValueError):
            if abs(float(word)) < 1e38:
                return array("f", [float(word)])[0]
        raise self._error(f"the overlap must be a number, not {word[:100]!r}")


class WindowReader:
    """The batch of all ranks together holds its background windows first, then the foreground ones."""

    def __init__(self, settings: Any, transform: Transform, batch: int, ranks: int) -> None:
        self._transform, self._batch, self._whole_batch = transform, batch, batch * ranks
        self._size, self._context, self._square = transform.crop, settings.context_pad, settings.crop_mode == "square"
        self._scale = settings.scale if settings.HasField("scale") else transform.scale
        if settings.crop_mode not in ("warp", "square"):
            raise ModelError(f'crop_mode is {settings.crop_mode!r}; it must be "warp" or "square"')
        if self._size <= 2 * self._context:
            raise ModelError(f"crop_size is {self._size}; it must be above twice the context_pad of {self._context}")
        if not 0 <= settings.fg_fraction <= 1:
            raise ModelError(f"fg_fraction is {settings.fg_fraction:g}; it must be from 0 to 1")
        foreground = int(np.float32(self._whole_batch) * np.float32(settings.fg_fraction))
        self._background = self._whole_batch - foreground
        self._file = WindowFile(settings.source, settings.fg_threshold, settings.bg_threshold)
        for kind, windows, wanted in zip(_KINDS, self._file.windows, (self._background, foreground)):
            if wanted and not len(windows):
                raise DataError(f"{settings.source}: has no {kind} windows at these thresholds")
        objects = self._file.windows[1]
        transform.check_labels(objects[:, 2], lambda at: f"{settings.source}: line {objects[at, 1]}")
        self._root, self._folder = folder_prefix(settings.root_folder), pinned_path("")
        self._cache: dict[int, bytes] | None = {} if settings.cache_images else None
        self._mean = self._central_mean()

    def _central_mean(self) -> Array:
        mean, shape = self._transform.mean, (self._file.channels, self._size, self._size)
        if len(mean) not in (1, shape[0]) or (self._transform.mean_file and min(mean.shape[1:]) < self._size):
            raise ModelError(f"a mean of shape {mean.shape} does not cover windows of shape {shape}")
        if self._transform.mean_file:
            top, left = ((size - self._size) // 2 for size in mean.shape[1:])
            mean = mean[:, top : top + self._size, left : left + self._size]
        return np.broadcast_to(mean, shape)

    def shapes(self, seed: int) -> list[Shape]:
        return [(self._batch, *self._mean.shape), (self._batch,)]

    @contextlib.contextmanager
    def open(self, seed: int, workers: Workers) -> Iterator[Fill]:
        def fill(first: int, slot: Slot) -> None:
            data, labels = slot.lay_out(*((shape, self._mean.dtype) for shape in self.shapes(seed)))
            random = draws(seed, Purpose.CHOICE, first, self._batch).tolist()

            def sample(at: int) -> None:
                windows = self._file.windows[(first + at) % self._whole_batch >= self._background]
                image, line, labels[at], *box = windows[(random[at] >> 1) % len(windows)].tolist()
                name = self._root + self._file.images[image]
                try:
                    self._warp(self._load(image, name), box, self._transform.mirror and random[at] & 1, data[at])
                except DataError as error:
                    raise DataError(f"{self._file.source}: line {line}: {name[:500]}: {error}") from None

            workers.map(sample, range(self._batch))

        yield fill

    def _load(self, number: int, name: str) -> Array:
        content = (self._cache or {}).get(number) or read_bytes(os.path.join(self._folder, name))
        if self._cache is not None:
            self._cache[number] = content
        return self._transform.ordered(decode_image(content, "colour" if self._file.channels == 3 else "grey"))

    def _warp(self, image: Array, box: list[int], mirror: bool, out: Array) -> None:
        """What the context adds beyond the image's edge stays zero."""
        spans = [(box[1], box[3]), (box[0], box[2])]
        problem = f"the window {box} is not inside the image, which is {image.shape[2]} wide and {image.shape[1]} high"
        if any(high < low for low, high in spans):
            raise DataError(f"the window {box} ends before it starts")
        if self._context or self._square:
            spans = self._with_context(spans)
        elif any(low < 0 or high >= size for (low, high), size in zip(spans, image.shape[1:])):
            raise DataError(problem)
        sources, targets = [], []
        for (low, high), size, flipped in zip(spans, image.shape[1:], (False, mirror)):
            start, stop, zoom = max(low, 0), min(high + 1, size), np.float32(self._size) / np.float32(high + 1 - low)
            offset = _nearest(np.float32(high + 1 - stop if flipped else start - low) * zoom)
            length = min(_nearest(np.float32(stop - start) * zoom), self._size - offset)
            if length < 1:
                raise DataError(problem)
            sources.append(slice(start, stop))
            targets.append(slice(offset, offset + length))
        out[...] = 0
        target = out[:, *targets]
        pixels = resize(image[:, *sources], *target.shape[1:])
        target[...] = ((pixels[..., ::-1] if mirror else pixels) - self._mean[:, *targets]) * self._scale

    def _with_context(self, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Grown so that, once warped, the window has `context_pad` pixels on each side. Caffe rounds in float32."""
        growth = np.float32(self._size) / np.float32(self._size - 2 * self._context)
        halves = [np.float32(high + 1 - low) / 2 for low, high in spans]
        centres = [np.float32(low) + half for (low, _), half in zip(spans, halves)]
        reaches = [(max(halves) if self._square else half) * growth for half in halves]
        return [(_nearest(centre - reach), _nearest(centre + reach)) for centre, reach in zip(centres, reaches)]
