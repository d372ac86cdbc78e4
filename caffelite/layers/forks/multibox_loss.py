import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ops
from ...devices.formats import Array, Shape
from ...errors import ModelError
from ...layer import Blobs, register_layer
from ...proto.schema import enum_name, optional
from ..base import ArrayLayer, Traits, positive, sigmoid
from ..labels import normalization
from .boxes import best_first, decode, encode, prior_count, rows_in, suppress
from .checks import not_negative
from .matching import UNMATCHED, match

_ANY_CLASS = 2**24


def _outside(corners: Array) -> Array:
    return (corners < 0) | (corners > 1)


@register_layer("MultiBoxLoss")
class MultiBoxLossLayer(ArrayLayer):
    """loss = (loc_weight * location loss of the positives + confidence loss of those and the negatives) / divisor.

    The bottoms are the offsets, the logits, the priors, and the rows of `ops.BoxLabels`. The forward pass saves the
    gradients, so the backward pass only scales them.
    """

    traits = Traits(bottoms=(4, 4), tops=(1, 1), backward_reads="neither", labels=(2, 3), is_loss=True)
    settings_field = "multibox_loss_param"
    runs_apart = True

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        settings = self.settings
        self._classes = positive("num_classes", settings.num_classes)
        self._box_classes = 1 if settings.share_location else self._classes
        self._background = min(settings.background_label_id, _ANY_CLASS)
        self._code, self._mining = enum_name(settings, "code_type"), enum_name(settings, "mining_type")
        self._logistic = enum_name(settings, "conf_loss_type") == "LOGISTIC"
        self._smooth = enum_name(settings, "loc_loss_type") == "SMOOTH_L1"
        self._threshold = settings.overlap_threshold if enum_name(settings, "match_type") != "BIPARTITE" else math.inf
        self._suppresses = settings.HasField("nms_param") and settings.nms_param.nms_threshold > 0
        self._object_class = self._background + 1 if settings.map_object_to_agnostic else -1
        # In the fork, a bottom that is cut off also loses its term of the loss.
        locations_count, self._scores_count = [*self.layer_param.propagate_down, True, True][:2]
        self._location_weight = settings.loc_weight if locations_count else 0.0
        self._check_settings()

    def _check_settings(self) -> None:
        settings, mines = self.settings, self._mining != "NONE"
        for name in "loc_weight", "neg_pos_ratio", "neg_overlap", "overlap_threshold":
            if not_negative(name, getattr(settings, name)) == math.inf:
                raise ModelError(f"{name} must be finite")
        if self._mining == "HARD_EXAMPLE":
            positive("sample_size", settings.sample_size)
        if optional(settings, "do_neg_mining", mines) != mines:
            raise ModelError(f"do_neg_mining contradicts mining_type {self._mining}; give only mining_type")
        if mines and not settings.share_location:
            raise ModelError(f"mining_type {self._mining} needs share_location; without it, set mining_type: NONE")
        if self._background >= self._classes and not self._logistic:
            raise ModelError(
                f"background_label_id {settings.background_label_id} is not one of {self._classes} classes"
            )
        if settings.map_object_to_agnostic and (self._classes, self._background) != (2, 0):
            raise ModelError("map_object_to_agnostic needs num_classes 2 and background_label_id 0")

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        self._priors = prior_count(bottom[0], bottom[1], bottom[2], self._classes, self._box_classes)
        classes = _ANY_CLASS if self.settings.map_object_to_agnostic else self._classes
        rows = rows_in(bottom[3], "labels", ops.BoxLabels.COLUMNS)
        self._labels = ops.BoxLabels(rows, bottom[0].shape[0], classes, self._background)
        self.save_for_backward(bottom[0].shape, bottom[1].shape, ())
        top[0].reshape(())

    def _divisor(self) -> int | None:
        """None stands for the number of positives."""
        mode, images = normalization(self.layer_param.loss_param), self._labels.images
        if mode == "PRE_FIXED":
            raise ModelError("normalization PRE_FIXED is for R-FCN's losses; use NONE and a loss_weight")
        return None if mode == "VALID" else max({"FULL": images * self._priors, "BATCH_SIZE": images}.get(mode, 1), 1)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        images, rows = self._labels.images, self._labels.boxes(bottom[3].data)
        rows = rows if self.settings.use_difficult_gt else rows[rows[:, 7] == 0]
        offsets = bottom[0].data.reshape(images, self._priors, self._box_classes, 4)
        scores = bottom[1].data.reshape(images, self._priors, self._classes)
        priors, variances = bottom[2].data.reshape(2, self._priors, 4)
        gradients, total, positives = (np.zeros_like(offsets), np.zeros_like(scores)), 0.0, 0
        for image, own in enumerate(np.split(rows, np.searchsorted(rows[:, 0], np.arange(1, images)))[:images]):
            if len(own) or self._mining == "NONE":
                own_gradients = gradients[0][image], gradients[1][image]
                loss, count = self._image_loss(offsets[image], scores[image], priors, variances, own, own_gradients)
                total, positives = total + loss, positives + count
        divisor = self._divisor() or max(positives, 1)
        top[0].data[...] = total / divisor
        for saved, values in zip(self.saved, (*gradients, divisor)):
            saved.data[...] = np.reshape(values, saved.shape)

    def _image_loss(
        self, offsets: Array, scores: Array, priors: Array, variances: Array, rows: Array, gradients: Sequence[Array]
    ) -> tuple[float, int]:
        """With the number of positives. It writes the gradients."""
        settings, boxes = self.settings, rows[:, 3:7]
        classes = rows[:, 1].astype(int) if self._object_class < 0 else np.full(len(rows), self._object_class)
        slopes = 1 / variances if settings.encode_variance_in_target else np.ones_like(variances)
        predicted = decode(self._code, priors[:, None], offsets * (slopes * variances)[:, None])
        matched_by = np.broadcast_to(priors[:, None], predicted.shape) if settings.use_prior_for_matching else predicted
        matches, highest = self._matches(matched_by, boxes, classes)

        at, place = np.nonzero(matches >= 0)
        own_box = matches[at, place]
        misses = offsets[at, place] * slopes[at] - encode(self._code, priors[at], boxes[own_box]) / variances[at]
        if settings.bp_inside:
            misses[_outside(matched_by[at, place])] = 0
        pulls = misses.clip(-1, 1) if self._smooth else misses
        location_losses = (pulls * (misses - pulls / 2)).sum(axis=1)

        labels = np.full(self._priors, -1 if self._logistic and self._mining == "NONE" else self._background)
        labels[at] = classes[own_box]
        hot = labels[:, None] == np.arange(self._classes)
        hot[at, classes[own_box]] |= self._logistic  # with a location for each class, a prior may match several
        confidence_losses, confidence_gradients = self._confidence(scores, hot)

        counted = np.ones(self._priors, bool)
        if self._mining != "NONE":
            hardness = confidence_losses.copy()
            hardness[at] += location_losses
            rivals = priors if settings.use_prior_for_nms else predicted[:, 0]
            counted = self._mine(matches[:, 0], highest, np.where(np.isnan(hardness), np.inf, hardness), rivals)
        total, kept = 0.0, counted[at]
        if self._location_weight:
            total += self._location_weight * location_losses[kept].sum(dtype=float)
            gradients[0][at[kept], place[kept]] = self._location_weight * (pulls * slopes[at])[kept]
        if self._scores_count:
            total += confidence_losses[counted].sum(dtype=float)
            gradients[1][counted] = confidence_gradients[counted]
        return total, int(kept.sum())

    def _matches(self, candidates: Array, boxes: Array, classes: Array) -> tuple[Array, Array]:
        """The box of each prior's each location; and, where they share one, each prior's highest overlap."""
        settings = self.settings
        barred = _outside(candidates).any(axis=2) & settings.ignore_cross_boundary_bbox
        if settings.share_location or settings.use_prior_for_matching:
            shared, highest = match(candidates[:, 0], boxes, barred[:, 0], self._threshold)
        if settings.share_location:
            return shared[:, None], highest
        matches = np.full(barred.shape, UNMATCHED)
        for label in np.unique(classes):
            own = np.flatnonzero(classes == label)
            if settings.use_prior_for_matching:
                matches[:, label] = np.where(np.isin(shared, own), shared, UNMATCHED)
            else:
                found, _ = match(candidates[:, label], boxes[own], barred[:, label], self._threshold)
                matches[found >= 0, label] = own[found[found >= 0]]
        return matches, None

    def _confidence(self, scores: Array, hot: Array) -> tuple[Array, Array]:
        """Each prior's loss, and the gradients."""
        if self._logistic:
            return np.logaddexp(0, np.where(hot, -scores, scores)).sum(axis=1), sigmoid(np, scores) - hot
        shifted = scores - scores.max(axis=1, keepdims=True)
        log_p = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
        return -log_p[hot], np.exp(log_p) - hot

    def _mine(self, matches: Array, highest: Array, hardness: Array, rivals: Array) -> Array:
        """Which priors count. Of equally hard ones, the earlier is taken."""
        settings, counted = self.settings, np.zeros(self._priors, bool)
        if self._mining == "MAX_NEGATIVE":
            counted = matches >= 0
            eligible = np.flatnonzero((matches == UNMATCHED) & (highest < settings.neg_overlap))
            quota = int(np.minimum(np.float32(counted.sum()) * np.float32(settings.neg_pos_ratio), self._priors))
        else:
            eligible, quota = np.arange(self._priors), settings.sample_size
        if self._suppresses:
            most_tried = optional(settings.nms_param, "top_k", -1)
            eligible = eligible[best_first(hardness[eligible], None if most_tried < 0 else most_tried)]
            counted[eligible[suppress(rivals[eligible], settings.nms_param.nms_threshold, quota)]] = True
        else:
            counted[eligible[best_first(hardness[eligible], quota)]] = True
        return counted & (matches >= UNMATCHED)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        for blob, saved, wanted in zip(bottom, self.saved, propagate_down):
            if wanted:
                blob.diff[...] = saved.data * (top[0].diff / np.maximum(self.saved[2].data, 1))

    def op(self) -> ops.Op | None:
        settings = self.settings
        if self._mining != "MAX_NEGATIVE" or self._suppresses or not settings.use_prior_for_matching:
            return None
        return ops.MultiBox(
            labels=self._labels,
            priors=self._priors,
            classes=self._classes,
            object_class=self._object_class,
            uses_difficult=settings.use_difficult_gt,
            bars_crossing=settings.ignore_cross_boundary_bbox,
            match_overlap=self._threshold,
            negative_overlap=settings.neg_overlap,
            negatives_per_positive=settings.neg_pos_ratio,
            code=self._code,
            variance_in_target=settings.encode_variance_in_target,
            inside_only=settings.bp_inside,
            smooth=self._smooth,
            logistic=self._logistic,
            location_weight=self._location_weight,
            scores_count=self._scores_count,
            divisor=self._divisor(),
        )

    def make_up_indices(self, position: int, array: Array, image: Shape, random: Any) -> None:
        def boxes(count: int) -> Array:
            near = random.uniform(0, 0.5, (count, 2))
            return np.hstack([near, near + random.uniform(0.2, 0.5, (count, 2))])

        if position == 2:
            priors, variances = array.reshape(2, -1, 4)
            priors[...], variances[...] = boxes(len(priors)), 0.2
        else:
            rows, objects = (
                array.reshape(-1, ops.BoxLabels.COLUMNS),
                np.setdiff1d(range(self._classes), self._background),
            )
            rows[:, 0] = np.arange(len(rows)) * self._labels.images // max(len(rows), 1) if len(objects) else -1
            rows[:, 1], rows[:, 3:7] = random.choice(objects, len(rows)) if len(objects) else -1, boxes(len(rows))
