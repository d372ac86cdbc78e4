"""Connectionist temporal classification, for all the streams of a batch at once."""

from typing import Any, NamedTuple

from ...devices.formats import Array

_NEVER = -1e30  # stands for log(0), so that no sum meets inf - inf


class Sequences(NamedTuple):
    items: Array  # (streams, room) of ints; what lies past a stream's length means nothing
    lengths: Array

    def present(self, xp: Any) -> Array:
        return xp.arange(self.items.shape[1]) < self.lengths[:, None]

    def steps_needed(self, xp: Any) -> Array:
        """Equal neighbours need a blank between them."""
        return self.lengths + ((self.items[:, 1:] == self.items[:, :-1]) & self.present(xp)[:, 1:]).sum(axis=1)


def compacted(xp: Any, items: Array, kept: Array) -> Sequences:
    order = xp.argsort(xp.arange(kept.shape[1]) + kept.shape[1] * ~kept, axis=1)
    return Sequences(xp.take_along_axis(items, order, axis=1), kept.sum(axis=1))


def _only(allowed: Array) -> Array:
    """The logarithm of a mask."""
    return (~allowed).astype(float) * _NEVER


def _spread(xp: Any, paths: Array, jumps: Array) -> Array:
    """Each state is reached from itself, from the one before and, at the cost in `jumps`, from the one before that."""
    reached = paths.copy()
    reached[:, 1:] = xp.logaddexp(paths[:, 1:], paths[:, :-1])
    reached[:, 2:] = xp.logaddexp(reached[:, 2:], paths[:, :-2] + jumps)
    return reached


class Alignments:
    """All the ways to spell the labels in so many steps. The states are the labels, with blanks around each."""

    def __init__(self, xp: Any, scores: Array, steps: Array, labels: Sequences, blank: int) -> None:
        self._xp, streams, room = xp, len(steps), int(labels.lengths.max())
        self._classes = classes = xp.full((streams, 2 * room + 1), blank)
        classes[:, 1::2] = xp.where(labels.present(xp), labels.items, blank)[:, :room]
        self._jumps = _only(classes[:, 2:] != classes[:, :-2])
        self._running = (xp.arange(len(scores))[:, None] < steps)[:, :, None]
        self._streams = xp.arange(streams)[:, None]

        shifted = scores - scores.max(axis=2, keepdims=True)
        self._powers = xp.exp(shifted)
        self._totals = self._powers.sum(axis=2, dtype=float, keepdims=True)
        self._emitted = xp.maximum(shifted[:, self._streams, classes] - xp.log(self._totals), _NEVER)

        states, last = xp.arange(classes.shape[1]), 2 * labels.lengths[:, None]
        self._prefixes, paths = xp.empty(self._emitted.shape), _only(states == xp.zeros_like(last))
        for step, (running, emitted) in enumerate(zip(self._running, self._emitted)):
            self._prefixes[step] = paths = xp.where(running, _spread(xp, paths, self._jumps) + emitted, paths)
        self._endings = _only((states == last) | (states == last - 1))
        whole = paths + self._endings
        most = whole.max(axis=1)
        likelihood = most + xp.log(xp.exp(whole - most[:, None]).sum(axis=1))
        self.losses = xp.where(likelihood < _NEVER / 2, xp.inf, -likelihood)

    def gradient(self) -> Array:
        """Of the sum of the losses, for the scores: the softmax, less the share of the paths that pass each class."""
        xp, classes, suffixes = self._xp, self._classes, self._endings
        shares = xp.empty(self._prefixes.shape)
        for step in reversed(range(len(shares))):
            shares[step] = self._prefixes[step] + suffixes
            earlier = _spread(xp, (suffixes + self._emitted[step])[:, ::-1], self._jumps[:, ::-1])[:, ::-1]
            suffixes = xp.where(self._running[step], earlier, suffixes)
        shares = xp.exp(shares + self.losses[:, None])
        # Each state gets the sum for its class, so it does not matter which of them is written last.
        alike = (classes[:, :, None] == classes[:, None, :]).astype(float)
        shares = xp.matmul(shares.transpose(1, 0, 2), alike).transpose(1, 0, 2)
        gradient = self._powers / self._totals.astype(self._powers.dtype)
        gradient[:, self._streams, classes] = (gradient[:, self._streams, classes] - shares).astype(gradient.dtype)
        return xp.where(self._running, gradient, 0)


def edit_distances(xp: Any, first: Sequences, second: Sequences) -> Array:
    """The fewest insertions, deletions and replacements, for each stream."""
    room = second.items.shape[1]
    row = xp.arange(room + 1) + 0 * first.lengths[:, None]
    for at in range(int(first.lengths.max())):
        new = row + 1
        new[:, 1:] = xp.minimum(new[:, 1:], row[:, :-1] + (first.items[:, at : at + 1] != second.items))
        for shift in (1 << power for power in range(room.bit_length())):  # runs of insertions, by doubling
            new[:, shift:] = xp.minimum(new[:, shift:], new[:, :-shift] + shift)
        row = xp.where(at < first.lengths[:, None], new, row)
    return row[xp.arange(len(row)), second.lengths]
