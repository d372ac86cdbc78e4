"""A picture's objects, as rows of (class, instance, xmin, ymin, xmax, ymax, difficult), and their records."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from ...devices.formats import Array
from ...errors import DataError
from ...proto import caffe_pb2
from ...proto.schema import enum_name
from ..images import Colours
from ..records import image_in

_NOTHING = 1e-5  # of a side: records hold float32, so a box that only touches a crop may seem to enter it


class Box(NamedTuple):
    label: int
    corners: tuple[float, ...]  # as fractions of the picture
    difficult: bool = False


class Annotated(NamedTuple):
    image: Array
    label: int
    objects: Array
    boxed: bool  # or else only `label` counts


def annotated_record(image: Array, file: bytes | None, label: int, boxes: Sequence[Box] | None) -> bytes:
    """It holds `file`, or else the pixels. Boxes are grouped by class, in order of first appearance."""
    datum = dict(zip(("channels", "height", "width"), image.shape), label=label, encoded=file is not None)
    record = caffe_pb2.AnnotatedDatum(datum=datum | {"data": file or image.tobytes()})
    if boxes is not None:
        record.type = record.BBOX
    groups: dict[int, Any] = {}
    for label, (xmin, ymin, xmax, ymax), difficult in boxes or ():
        if label not in groups:
            groups[label] = record.annotation_group.add(group_label=label).annotation
        box = {"xmin": xmin, "ymin": ymin, "xmax": xmax, "ymax": ymax, "difficult": difficult}
        groups[label].add(instance_id=len(groups[label]), bbox=box)
    return record.SerializeToString()


def parse_annotated(content: Any, colours: Colours) -> Annotated:
    try:
        record = caffe_pb2.AnnotatedDatum.FromString(bytes(content))
    except DecodeError:
        record = None
    if record is None or not record.HasField("datum"):
        raise DataError("is damaged, or is not an AnnotatedDatum, as convert_annoset writes")
    rows = [
        (group.group_label, each.instance_id, (box := each.bbox).xmin, box.ymin, box.xmax, box.ymax, box.difficult)
        for group in record.annotation_group
        for each in group.annotation
    ]
    if broken := [row[2:6] for row in rows if not math.isfinite(sum(row))]:
        raise DataError(f"has a box with the corners {broken[0]}")
    objects = np.array(rows, np.float64).reshape(-1, 7)
    return Annotated(image_in(record.datum, colours), record.datum.label, objects, record.HasField("type"))


class Cropper:
    """What a crop does to boxes, under a `transform_param`'s `emit_constraint`."""

    def __init__(self, settings: Any) -> None:
        constraint = settings.emit_constraint
        self._rule = enum_name(constraint, "emit_type") if settings.HasField("emit_constraint") else None
        self._overlap = constraint.emit_overlap

    def __call__(self, corners: Array) -> tuple[Array, Array]:
        """From corners as fractions of the crop, the clipped corners and which boxes stay."""
        clipped = np.minimum(np.maximum(corners, 0), 1)
        sides = clipped[:, 2:] - clipped[:, :2]
        stays = sides > _NOTHING
        if self._rule == "CENTER":
            stays &= abs(corners[:, :2] + corners[:, 2:] - 1) <= 1 + _NOTHING  # the edges count as inside
        elif self._rule == "MIN_OVERLAP":
            stays[:, 0] &= sides.prod(1) > self._overlap * (corners[:, 2:] - corners[:, :2]).prod(1)
        return clipped, stays[:, 0] & stays[:, 1]
