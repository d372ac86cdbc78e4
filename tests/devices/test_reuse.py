"""Many small blobs share memory on the GPU, where a few each have their own."""

import numpy as np
import pytest

import caffelite
from caffelite.devices import cuda, reuse

from ..nets import build, inputs, layer, noise


def run_chain(monkeypatch, room):
    """The result of 150 blobs of 4 kB, and how many places they have."""
    monkeypatch.setattr(reuse, "_ROOM_FOR_SMALL", room)
    layers = [
        layer(f"{at}", "Softmax", f"b{at}", f"b{at + 1}", f"softmax_param {{ axis: {at % 2} }}") for at in range(150)
    ]
    net = build(inputs(b0=(32, 32)), *layers, phase=caffelite.TEST, force_backward=False, keep=())
    result = [net.forward(b0=noise(32, 32))["b150"] for _ in range(3)][-1]
    return result, len({cuda.address(each) for value in net.graph.dropped for each in value.data.gpu_buffers()})


@pytest.mark.parametrize("places", [100, 30, 10])
def test_small_blobs_keep_to_their_room(any_gpu, monkeypatch, places):
    (want, unshared), (got, shared) = (run_chain(monkeypatch, room) for room in (1 << 20, places * 4096))
    assert unshared == 149 and places / 2 < shared <= places and np.array_equal(got, want)
