"""A pinned view is written without a word, so neither device's edits may undo the other's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caffelite.blob import Value
from caffelite.devices import cuda
from caffelite.devices.formats import FLOAT32

MOVES = st.tuples(st.sampled_from(["pinned", "at once", "hold", "held", "drop", "peek"]), st.integers(0, 3))


@pytest.mark.parametrize("on_gpu", [True, False])
@given(moves=st.lists(MOVES, max_size=12))
def test_no_write_is_lost(dry_gpu, monkeypatch, on_gpu, moves):
    def view_owned_by(lease, array):
        lease.__array_interface__ = array.__array_interface__
        return np.asarray(lease)

    monkeypatch.setattr(cuda, "view_owned_by", view_owned_by)
    tensor, want, held = Value(FLOAT32, (4,)).data, np.array([np.nan, 0, 0, 0]), None
    tensor.expose(not on_gpu)[:4] = want
    pinned = tensor.pin(on_gpu)
    for number, (move, at) in enumerate(moves, 1):
        if move == "pinned":
            pinned[at] = want[at] = number
        elif move == "at once":
            tensor.expose(not on_gpu)[at] = want[at] = number
        elif move == "held" and held is not None:
            held[at] = want[at] = number
            tensor.notice_edits()  # as before a pass
        elif move == "peek":
            np.testing.assert_array_equal(tensor.peek(), want)
        else:
            held = tensor.expose(not on_gpu) if move == "hold" else None
        np.testing.assert_array_equal(pinned[:4], want)
    del pinned
    assert not tensor.is_pinned(on_gpu)
    np.testing.assert_array_equal(tensor.expose(not on_gpu)[:4], want)
