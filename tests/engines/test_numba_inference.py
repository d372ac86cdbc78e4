"""The NUMBA engine's kernels that serve only inference, against the plain maths in float64."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ..nets import inputs, layer, noise
from .test_numba_layers import assert_same_outputs, fences, slide, twins  # noqa: F401

SHAPES = st.tuples(st.integers(1, 3), st.sampled_from([8, 16, 21, 50]), st.integers(4, 30), st.integers(12, 30))
PLANE = 'name: "gate" type: "Pooling" bottom: "a" top: "gate" pooling_param { pool: AVE global_pooling: true }'
GATE = f"layer {{ {PLANE} }}" + layer("sigmoid", "Sigmoid", "gate", "gate")
FLAT = GATE + layer("flat", "Flatten", "gate", "flat")
LAYERS = {
    "Axpy": GATE + layer("y", "Axpy", "gate a x", "y") + layer("relu", "ReLU", "y", "y"),
    "gated Scale": FLAT
    + layer("y", "Scale", "a flat", "y", "scale_param { axis: 0 }")
    + layer("z", "Eltwise", "y x", "z"),
    "Bias": layer("y", "Bias", "a", "y"),
    "Bias by image": FLAT + layer("y", "Bias", "a flat", "y", "bias_param { axis: 0 }"),
    "Normalize": layer("y", "Normalize", "a", "y", "norm_param { across_spatial: false channel_shared: false }"),
    "one scale": layer("y", "Normalize", "a", "y", "norm_param { across_spatial: false }"),
    "Crop": layer("like", "Pooling", "a", "like", "pooling_param { kernel_size: 4 }")
    + layer("y", "Crop", "a like", "y", "crop_param { offset: [1, 2] }"),
    "Reverse": layer("y", "Reverse", "a", "y", "reverse_param { axis: 2 }"),
    "Permute": layer("y", "Permute", "a", "y", "permute_param { order: [2, 0, 1, 3] }"),
    "Interp": layer("y", "Interp", "a", "y", "interp_param { height: 13 width: 40 pad_beg: -1 }"),
    "PriorBox": layer("y", "PriorBox", "a x", "y", "prior_box_param { min_size: 3 aspect_ratio: 2 }"),
}


@pytest.mark.parametrize("kind", LAYERS)
@settings(max_examples=8)
@given(shape=SHAPES, after_convolution=st.booleans())
def test_any_shape_in_either_layout(kind, shape, after_convolution):
    first = (
        slide("a", "x", f"num_output: {shape[1]} kernel_size: 1") if after_convolution else layer("a", "TanH", "x", "a")
    )
    net, twin = twins(inputs(x=shape), first, LAYERS[kind], keep=[])
    assert net.engines["y"] == "NUMBA"
    for seed in range(2):
        assert_same_outputs(net, twin, x=noise(*shape, seed=seed))
        for each in net, twin:
            for blobs in each.params.values():
                blobs[0].data[...] *= -0.5
