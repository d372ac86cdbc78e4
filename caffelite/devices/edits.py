"""Telling which weights were written through the views that a user holds.

Nothing announces such a write. To assume one means converting, folding and uploading the weights before every pass,
which takes many times as long as reading them for a checksum.
"""

import weakref
from collections.abc import Iterator, Sequence

from ..errors import logger
from . import workers
from .formats import Array
from .tensor import Arena, Tensor

_PIECES = 1 << 20, 8 << 20  # the fewest and the most bytes that a thread reads at a time
_WORTH_A_NOTICE = 4 << 20

_told: "weakref.WeakSet[Arena]" = weakref.WeakSet()


class Span:
    """Neighbouring weights with one checksum, since a net's hundreds of small ones would cost more than its large."""

    def __init__(self, values: Array, piece_bytes: int) -> None:
        count = max(-(-values.nbytes // piece_bytes), 1)
        self.pieces = [values[values.size * at // count : values.size * (at + 1) // count] for at in range(count)]
        self.size = values.nbytes
        self.digests: list[bytes] = []  # another list whenever they change
        self.whole = True  # all of its weights are still held, and nothing else has written them
        self._own: dict[int, bytes] = {}  # each weight's digest, by its id

    def differs_in(self, tensor: Tensor) -> bool:
        """Once the span has changed: whether this weight has, since the last time that it was asked."""
        values = tensor.held_on_host()
        if values is None or values.nbytes == self.size:
            return True
        before, self._own[id(tensor)] = self._own.get(id(tensor)), _digest(values)
        return before != self._own[id(tensor)]


def _neighbours(held: Sequence[Tensor], most_bytes: int) -> Iterator[tuple[list[Tensor], Array]]:
    run = list[Tensor]()

    def values() -> Array:
        assert run[0].arena
        return run[0].arena.buffer(gpu=False)[run[0].offset : run[-1].offset + run[-1].count]

    for tensor in sorted(held, key=lambda each: (id(each.arena), each.offset)):
        if not tensor.lies_in_arena(gpu=False):
            yield [tensor], tensor.held_on_host()
            continue
        if run:
            follows = tensor.arena is run[0].arena and tensor.offset - run[-1].offset - run[-1].count < Arena.ALIGNMENT
            if not follows or (tensor.offset + tensor.count - run[0].offset) * tensor.element.size > most_bytes:
                yield run, values()
                run = []
        run.append(tensor)
    if run:
        yield run, values()


def _form_spans(held: Sequence[Tensor]) -> None:
    total = sum(tensor.count * tensor.element.size for tensor in held)
    piece_bytes = min(max(total // (2 * workers.thread_count()), _PIECES[0]), _PIECES[1])
    for run, values in _neighbours(held, piece_bytes):
        span = Span(values, piece_bytes)
        for tensor in run:
            tensor.checked = tensor.version, span, None
    arena = held[0].arena
    if total >= _WORTH_A_NOTICE and arena and arena not in _told and not held[0].is_pinned(gpu=False):
        _told.add(arena)
        logger.warning(
            "Passes are slower while you hold views of weights, such as net.params[name][0].data: each pass reads "
            "all %d of them (%.0f MB) to find your edits. Delete them, or keep a .copy() if you only read.",
            len(held),
            total / 1e6,
        )


def _digest(values: Array) -> bytes:
    """128 bits, so that no edit goes unseen by chance."""
    import xxhash

    state = xxhash.xxh3_128()
    state.update(values)  # unlike the function, this releases the GIL in every version
    return state.digest()


def _read(spans: set[Span]) -> None:
    def digest(piece: Array) -> None:
        found[id(piece)] = _digest(piece)

    found: dict[int, bytes] = {}
    pieces = sorted((piece for span in spans for piece in span.pieces), key=len, reverse=True)
    workers.share_out(digest, pieces, most_threads=sum(span.size for span in spans) // _PIECES[0])
    for span in spans:
        if (digests := [found[id(piece)] for piece in span.pieces]) != span.digests:
            span.digests = digests


def _assume_edited(tensor: Tensor) -> None:
    if span := tensor.checked[1]:
        span.whole = False
    tensor.notice_edits()
    tensor.checked = tensor.version, None, None


def notice_edits(tensors: Sequence[Tensor]) -> None:
    """As each tensor's own method, before a pass. Weights that nothing else writes count as edited only if they are."""
    quiet = []
    for tensor in tensors:
        if tensor.checked[0] == tensor.version and tensor.arena and (lease := tensor.lease) and lease():
            quiet.append(tensor)
        else:
            _assume_edited(tensor)
    if loose := [tensor for tensor in quiet if not ((span := tensor.checked[1]) and span.whole)]:
        for tensor in loose:
            _assume_edited(tensor)
        if held := [tensor for tensor in loose if tensor.held_on_host() is not None]:
            _form_spans(held)
    if spans := {span for tensor in quiet if (span := tensor.checked[1])}:
        _read(spans)
        for tensor in quiet:
            _, span, digests = tensor.checked
            if span and digests is not span.digests:
                if span.differs_in(tensor):
                    tensor.notice_edits()
                tensor.checked = tensor.version, span, span.digests
