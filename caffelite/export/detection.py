"""Converters for the heads of SSD, YOLO and Faster R-CNN. Each ends in NonMaxSuppression."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..layers.forks.boxes import DETECTION_COLUMNS
from ..layers.forks.proposal import PythonProposalLayer
from ..proto.schema import enum_name, optional
from .builder import INT64, Converter, ExportStep, Term, Unexportable

_LOWEST = float(np.finfo(np.float32).min)


def _pairs(boxes: Term) -> list[Term]:
    return boxes.builder.several(2, "Split", boxes, axis=-1)


def _corners(centres: Term, sizes: Term) -> Term:
    halves = sizes * 0.5
    return centres.builder.concat([centres - halves, centres + halves], -1)


def _best(scores: Term, count: int) -> list[Term]:
    """The highest of each row, and their places. Of equal scores, the earlier comes first."""
    return scores.builder.several(2, "TopK", scores, [count])


def _gather(values: Term, places: Term) -> Term:
    """From (groups, candidates, ...) by (groups, count)."""
    return values.op("GatherND", places.expand(2), batch_dims=1)


def _suppress(boxes: Term, scores: Term, most: int, overlap: float, least: float) -> Term:
    """(groups, count, 4) and (groups, count) give a row of (group, index) for each box that stays, best first."""
    starts, ends = _pairs(boxes)
    proper = boxes.builder.concat([starts, ends.op("Max", starts)], -1)  # ONNX would turn an inverted box round
    chosen = proper.op("NonMaxSuppression", scores.expand(1), [most], [min(max(overlap, 0.0), 1.0)], [least])
    return chosen.take([0, 2], axis=1)


def _rows(chosen: Term, *columns: Term) -> Term:
    """The image's index and then the columns, which are (images, count, width), for each (image, index)."""
    return chosen.builder.concat([chosen.cut(1, 0, 1).cast(), *(part.op("GatherND", chosen) for part in columns)], 1)


def _detections(step: ExportStep, rows: Term) -> Term:
    """If there are none at all, each image gets one row of -1."""
    builder, images = step.builder, step.x.size(0)
    count = (images * rows.size(0).op("Equal", 0).cast(INT64)).take(0)
    numbers = builder.op("Range", 0, count, 1).cast().expand(1)
    blanks = numbers.op("Pad", [0, 0, 0, DETECTION_COLUMNS - 1], -1.0)
    return builder.concat([rows, blanks], 0).expand(0, 1)


def _ssd_boxes(step: ExportStep, priors: int) -> Term:
    """(images, priors, 1 or classes, 4)"""
    settings, table = step.settings, step.bottom[2].reshape(2, priors, 1, 4)
    offsets, anchors, code = step.x.reshape(0, priors, -1, 4), table.take(0), enum_name(settings, "code_type")
    offsets = offsets if settings.variance_encoded_in_target else offsets * table.take(1)
    starts, ends = _pairs(anchors)
    sizes = ends - starts
    if code == "CENTER_SIZE":
        shifts, growths = _pairs(offsets)
        boxes = _corners((starts + ends) * 0.5 + shifts * sizes, growths.op("Exp") * sizes)
    else:
        boxes = anchors + (offsets * sizes.op("Tile", [1, 1, 2]) if code == "CORNER_SIZE" else offsets)
    return boxes.op("Clip", 0.0, 1.0) if settings.clip else boxes


def _detection_output(step: ExportStep) -> Term:
    settings, nms, priors = step.settings, step.settings.nms_param, step.fixed(2, 3, bottom=2)[0] // 4
    if nms.eta != 1 and nms.nms_threshold > 0.5:
        raise Unexportable(f"ONNX's NonMaxSuppression has no threshold that adapts, as eta {nms.eta:g} asks")
    labels = [label for label in range(settings.num_classes) if label != settings.background_label_id]
    count = priors if optional(nms, "top_k", -1) < 0 else min(nms.top_k, priors)
    candidates = len(labels) * count
    most = candidates if settings.keep_top_k < 0 else min(settings.keep_top_k, candidates)
    if not most:
        raise Unexportable("its settings let no detection through")

    # Each class of each image is a group of its own for NMS, because `top_k` picks other priors for each.
    scores = step.bottom[1].reshape(0, priors, -1).take(labels, axis=2).transpose(0, 2, 1).reshape(-1, priors)
    scores, places = _best(scores, count)
    each = 1 if settings.share_location else settings.num_classes
    places = places.reshape(-1, len(labels), count) * each + np.array(labels)[:, None] % each
    boxes = _gather(_ssd_boxes(step, priors).reshape(0, -1, 4), places.reshape(0, -1))
    least = max(optional(settings, "confidence_threshold", _LOWEST), _LOWEST)
    kept = _suppress(boxes.reshape(-1, count, 4), scores, most, nms.nms_threshold, least)
    stays = scores.zeros_like().op("ScatterND", kept, kept.take(0, axis=1).zeros_like() + 1.0).reshape(-1, candidates)
    scores = scores.reshape(-1, candidates)
    if most < candidates:
        best = _best((stays > 0.0).op("Where", scores, -math.inf), most)[1]
        stays = stays.zeros_like().op("ScatterElements", best, stays.op("GatherElements", best, axis=1), axis=1)
    names = (scores.zeros_like() + np.repeat(labels, count).astype(float)).expand(2)
    return _detections(step, _rows(stays.op("NonZero").transpose(1, 0), names, scores.expand(2), boxes))


def _cells(height: int, width: int, each: int) -> Any:
    """The (x, y) of each cell, `each` times over."""
    return np.indices((height, width), float)[::-1].reshape(2, -1).T.repeat(each, axis=0)


def _yolo(step: ExportStep, classify: Callable[[Term], tuple[Term, Term]], least: float) -> Term:
    """`classify` turns (images, boxes, classes) logits into the labels and probabilities of each box's candidates."""
    settings, layer, parts, total = step.settings, step.node.layer, [], 0
    for at, (x, anchors) in enumerate(zip(step.bottom, layer.anchors)):  # type: ignore[attr-defined]
        _, height, width = step.fixed(1, bottom=at)
        grid = x.transpose(0, 2, 3, 1).reshape(0, -1, 5 + settings.num_classes)
        centres = grid.cut(2, 0, 2).op("Sigmoid") + _cells(height, width, settings.num_box)
        sizes = grid.cut(2, 2, 4).op("Exp") * np.tile(anchors, (height * width, 1))
        labels, probabilities = classify(grid.cut(2, 5))
        scores = (grid.cut(2, 4, 5).op("Sigmoid") * probabilities).expand(3)
        boxes = (_corners(centres, sizes) / np.array([width, height] * 2, float)).expand(2) + scores.zeros_like()
        parts.append(step.builder.concat([labels.expand(3) + 1.0, scores, boxes], 3).reshape(0, -1, 6))
        total += height * width * settings.num_box * settings.num_classes
    table = step.builder.concat(parts, 1)
    overlap = layer.most_overlap  # type: ignore[attr-defined]
    return _detections(step, _rows(_suppress(table.cut(2, 2), table.take(1, axis=2), total, overlap, least), table))


def _yolo_v2(step: ExportStep) -> Term:
    def classify(logits: Term) -> tuple[Term, Term]:
        return logits.op("ArgMax", axis=2).cast(), logits.op("Softmax", axis=2).op("ReduceMax", axes=[2])

    return _yolo(step, classify, float(np.nextafter(np.float32(step.settings.confidence_threshold), -1)))


def _yolo_v3(step: ExportStep) -> Term:
    def classify(logits: Term) -> tuple[Term, Term]:
        return logits.zeros_like() + np.arange(step.settings.num_classes, dtype=float), logits.op("Sigmoid")

    return _yolo(step, classify, step.settings.confidence_threshold)


def _proposal(step: ExportStep) -> list[Term]:
    settings, layer, (_, height, width) = step.settings, step.node.layer, step.fixed(1)
    anchors, columns = layer.anchor_sizes, layer.info_shape[1]  # type: ignore[attr-defined]
    info, sizes = step.bottom[2].reshape(-1, 1, columns), np.tile(anchors, (height * width, 1))
    centres = _cells(height, width, len(anchors)) * settings.feat_stride + settings.base_size / 2
    shifts, growths = _pairs(step.bottom[1].transpose(0, 2, 3, 1).reshape(0, -1, 4))
    boxes = _corners(shifts * sizes + centres, growths.op("Exp") * sizes)
    boxes = boxes.op("Max", 0.0).op("Min", info.take([1, 0, 1, 0], axis=2) - 1.0)

    drops_small = isinstance(layer, PythonProposalLayer)  # the other gives them a score of 0
    scales = info.take([2 if drops_small else min(3, columns - 1), 2], axis=2)
    starts, ends = _pairs(boxes)
    large = (ends - starts + 1.0 >= scales * float(settings.min_size)).cast().op("ReduceMin", axes=[2], keepdims=0)
    scores = step.x.cut(1, len(anchors)).transpose(0, 2, 3, 1).reshape(0, -1)
    scores = (large > 0.0).op("Where", scores, -math.inf if drops_small else 0.0)
    scores, places = _best(scores, min(settings.pre_nms_topn, len(sizes)))
    boxes = _gather(boxes, places)
    with_last_pixel = boxes + np.array([0.0, 0, 1, 1])
    chosen = _suppress(with_last_pixel, scores, settings.post_nms_topn, settings.nms_thresh, _LOWEST)
    return [_rows(chosen, boxes), *(scores.op("GatherND", chosen).reshape(*dims) for dims in step.top_dims[1:])]


def _prior_box(step: ExportStep) -> Term:
    for bottom in range(len(step.bottom)):
        step.fixed(2, bottom=bottom)
    return step.builder.constant(step.evaluate())


CONVERTERS: dict[str, Converter] = {
    "DetectionOutput": _detection_output,
    "PriorBox": _prior_box,
    "Proposal": _proposal,
    "YoloDetectionOutput": _yolo_v2,
    "Yolov3DetectionOutput": _yolo_v3,
}
