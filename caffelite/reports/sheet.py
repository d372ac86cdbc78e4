"""A sheet of samples, each with its boxes, its label map or its label."""

import colorsys
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..devices.formats import Array

_SMALLEST, _LARGEST = 224, 400  # a tile's longer side
_GAP, _LINE = 8, 16
_LONGEST_NAME = 40
_PAPER, _INK = (32, 32, 32), (235, 235, 235)
_IGNORED = 255, -1


class Sample(NamedTuple):
    picture: Array  # (height, width, 3) bytes, in RGB order
    boxes: Array = None  # rows of class, instance, xmin, ymin, xmax, ymax, difficult
    mask: Array = None  # (height, width) classes, at any resolution
    values: Array = None  # a label, or several


def _colour(label: float) -> tuple[int, ...]:
    """Steps of the golden ratio keep neighbouring classes apart."""
    if label in _IGNORED or not math.isfinite(label):
        return 255, 255, 255
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.75, 1))


class _Painter:
    def __init__(self, names: Mapping[float, str]) -> None:
        from PIL import ImageFont

        self._names, self._font = names, ImageFont.load_default(12)

    def _name(self, label: float) -> str:
        name = "".join(letter if letter.isprintable() else " " for letter in self._names.get(label, "")[:_LONGEST_NAME])
        return f"{label:.8g} {name}".strip()

    def _tag(self, draw: Any, x: float, y: float, text: str, colour: tuple[int, ...], right: float) -> float:
        """Returns where it ends. It moves left to end by `right`."""
        width = draw.textlength(text, self._font) + 4
        x = max(min(x, right - width), 0)
        draw.rectangle((x, y, x + width, y + _LINE - 2), fill=colour)
        draw.text((x + 2, y), text, fill=(0, 0, 0), font=self._font)
        return x + width

    def tile(self, sample: Sample, side: int) -> Any:
        """The picture, over a line of text."""
        from PIL import Image, ImageDraw

        factor = side / max(sample.picture.shape[:2])
        height, width = (max(round(length * factor), 1) for length in sample.picture.shape[:2])
        method = Image.Resampling.NEAREST if factor > 1 else Image.Resampling.BOX
        pixels, classes = np.array(Image.fromarray(sample.picture).resize((width, height), method)), np.empty(0)
        if sample.mask is not None:
            classes, indices = np.unique(sample.mask, return_inverse=True)
            places = (
                ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(sample.mask.shape, pixels.shape)
            )
            indices = indices.reshape(sample.mask.shape)[np.ix_(*places)]
            tints, marked = np.array([_colour(label) for label in classes.tolist()])[indices], classes[indices] != 0
            pixels[marked] = (pixels[marked] + tints[marked]) // 2
        tile = Image.new("RGB", (side, height + _LINE + 2), _PAPER)
        tile.paste(Image.fromarray(pixels))
        draw, x = ImageDraw.Draw(tile), 0.0
        boxes = [] if sample.boxes is None else sample.boxes[np.isfinite(sample.boxes).all(1)].tolist()
        tags = []  # drawn last, so that no box crosses them
        for label, _, *corners, difficult in boxes:
            xs, ys = np.sort(np.clip(corners, 0, 1).reshape(2, 2) * (width - 1, height - 1), axis=0).T.round().tolist()
            draw.rectangle((xs[0], ys[0], xs[1], ys[1]), outline=_colour(label), width=1 if difficult else 2)
            text = self._name(label) + " (difficult)" * bool(difficult)
            tags.append((xs[0], max(ys[0] - _LINE + 2, 0), text, _colour(label)))
        for tag in tags:
            self._tag(draw, *tag, width)
        for label in classes[: side // 8].tolist():
            x = self._tag(draw, x, height + 2, self._name(label), _colour(label) if label else (150,) * 3, math.inf) + 3
        draw.text((0, height + 2), self._caption(sample), fill=_INK, font=self._font)
        return tile

    def _caption(self, sample: Sample) -> str:
        if (values := sample.values) is None:
            return "no boxes" if sample.boxes is not None and not len(sample.boxes) else ""
        return self._name(values.item()) if values.size == 1 else " ".join(f"{v:.3g}" for v in values.flat[:16])


def samples_of(pictures: Array, labels: Array, boxed: bool) -> list[Sample]:
    """A batch's. `labels` are AnnotatedData's rows if `boxed`, or else a label map or some numbers for each picture."""
    if boxed:
        rows = labels.reshape(-1, 8)
        return [Sample(picture, rows[rows[:, 0] == at, 1:]) for at, picture in enumerate(pictures)]
    if labels is None or labels.shape[:1] != pictures.shape[:1]:
        return [Sample(picture) for picture in pictures]
    if labels.ndim > 2 and min(labels.shape[-2:]) > 1:
        maps = labels.reshape(len(labels), -1, *labels.shape[-2:])
        maps = np.rint(maps[:, 0]) if maps.shape[1] == 1 else maps.argmax(1)
        return [Sample(picture, mask=mask) for picture, mask in zip(pictures, maps)]
    return [Sample(picture, values=values) for picture, values in zip(pictures, labels)]


def sheet(samples: Sequence[Sample], names: Mapping[float, str]) -> Array:
    """(height, width, 3) bytes in RGB order, with the samples in rows."""
    from PIL import Image

    side = min(max(*(max(sample.picture.shape[:2]) for sample in samples), _SMALLEST), _LARGEST)
    painter, columns = _Painter(names), math.ceil(math.sqrt(len(samples)))
    tiles = [painter.tile(sample, side) for sample in samples]
    across, down = side + _GAP, max(tile.height for tile in tiles) + _GAP
    page = Image.new("RGB", (columns * across + _GAP, -(-len(tiles) // columns) * down + _GAP), _PAPER)
    for at, tile in enumerate(tiles):
        page.paste(tile, (at % columns * across + _GAP, at // columns * down + _GAP))
    return np.asarray(page)
