"""The OCR forks' CTC losses and decoder. Their scores are (steps, streams, classes), before any softmax."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...blob import Blob
from ...devices.formats import Array
from ...errors import DataError, ModelError
from ...layer import Blobs, register_layer
from ..base import ArrayLayer, Traits
from .ctc_maths import Alignments, Sequences, compacted, edit_distances


def _sizes(scores: Blob) -> tuple[int, int, int]:
    shape = scores.shape
    if len(shape) < 3 or math.prod(shape[3:]) != 1 or not scores.count:
        raise ModelError(f"needs scores of shape (steps, streams, classes), none of them 0, not {shape}")
    return shape[0], shape[1], shape[2]


def _blank(name: str, index: int, classes: int) -> int:
    if not -1 <= index < classes:
        raise ModelError(f"{name} is {index}; it must be from 0 to {classes - 1}, or -1 for the last class")
    return index % classes


def _check_labels(labels: Blob, streams: int) -> None:
    if labels.shape[:1] != (streams,) or not labels.count:
        raise ModelError(f"needs labels of shape ({streams}, longest), a row for each stream, not {labels.shape}")


def _whole_numbers(xp: Any, values: Array, most: int, noun: str, advice: str = "") -> Array:
    """The streams are the first axis."""
    bad = ~((values >= 0) & (values <= most) & (values == xp.floor(values)))
    if bad.any():
        stream, value = int(xp.nonzero(bad)[0][0]), float(values[bad][0])
        raise DataError(f"{noun} {value:.9g} of stream {stream} is not a whole number from 0 to {most}{advice}")
    return values.astype(int)


def _without_blanks(xp: Any, rows: Array, classes: int, blank: int) -> Sequences:
    items = _whole_numbers(xp, rows, classes - 1, "label", f"; short rows are padded with the blank, {blank}")
    return compacted(xp, items, items != blank)


class _CtcLayer(ArrayLayer):
    """loss = the mean over the streams of -log(the probability of all the paths that spell the stream's labels)."""

    traits = Traits(bottoms=(2, 2), tops=(1, 1), backward_reads="neither", labels=(1, 2, 3), is_loss=True)
    _blank: int
    _steps: int  # that are read

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        self._sizes = _sizes(bottom[0])
        self._check(bottom, *self._sizes)
        top[0].reshape(())
        self.save_for_backward(self._sizes)  # the gradient of the losses' sum

    def _check(self, bottom: Blobs, steps: int, streams: int, classes: int) -> None:
        raise NotImplementedError

    def _targets(self, bottom: Blobs) -> tuple[Array, Sequences]:
        """Each stream's number of steps, and its labels."""
        _, streams, classes = self._sizes
        labels = _without_blanks(self.xp, bottom[1].data.reshape(streams, -1), classes, self._blank)
        return self.xp.full(streams, self._steps), labels

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        xp, (steps, labels) = self.xp, self._targets(bottom)
        needed = labels.steps_needed(xp)
        if (needed > steps).any():
            at = int((needed > steps).argmax())
            raise DataError(
                f"the {int(labels.lengths[at])} labels of stream {at} are too long for its {int(steps[at])} steps: "
                f"they need {int(needed[at])}, one for each and one between equal neighbours"
            )
        alignments = Alignments(xp, bottom[0].data.reshape(self._sizes), steps, labels, self._blank)
        top[0].data[...] = alignments.losses.mean()
        if self.saved:
            self.saved[0].data[...] = alignments.gradient()

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        bottom[0].diff[...] = self.saved[0].data.reshape(bottom[0].shape) * (top[0].diff / self._sizes[1])


@dataclass(frozen=True)
class CtcLossSettings:
    alphabet_size: int | None = None  # with the blank
    time_step: int | None = None  # later steps are not read
    blank_label: int = 0


@register_layer("CtcLoss", ctc_loss_param=CtcLossSettings)
class CtcLossLayer(_CtcLayer):
    """That of warpctc-caffe. The labels are (streams, longest), padded with blanks."""

    def _check(self, bottom: Blobs, steps: int, streams: int, classes: int) -> None:
        settings = self.settings
        _check_labels(bottom[1], streams)
        if settings.alphabet_size not in (None, classes):
            raise ModelError(f"alphabet_size is {settings.alphabet_size}, but the scores have {classes} classes")
        self._blank = _blank("blank_label", settings.blank_label, classes)
        self._steps = steps if settings.time_step is None else settings.time_step
        if not 1 <= self._steps <= steps:
            raise ModelError(f"time_step is {self._steps}; it must be from 1 to the scores' {steps} steps")


@dataclass(frozen=True)
class WarpCtcLossSettings:
    blank_index: int = 0


@register_layer("WarpCTCLoss", ctc_loss_param=WarpCtcLossSettings)
class WarpCTCLossLayer(_CtcLayer):
    """That of caffe_ocr. After the scores come labels as for CtcLoss, or else each stream's number of steps, its number
    of labels, and labels of shape (longest, streams).
    """

    traits = replace(_CtcLayer.traits, bottoms=(2, 4))

    def _check(self, bottom: Blobs, steps: int, streams: int, classes: int) -> None:
        self._blank, self._steps = _blank("blank_index", self.settings.blank_index, classes), steps
        if len(bottom) == 2:
            _check_labels(bottom[1], streams)
        elif len(bottom) == 3:
            raise ModelError(
                "has 3 bottoms, whose labels the forks number in different ways; give the scores and labels, or the "
                "scores, the numbers of steps, the numbers of labels and the labels"
            )
        elif {bottom[1].count, bottom[2].count, math.prod(bottom[3].shape[1:])} != {streams} or not bottom[3].count:
            raise ModelError(
                f"needs {streams} numbers of steps, {streams} numbers of labels and labels of shape "
                f"(longest, {streams}), not {', '.join(str(blob.shape) for blob in bottom[1:])}"
            )

    def _targets(self, bottom: Blobs) -> tuple[Array, Sequences]:
        if len(bottom) == 2:
            return super()._targets(bottom)
        xp, (most, streams, classes) = self.xp, self._sizes
        rows = bottom[3].data.reshape(-1, streams).T
        steps = _whole_numbers(xp, bottom[1].data.ravel(), most, "the number of steps")
        lengths = _whole_numbers(xp, bottom[2].data.ravel(), rows.shape[1], "the number of labels")
        present = Sequences(rows, lengths).present(xp)
        items = _whole_numbers(xp, xp.where(present, rows, 0), classes - 1, "label")
        if (blanks := (present & (items == self._blank)).any(axis=1)).any():
            raise DataError(f"label {self._blank} of stream {int(blanks.argmax())} is the blank; see blank_index")
        return steps, Sequences(items, lengths)


@dataclass(frozen=True)
class CtcDecoderSettings:
    blank_index: int | None = None  # by default the first class, but with markers the last, as in each form's fork
    ctc_merge_repeated: bool = True


@register_layer("CTCGreedyDecoder", ctc_decoder_param=CtcDecoderSettings)
class CTCGreedyDecoderLayer(ArrayLayer):
    """Each step's best class, without repeats and blanks, as (streams, steps, 1, 1) padded with -1.

    A second bottom of shape (steps, streams) holds markers: a 0 after the first step ends a stream. A second top takes
    minus the sum of the best scores. If the second bottom holds labels, the one top takes two accuracies instead.
    """

    traits = Traits(bottoms=(1, 2), tops=(1, 2), backward_reads="neither", labels=(1,), tops_with_gradient=0)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        steps, streams, _ = _sizes(bottom[0])
        self.judges = len(bottom) == 2 and len(top) == 1 and bottom[1].shape[:1] == (streams,)
        if self.judges and steps == streams > 1 and bottom[1].count == steps * streams:
            raise ModelError(
                f"its second bottom, of shape {bottom[1].shape}, could hold markers or labels; for markers add a "
                "second top, and for labels change the batch size"
            )

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        steps, streams, classes = self._sizes = _sizes(bottom[0])
        self._marked = len(bottom) == 2 and not self.judges
        index = self.settings.blank_index
        self.blank = _blank("blank_index", -self._marked if index is None else index, classes)
        if self._marked and (bottom[1].shape[:1] != (steps,) or bottom[1].count != steps * streams):
            raise ModelError(
                f"needs markers of shape ({steps}, {streams}) or, with one top, labels of shape ({streams}, longest), "
                f"not {bottom[1].shape}"
            )
        if self.judges:
            _check_labels(bottom[1], streams)
        for blob, shape in zip(top, [(1, 2) if self.judges else (streams, steps), (streams, 1)]):
            blob.reshape(*shape, 1, 1)

    def make_up_indices(self, position: int, array: Array, image: Any, random: Any) -> None:
        array[1:] = self._marked

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        xp, (steps, streams, classes) = self.xp, self._sizes
        scores = bottom[0].data.reshape(self._sizes)
        best, running = scores.argmax(axis=2).T, xp.ones((streams, steps), bool)
        if self._marked:
            ends = (bottom[1].data.reshape(steps, streams).T == 0).cumsum(axis=1)
            running = ends == ends[:, :1]
        kept = running & (best != self.blank)
        if self.settings.ctc_merge_repeated:
            kept[:, 1:] &= best[:, 1:] != best[:, :-1]
        found = compacted(xp, best, kept)
        if self.judges:
            wanted = _without_blanks(xp, bottom[1].data.reshape(streams, -1), classes, self.blank)
            errors = edit_distances(xp, found, wanted)
            top[0].data[0, 0] = 1 - (errors / xp.maximum(xp.maximum(found.lengths, wanted.lengths), 1)).mean()
            top[0].data[0, 1] = (errors == 0).mean()
            return
        top[0].data[:, :, 0, 0] = xp.where(found.present(xp), found.items, -1)
        for blob in top[1:]:
            blob.data[:, 0, 0, 0] = -xp.where(running, scores.max(axis=2).T, 0).sum(axis=1)
