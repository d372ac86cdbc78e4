"""Softmax on the CPU at any width and layout, whichever way it walks and stores."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from caffelite.engines.numba import walk

from ..nets import assert_close, build, inputs, layer, log_softmax, noise

sizes = st.integers(1, 40) | st.integers(41, 700) | st.sampled_from([256, 512, 1024, 1025, 2049])
shapes = st.tuples(st.integers(1, 5), sizes, st.just(1) | sizes).filter(lambda shape: np.prod(shape) < 400_000)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(shapes, st.booleans(), st.booleans(), st.booleans())
@example((1, 300_000, 2), False, True, False)
@example((3, 1395, 2), False, True, True)
@example((2, 701, 13), False, False, False)
@example((2, 9001, 23), True, True, False)
@example((3, 517, 47), True, False, True)
@example((1, 9001, 71), False, True, False)
@example((1, 2501, 131), True, False, True)
@example((2, 70_000, 1), True, True, False)
@example((1, 520, 256), False, True, True)
def test_both_passes(shape, log, streams, in_place):
    top, x, dy = "x" if in_place else "y", noise(*shape), noise(*shape, seed=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(walk, "_STREAMED_BYTES", 0 if streams else 1 << 60)
        net = build(inputs(x=shape), layer("op", "LogSoftmax" if log else "Softmax", "x", top))
        y, p = net.forward(x=x)[top].copy(), np.exp(log_softmax(x))
        dx = net.backward(**{top: dy})["x"]
    assert net.engines["op"] == "NUMBA"
    assert_close(y, np.log(p) if log else p)
    assert_close(dx, dy - p * dy.sum(1, keepdims=True) if log else p * (dy - (dy * p).sum(1, keepdims=True)))
