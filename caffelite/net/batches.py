"""Running a net over more samples than its batch holds."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence

import numpy as np

from ..blob import Blob, value_of
from ..devices import cuda, staging, workers
from ..devices.formats import Array
from ..devices.interrupts import uninterrupted
from ..devices.mode import gpu_mode
from ..errors import ModelError, did_you_mean

_SMALLEST_SENT_AHEAD = 2 << 20  # bytes: less is uploaded in the time that it takes to wake a thread

Arrays = dict[str, Array]


def _batch(array: Array, first: int, size: int) -> Array:
    """The last is padded with zeros."""
    if len(part := array[first : first + size]) == size:
        return part
    padded = np.zeros_like(part, shape=(size, *part.shape[1:]))
    padded[: len(part)] = part
    return padded


def _is_worth_sending(array: Array, blob: Blob) -> bool:
    """Not while the user holds a view of the blob on the host, which must show each batch."""
    fits = isinstance(array, np.ndarray) and array.dtype.kind in "biuf" and array.nbytes >= _SMALLEST_SENT_AHEAD
    return fits and not any(tensor.is_viewed(gpu=False) for tensor in (value_of(blob).data, value_of(blob).diff))


def _gpu_room_for(array: Array, blob: Blob) -> Array:
    element = value_of(blob).data.element
    dtype = array.dtype.name if array.itemsize < element.size else element.storage
    return cuda.zeros(array.size, dtype).reshape(array.shape)


def _sent_ahead(batches: Iterator[Arrays], blobs: Mapping[str, Blob]) -> Generator[Arrays, None, None]:
    """The same batches, with their large arrays on the GPU. Each goes there while the one before it is in use."""
    batch = next(batches)
    sent = {name: array for name, array in batch.items() if _is_worth_sending(array, blobs[name])}
    try:
        places = [{name: _gpu_room_for(array, blobs[name]) for name, array in sent.items()} for _ in range(2)]
    except MemoryError:
        places = [{}]
    cuda.wait_for_stream()

    def send(pair: tuple[Arrays, Arrays]) -> None:
        with cuda.apart():
            for name, place in pair[1].items():
                staging.upload(place.reshape(-1), pair[0][name])

    for following, place in zip(batches, itertools.cycle(places)):
        job = workers.Job(send, [(following, place)], helpers=1 if place else 0)
        try:
            yield batch
        finally:
            with uninterrupted():
                job.finish()
        batch = following | place
    yield batch


def over_batches(
    blobs: Mapping[str, Blob], arrays: Arrays, run: Callable[[Arrays], Sequence[Arrays]], ahead: bool = False
) -> list[Arrays]:
    """The last batch's results are trimmed. A result with no batch axis is stacked.

    With `ahead`, `run` takes arrays on the GPU too, never writes to them, and waits for its work.
    """
    for name in arrays.keys() - blobs.keys():
        raise ModelError(f"the net has no blob {name!r}{did_you_mean(name, blobs)}")
    on_gpu = {name: cuda.on_gpu(array) if gpu_mode() else None for name, array in arrays.items()}
    arrays = {name: np.asarray(array) if on_gpu[name] is None else on_gpu[name] for name, array in arrays.items()}
    counts, sizes = {array.shape[:1] for array in arrays.values()}, {blobs[name].shape[:1] for name in arrays}
    if len(counts) != 1 or len(sizes) != 1 or (counts | sizes) & {(), (0,)}:
        shapes = {name: (array.shape, blobs[name].shape) for name, array in arrays.items()}
        raise ModelError(f"needs equally many samples, at least one, for blobs of one batch size; they are {shapes}")
    (count,), (size,) = counts.pop(), sizes.pop()
    firsts = range(0, count, size)
    batches = ({name: _batch(array, first, size) for name, array in arrays.items()} for first in firsts)
    if not ahead:
        batches = ({name: array.copy() for name, array in batch.items()} for batch in batches)
    elif gpu_mode() and count > size and any(_is_worth_sending(arrays[name][:size], blobs[name]) for name in arrays):
        batches = _sent_ahead(batches, blobs)
    pieces: dict[int, dict[str, list[Array]]] = defaultdict(lambda: defaultdict(list))
    with contextlib.closing(batches):
        for first, batch in zip(firsts, batches):
            used, results = min(size, count - first), run(batch)
            for at, result in enumerate(results):
                for name, view in result.items():
                    pieces[at][name].append(np.array(view[:used] if view.shape[:1] == (size,) else view, ndmin=1))
    return [{name: np.concatenate(parts) for name, parts in pieces[at].items()} for at in range(len(results))]
