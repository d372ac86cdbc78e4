"""Faster R-CNN's region proposals, as PVANet's C++ layer and as the original Python layer make them."""

import operator
from typing import Any

import numpy as np

from ...devices.formats import Array, Shape
from ...errors import DataError, ModelError
from ...layer import Blobs, register_layer
from ...proto import caffe_pb2
from ..base import ArrayLayer, Traits, image_shape, positive
from .boxes import apply_offsets, best_first, numbered, suppress
from .checks import all_positive, not_negative, peek_finite

_ROI_COLUMNS = 5


@register_layer("Proposal")
class ProposalLayer(ArrayLayer):
    """y = rows of (image, x1, y1, x2, y2): the best anchors, moved by the offsets and clipped to the image, after NMS.

    The bottoms are the scores (background, then foreground), the offsets, and each image's (height, width, scale).
    A second top takes the scores. Boxes include their last pixel, so a width is x2 - x1 + 1.
    """

    traits = Traits(bottoms=(3, 3), tops=(1, 2), labels=(2,), tops_with_gradient=0, placement="host")
    settings_field = "proposal_param"
    _score_shape: Shape = ()  # of one row's

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings = self.settings
        for name in ("feat_stride", "base_size", "pre_nms_topn", "post_nms_topn"):
            positive(name, getattr(settings, name))
        not_negative("nms_thresh", settings.nms_thresh)
        ratios, scales = np.array(all_positive("ratio", settings.ratio)), all_positive("scale", settings.scale)
        if not len(ratios) or not scales:
            raise ModelError("needs at least one ratio and one scale")
        widths = self._round(np.sqrt(settings.base_size**2 / ratios))
        shapes = np.column_stack([widths, self._round(widths * ratios)])
        self.anchor_sizes = (shapes[:, None] * np.array(scales)[:, None]).reshape(-1, 2)
        self._reshape_tops(top, self._rows_before_first_pass(image_shape(bottom[0])[0]))

    def _round(self, sides: Array) -> Array:
        return np.floor(sides + 0.5)

    def _rows_before_first_pass(self, images: int) -> int:
        return images * self.settings.post_nms_topn

    def _size_filter(self, sizes: Array, scores: Array, info: Array) -> tuple[Array, Array]:
        """Which boxes go on, and the scores of all. A fourth value in `info` is the width's own scale."""
        least = self.settings.min_size * info[[min(3, len(info) - 1), 2]]
        return np.arange(len(scores)), scores * (sizes >= least).all(axis=1)

    def make_up_indices(self, position: int, array: Array, image: Shape, random: Any) -> None:
        array[...] = 1
        array.reshape(len(array) if array.ndim > 1 else 1, -1)[:, :2] = image

    def _reshape_tops(self, top: Blobs, rows: int) -> None:
        for blob, row_shape in zip(top, [(_ROI_COLUMNS,), self._score_shape]):
            blob.reshape(rows, *row_shape)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        (num, _, *grid), anchors = image_shape(bottom[0]), len(self.anchor_sizes)
        wanted, found = [(num, each * anchors, *grid) for each in (2, 4)], [blob.shape for blob in bottom[:2]]
        if found != wanted:
            raise ModelError(f"{anchors} anchors need scores and offsets of shapes {wanted}, not {found}")
        shape = bottom[2].shape
        rows = shape[0] if len(shape) > 1 else 1
        self.info_shape = rows, bottom[2].count // max(rows, 1)
        if rows not in (1, num) or (rows and self.info_shape[1] < 3):
            raise ModelError(f"needs (height, width, scale) for each of {num} images, not an im_info of shape {shape}")

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        scores, offsets = peek_finite(bottom[0], "scores"), peek_finite(bottom[1], "offsets")
        infos = peek_finite(bottom[2], "image sizes").reshape(self.info_shape)
        if (infos[:, :2] < 1).any():
            raise DataError(f"im_info must hold each image's (height, width, scale), not {infos[:, :3].tolist()}")
        infos = np.broadcast_to(infos, (len(scores), infos.shape[1]))
        with np.errstate(all="ignore"):  # a box that grows to infinity is clipped like any other
            table = numbered([self._propose(*image) for image in zip(scores, offsets, infos)], _ROI_COLUMNS + 1)
        self._reshape_tops(top, len(table))
        for blob, columns in zip(top, np.split(table, [_ROI_COLUMNS], axis=1)):
            blob.data[...] = columns.reshape(blob.shape)

    def _propose(self, scores: Array, offsets: Array, info: Array) -> Array:
        """One image's rows of (box, score)."""
        settings, anchors, (height, width) = self.settings, len(self.anchor_sizes), scores.shape[1:]
        cells = np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1).reshape(-1, 1, 2)
        centres = (cells * settings.feat_stride + settings.base_size / 2).astype(offsets.dtype)
        offsets = offsets.transpose(1, 2, 0).reshape(-1, anchors, 4)
        boxes = apply_offsets(centres, self.anchor_sizes.astype(offsets.dtype), offsets).reshape(-1, 4)
        boxes = boxes.clip(0, info[[1, 0, 1, 0]] - 1)
        if np.isnan(boxes).any():
            raise DataError(f"offsets as large as {np.abs(offsets).max():g} give boxes that are not numbers")
        foreground = scores[anchors:].transpose(1, 2, 0).ravel()
        chosen, foreground = self._size_filter(boxes[:, 2:] - boxes[:, :2] + 1, foreground, info)
        chosen = chosen[best_first(foreground[chosen], settings.pre_nms_topn)]
        with_last_pixel = boxes[chosen] + np.array([0, 0, 1, 1], boxes.dtype)
        chosen = chosen[suppress(with_last_pixel, settings.nms_thresh, settings.post_nms_topn)]
        return np.column_stack([boxes[chosen], foreground[chosen]])


class PythonProposalLayer(ProposalLayer):
    """y = Proposal(scores, offsets, im_info), as `rpn.proposal_layer.ProposalLayer` gives it with the stock `cfg`.

    That layer rounds halves to even, and drops the small boxes to which Proposal gives a score of 0.
    """

    settings_field = ""
    _score_shape = (1,)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        self.settings = _parse_settings(self.param_str)
        if self.phase == caffe_pb2.TRAIN:
            self.settings.pre_nms_topn, self.settings.post_nms_topn = 12000, 2000
        super().setup(bottom, top)

    def _round(self, sides: Array) -> Array:
        return np.round(sides)

    def _rows_before_first_pass(self, images: int) -> int:
        return 1

    def _size_filter(self, sizes: Array, scores: Array, info: Array) -> tuple[Array, Array]:
        return np.flatnonzero((sizes >= self.settings.min_size * info[2]).all(axis=1)), scores


def _parse_settings(param_str: str) -> Any:
    """A ProposalParameter. Its defaults are py-faster-rcnn's for the TEST phase."""
    import yaml

    try:
        given = yaml.safe_load(param_str.replace("!!python/tuple", ""))  # the COCO nets tag their scales so
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ModelError(f"param_str {param_str!r} is not plain YAML: {' '.join(str(error).split())}") from None
    if not isinstance(given, dict) or "feat_stride" not in given:
        raise ModelError(f"param_str {param_str!r} must set 'feat_stride'")
    values: dict[Any, Any] = {"ratios": [0.5, 1, 2], "scales": [8, 16, 32]} | given
    if unknown := [key for key in values if key not in ("feat_stride", "ratios", "scales")]:
        raise ModelError(
            f"param_str sets {unknown[0]!r}, but the built-in proposal layer knows only feat_stride, scales and "
            "ratios; put your own `rpn` package on PYTHONPATH"
        )
    try:
        stride, ratios, scales = operator.index(given["feat_stride"]), list(values["ratios"]), list(values["scales"])
        return caffe_pb2.ProposalParameter(feat_stride=stride, ratio=ratios, scale=scales)
    except (TypeError, ValueError, OverflowError):
        raise ModelError(
            f"in param_str {param_str!r}, feat_stride must be a whole number, and scales and ratios lists of numbers"
        ) from None
