"""DetectionOutput on the GPU gives the NUMPY engine's rows, in its order."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from caffelite.plan.stage import Stage
from caffelite.plan.tasks import Prelude

from ..layers.forks.running import one_layer
from ..nets import on_numpy


def detector(count, classes, own, levels=64, spread=0.1, seed=0):
    random = np.random.default_rng(seed)
    starts, sizes = random.uniform(0, 0.8, (count, 2)), random.uniform(0.05, 0.3, (count, 2))
    return one_layer(
        "DetectionOutput",
        f"detection_output_param {{ num_classes: {classes} {own} }}",
        x=random.normal(0, spread, (2, 4 * count)),
        scores=random.integers(-levels // 8, levels, size=(2, count * classes)) / levels,
        priors=np.reshape([np.hstack([starts, starts + sizes]), random.uniform(0.5, 1, (count, 4))], (1, 2, -1)),
    )


@settings(max_examples=20)
@given(
    size=st.sampled_from([(1, 2), (33, 40), (700, 3), (2100, 2)]),
    levels=st.sampled_from([1, 64, 2**20]),  # few make ties
    limits=st.tuples(st.sampled_from([-1, 0, 40, 600]), st.sampled_from([-1, 1, 50, 700])),
    nms=st.sampled_from([(0.3, 1), (0.9, 0.99), (1, 1)]),
    more=st.sampled_from(["code_type: CENTER_SIZE", "code_type: CORNER_SIZE clip: true", "confidence_threshold: 0"]),
    spread=st.just(0.1),
)
@example((700, 3), 64, (-1, 50), (0.3, 1), "code_type: CENTER_SIZE", 100)  # some boxes grow to infinity
@example((2100, 3), 64, (-1, -1), (0.6, 1), "code_type: CORNER", 0.1)
def test_same_rows_in_the_same_order(gpu, size, levels, limits, nms, more, spread):
    own = f"{more} keep_top_k: {limits[1]} nms_param {{ nms_threshold: {nms[0]} eta: {nms[1]} top_k: {limits[0]} }}"
    net, twin = (detector(*size, own, levels, spread) for _ in range(2))
    assert net.engines["op"] == "CAFFE"
    for _ in range(3):
        got = net.forward()["y"]
    want = on_numpy(twin).forward()["y"]
    np.testing.assert_array_equal(got[..., :3], want[..., :3])
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def test_a_new_count_of_rows_leaves_the_plan_alone(gpu, monkeypatch):
    net, counts = detector(50, 3, "confidence_threshold: 0.5"), set()
    for _ in range(3):
        net.forward()
    monkeypatch.setattr(Stage, "_bind", pytest.fail)
    monkeypatch.setattr(Prelude, "reshape", pytest.fail)
    for _ in range(4):
        net.blobs["scores"].data[...] *= 0.8
        counts.add(net.forward()["y"].shape[2])
    assert len(counts) > 2
