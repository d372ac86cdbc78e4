"""The augmentation's settings, checked and in the forms that its loops take."""

import math
from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np

from ...devices.formats import Array
from ...errors import DataError, ModelError
from ...proto.schema import optional

_MOST_TRIALS = 100_000
_MEASURES = "jaccard_overlap", "sample_coverage", "object_coverage"

Colour = tuple[float, float, float, float, float]
UNCHANGED: Colour = 0.0, 1.0, 1.0, 0.0, 1.0


def within(message: Any, field: str, least: float, most: float) -> float:
    if not least <= (value := getattr(message, field)) <= most:
        raise ModelError(f"{field} is {value:g}; it must be from {least:g} to {most:g}")
    return value


def _span(message: Any, lower: str, upper: str, least: float, most: float) -> tuple[float, float]:
    low, high = within(message, lower, least, most), within(message, upper, least, most)
    if low > high:
        raise ModelError(f"{lower} is {low:g}, which is above {upper}, {high:g}")
    return low, high


def per_channel(values: Sequence[float] | Array, channels: int, name: str) -> Array:
    """A colour in 8 bits, from no value, one, or one for each channel."""
    if len(values) not in (0, 1, channels):
        raise DataError(f"has {channels} channels, but there are {len(values)} of {name}")
    return np.resize(np.nan_to_num(np.rint(list(values) or [0.0])).clip(0, 255), channels).astype(np.uint8)


def sampler_table(samplers: Sequence[Any]) -> Array:
    """A row for each sampler that is on, as `compiled.sample_window` reads them."""
    rows = []
    for each in (sampler for sampler in samplers if sampler.use_original_image):
        constraint = each.sample_constraint
        limits: list[float] = []
        for name in _MEASURES:
            low, high = optional(constraint, f"min_{name}", -math.inf), optional(constraint, f"max_{name}", math.inf)
            if not low <= high:
                raise ModelError(f"min_{name} is {low:g} and max_{name} is {high:g}, which no crop can meet")
            limits += low, high
        scales = _span(each.sampler, "min_scale", "max_scale", 1e-6, 1)
        ratios = _span(each.sampler, "min_aspect_ratio", "max_aspect_ratio", 1e-6, 1e6)
        counts = within(each, "max_trials", 0, _MOST_TRIALS), optional(each, "max_sample", math.inf)
        rows.append((*counts, *scales, *ratios, bool(constraint.ListFields()), *limits))
    return np.array(rows, np.float64).reshape(-1, 13)


class Distortion:
    def __init__(self, settings: Any) -> None:
        self._steps = []  # the chance, the range, and the value that does nothing
        for name in "brightness", "contrast", "saturation", "hue":
            chance, adds = within(settings, f"{name}_prob", 0, 1), name in ("brightness", "hue")
            if not chance:
                low = high = 0.0
            elif adds:
                low = -(high := within(settings, f"{name}_delta", 0, 255))
            else:
                low, high = _span(settings, f"{name}_lower", f"{name}_upper", 0, 255)
            self._steps.append((chance, low, high, 0.0 if adds else 1.0))
        self._shuffle = within(settings, "random_order_prob", 0, 1)

    def draw(self, random: Random) -> tuple[Colour, list[int] | None]:
        """The colour as `compiled.render` takes it, and any new order for three channels."""
        brightness, contrast, saturation, hue = (
            random.uniform(low, high) if random.random() < chance else neutral
            for chance, low, high, neutral in self._steps
        )
        early, late = (contrast, 1.0) if random.random() < 0.5 else (1.0, contrast)
        order = sorted(range(3), key=lambda _: random.random()) if random.random() < self._shuffle else None
        return (brightness, early, saturation, hue / 30, late), order
