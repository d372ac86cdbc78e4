import gc

import numpy as np
import pytest

from caffelite import Blob, ModelError


def test_views_are_writable_contiguous_and_shared():
    blob = Blob((2, 3))
    assert blob.data.dtype == np.float32 and blob.data.flags.c_contiguous and not blob.diff.any()
    blob.data.reshape(-1)[4] = 7
    blob.data[0] += 1
    assert blob.data.tolist() == [[1, 1, 1], [0, 7, 0]]
    with pytest.raises(AttributeError):
        blob.data = np.zeros((2, 3))


def test_reshape_keeps_values_within_capacity_and_zeroes_beyond_it():
    blob = Blob((6,), np.float64)
    old = blob.data
    old[...] = range(6)
    blob.reshape(np.int64(2))
    blob.reshape((2, 3))
    assert blob.data.tolist() == [[0, 1, 2], [3, 4, 5]]
    blob.reshape(7)
    assert not blob.data.any()
    del blob
    gc.collect()
    assert old.tolist() == list(range(6))


def test_scalars_and_legacy_axes():
    assert Blob(()).data.shape == () and Blob(()).count == 1
    blob = Blob((5, 4))
    assert (blob.num, blob.channels, blob.height, blob.width) == (5, 4, 1, 1)
    with pytest.raises(ModelError, match="4 axes"):
        _ = Blob((1,) * 5).num


@pytest.mark.parametrize("shape", [(-1, 2), (2**21, 2**21), (1,) * 33, (0, 2**62, 2**62)])
def test_impossible_shapes_are_refused_and_change_nothing(shape):
    blob = Blob((3,))
    with pytest.raises(ModelError, match="cannot have shape"):
        blob.reshape(shape)
    assert blob.shape == (3,)
