"""Running a net over more samples than its batch holds."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..blob import Blob
from ..devices.formats import Array
from ..errors import ModelError, did_you_mean

Arrays = dict[str, Array]


def over_batches(blobs: Mapping[str, Blob], arrays: Arrays, run: Callable[[Arrays], Sequence[Arrays]]) -> list[Arrays]:
    """The last batch is padded with zeros, and its results are trimmed. A result with no batch axis is stacked."""
    for name in arrays.keys() - blobs.keys():
        raise ModelError(f"the net has no blob {name!r}{did_you_mean(name, blobs)}")
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    counts, sizes = {array.shape[:1] for array in arrays.values()}, {blobs[name].shape[:1] for name in arrays}
    if len(counts) != 1 or len(sizes) != 1 or (counts | sizes) & {(), (0,)}:
        shapes = {name: (array.shape, blobs[name].shape) for name, array in arrays.items()}
        raise ModelError(f"needs equally many samples, at least one, for blobs of one batch size; they are {shapes}")
    (count,), (size,) = counts.pop(), sizes.pop()
    pieces: dict[int, dict[str, list[Array]]] = defaultdict(lambda: defaultdict(list))
    for first in range(0, count, size):
        used = min(size, count - first)
        batch = {name: np.zeros((size, *array.shape[1:]), array.dtype) for name, array in arrays.items()}
        for name, array in arrays.items():
            batch[name][:used] = array[first : first + used]
        results = run(batch)
        for at, result in enumerate(results):
            for name, view in result.items():
                pieces[at][name].append(np.array(view[:used] if view.shape[:1] == (size,) else view, ndmin=1))
    return [{name: np.concatenate(parts) for name, parts in pieces[at].items()} for at in range(len(results))]
