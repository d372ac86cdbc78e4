"""SSD's augmentation of one picture and its boxes: distort, expand, crop, resize, add noise."""

import functools
from random import Random
from typing import Any, NamedTuple

import numpy as np

from ...devices.formats import Array
from ...errors import DataError, ModelError
from ...proto.schema import enum_name
from ..images import MOST_PIXELS, checked_size
from .noise import Noise
from .settings import UNCHANGED, Distortion, per_channel, sampler_table, within

_LARGEST_EXPANSION = 100
_PADDINGS: dict[str, Any] = {"MIRRORED": "reflect", "REPEAT_NEAREST": "edge"}

Move = tuple[float, float, float, float]  # of boxes: the factors for x and y, then the shifts
_STILL: Move = 1, 1, 0, 0


class Augmented(NamedTuple):
    """The boxes are left to the caller, which can move a whole batch's at once."""

    image: Array
    into_crop: Move = _STILL
    into_padding: Move = _STILL


@functools.cache
def _compiled() -> Any:
    from . import compiled

    return compiled


class Resizing:
    def __init__(self, settings: Any) -> None:
        self.mode = enum_name(settings, "resize_mode")
        size = checked_size(settings.height, settings.width, "resize_param's height and width")
        if size is None:
            raise ModelError("resize_param needs a height and a width")
        self.height, self.width = size
        self.interpolations = list(settings.interp_mode) or [settings.LINEAR]
        self._padding, self._pad_values = _PADDINGS.get(enum_name(settings, "pad_mode")), list(settings.pad_value)

    def size(self, height: int, width: int) -> tuple[int, int]:
        """Before any padding. The fork rounds down in float32, and a pixel may hang on that."""
        if self.mode == "WARP":
            return self.height, self.width
        aspect, wanted = np.float32(width) / np.float32(height), np.float32(self.width) / np.float32(self.height)
        if aspect < wanted if self.mode == "FIT_SMALL_SIZE" else aspect > wanted:
            return max(int(np.float32(self.width) / aspect), 1), self.width
        return self.height, max(int(aspect * np.float32(self.height)), 1)

    def move_for_padding(self, aspect: float) -> Move:
        """As in the fork, the boxes take the size and padding before rounding."""
        across, down = min(aspect * self.height / self.width, 1), min(self.width / aspect / self.height, 1)
        return across, down, (1 - across) / 2, (1 - down) / 2

    def pad(self, image: Array) -> Array:
        channels, height, width = image.shape
        top, left = (self.height - height) // 2, (self.width - width) // 2
        margins = (0, 0), (top, self.height - height - top), (left, self.width - width - left)
        if self._padding:
            return np.pad(image, margins, self._padding)
        padded = np.empty((channels, self.height, self.width), np.uint8)
        padded[...] = per_channel(self._pad_values, channels, "pad_value")[:, None, None]
        padded[:, top : top + height, left : left + width] = image
        return padded


class Augmenter:
    """`mean` is what expansion fills with, in the order of a record's channels."""

    def __init__(self, settings: Any, samplers: Any, mean: Array) -> None:
        has = settings.HasField
        self._distortion = Distortion(settings.distort_param) if has("distort_param") else None
        self._expansion_chance = within(settings.expand_param, "prob", 0, 1) if has("expand_param") else 0
        self._expansion = within(settings.expand_param, "max_expand_ratio", 1, _LARGEST_EXPANSION)
        self._samplers = sampler_table(samplers)
        self.resizing = Resizing(settings.resize_param) if has("resize_param") else None
        self._noise = Noise(settings.noise_param) if has("noise_param") else None
        self._filling = functools.cache(lambda channels: per_channel(mean, channels, "mean_value").astype(np.float32))
        self._idle = not (
            self._distortion or self._expansion_chance or len(self._samplers) or self.resizing or self._noise
        )

    def __call__(self, image: Array, objects: Array, key: int) -> Augmented:
        """The result follows from `key`. Each draw is one of `Random.random`, which no Python release changes."""
        if self._idle:
            return Augmented(image)
        if image.dtype != np.uint8:
            raise DataError("holds float_data, and only pictures of bytes can be resized or augmented")
        compiled, random = _compiled(), Random(key)
        channels, height, width = image.shape
        x, y, across, down = 0, 0, width, height  # the picture's place on a canvas, and the canvas's size
        if random.random() < self._expansion_chance:
            ratio = random.uniform(1, self._expansion)
            across, down = int(width * ratio), int(height * ratio)
            x, y = int(random.random() * (across - width + 1)), int(random.random() * (down - height + 1))
        left, top, across, down = compiled.sample_window(
            self._samplers, objects, (x, y, width, height), across, down, key
        )
        x, y = x - left, y - top
        part = image[:, max(-y, 0) : max(down - y, 0), max(-x, 0) : max(across - x, 0)]

        size, interpolation = (down, across), compiled.NEAREST
        if (resizing := self.resizing) and (size := resizing.size(down, across)) != (down, across):
            interpolation = resizing.interpolations[int(random.random() * len(resizing.interpolations))]
        if size[0] * size[1] > MOST_PIXELS:
            raise DataError(f"would become {size[0]} high and {size[1]} wide; the limit is {MOST_PIXELS} pixels")
        colour, order = self._distortion.draw(random) if self._distortion else (UNCHANGED, None)
        filling, out = self._filling(channels), np.empty((channels, *size), np.uint8)
        if order := order if channels == 3 else None:
            filling = filling[np.argsort(order)]  # the canvas is not shuffled
        compiled.render(part, (max(x, 0), max(y, 0), across, down), filling, colour, interpolation, out)
        if order:
            out = out[order]

        into_crop, into_padding = (width / across, height / down, x / across, y / down), _STILL
        if resizing and resizing.mode == "FIT_LARGE_SIZE_AND_PAD":
            out, into_padding = resizing.pad(out), resizing.move_for_padding(across / down)
        return Augmented(self._noise(out, random) if self._noise else out, into_crop, into_padding)
