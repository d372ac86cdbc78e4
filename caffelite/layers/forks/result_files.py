"""DetectionOutput's `save_output_param`: the files that the benchmarks' own scorers read."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...data.lists import pinned_path, reason
from ...devices.formats import Array
from ...errors import ModelError, logger
from ...process.files import write_file
from ...proto import caffe_pb2
from ...proto.text import parse_message, read_text
from .pictures import Pictures

_FORMATS = "VOC", "COCO", "ILSVRC"


def _class_names(path: str, labels: Sequence[int]) -> dict[int, str]:
    label_map = caffe_pb2.LabelMap()
    parse_message(read_text(path), path, label_map, False)
    names = {item.label: item.name for item in label_map.item}
    for label in labels:
        if not names.get(label):
            raise ModelError(f"{path}: has no name for class {label}")
    if len({names[label] for label in labels}) < len(labels):
        raise ModelError(f"{path}: gives two classes one name")
    return {label: names[label] for label in labels}


def _identifier(name: str) -> int | str:
    """COCO numbers its pictures and classes."""
    return int(name) if name.isdecimal() and len(name) < 20 else name


class ResultFiles:
    """Gathers detections, and writes them each time that the list of pictures has been gone through."""

    def __init__(self, settings: Any, labels: Sequence[int]) -> None:
        self._format, self._prefix = settings.output_format, settings.output_name_prefix
        if self._format not in _FORMATS:
            raise ModelError(f"output_format is {self._format!r}; it must be one of {', '.join(_FORMATS)}")
        if not (settings.label_map_file and settings.name_size_file):
            raise ModelError("it needs a label_map_file and a name_size_file")
        self._folder, self._names = (
            pinned_path(settings.output_directory),
            _class_names(settings.label_map_file, labels),
        )
        for part in self._prefix, *(self._names.values() if self._format == "VOC" else ()):
            if set(part) & set("/\\\0"):
                raise ModelError(f"{part!r} cannot be part of a file's name")
        self.pictures = Pictures(settings)
        if settings.num_test_image > (listed := len(self.pictures.listed)):
            raise ModelError(f"num_test_image is {settings.num_test_image}; {settings.name_size_file} lists {listed}")
        del self.pictures.listed[settings.num_test_image or listed :]
        self._found: dict[int, Array] = {}

    def add(self, images: Sequence[Array]) -> None:
        """Each image's rows of (label, score, box)."""
        count = len(self.pictures.listed)
        for place, rows in zip(self.pictures.take(len(images)), images):
            self._found[place] = np.column_stack([rows[:, :2], self.pictures.in_pixels(place, rows[:, 2:])])
            if place == count - 1:
                if len(self._found) == count:  # a run that resumed halfway through the list has only its end
                    self._write()
                self._found.clear()

    def _detections(self) -> Iterator[tuple[str, int, float, list[float]]]:
        """With boxes as x, y, width and height."""
        for place, picture in enumerate(self.pictures.listed):
            for label, score, x1, y1, x2, y2 in self._found[place].tolist():
                yield picture.name, int(label), float(f"{score:g}"), [round(v, 2) for v in (x1, y1, x2 - x1, y2 - y1)]

    def _texts(self) -> dict[str, str]:
        """By the ends of their files' names."""
        if self._format == "COCO":
            entries = [
                {
                    "image_id": _identifier(name),
                    "category_id": _identifier(self._names[label]),
                    "bbox": box,
                    "score": score,
                }
                for name, label, score, box in self._detections()
            ]
            return {".json": json.dumps(entries) + "\n"}
        by_class = self._format == "VOC"
        lines: dict[str, list[str]] = {name: [] for name in (self._names.values() if by_class else [""])}
        for name, label, score, box in self._detections():
            x, y, width, height = np.trunc(box).tolist()  # as the fork rounds, on which published scores rest
            figures = f"{score:g} {x:.0f} {y:.0f} {x + width:.0f} {y + height:.0f}\n"
            lines[self._names[label] * by_class].append(
                f"{name} {figures}" if by_class else f"{name} {label} {figures}"
            )
        return {f"{name}.txt": "".join(own) for name, own in lines.items()}

    def _write(self) -> None:
        """A failure here must not end a run that has trained for days."""
        try:
            os.makedirs(self._folder, exist_ok=True)
            for end, text in self._texts().items():
                write_file(os.path.join(self._folder, self._prefix + end), text.encode(errors="surrogateescape"))
        except (OSError, ValueError, ModelError) as error:
            logger.warning("%s: the detections were not saved: %s", self._folder, reason(error))
