import numpy as np
import pytest

import caffelite
from caffelite.engines import GPU_ENGINES

from ..nets import TOLERANCE, assert_close, builtin_layer_types, noise, on_numpy, set_engine_or_skip
from .cases import CASES


def results(case, net, passes=1):
    """Everything that a forward and a backward pass write. What they must overwrite starts as NaN."""
    found, statistics = {}, [blob.data.copy() for blob in net.params.get("op", ())]
    node = net.graph.nodes[-1]
    for _ in range(passes):
        for blob, values in zip(net.params.get("op", ()), statistics):
            blob.data[...], blob.diff[...] = values, 1
        caffelite.set_random_seed(1)
        for name in net.top_names["op"]:
            net.blobs[name].data[...] = np.nan
        for name, array in case.inputs().items():
            net.blobs[name].data[...] = array
        for name, wanted in zip(case.shapes, node.propagate_down):
            net.blobs[name].diff[...] = np.nan if wanted and node.runs_backward else 0
        found |= {f"{name} data": view.copy() for name, view in net.forward().items()}
        for seed, name in enumerate(net.outputs, 20):
            net.blobs[name].diff[...] = noise(*net.blobs[name].shape, seed=seed)
        found |= {f"{name} diff": view.copy() for name, view in net.backward().items()}
    for index, blob in enumerate(net.params.get("op", ())):
        found |= {f"parameter {index} data": blob.data, f"parameter {index} diff": blob.diff}
    return found


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_engine_matches_plain_maths_in_float64(case, engine, precision):
    if engine not in GPU_ENGINES and precision not in ("fp32", "fp64"):
        pytest.skip("narrow types need a GPU engine")
    net = case.net(precision)
    set_engine_or_skip(net, "op", engine)
    got, want = results(case, net, passes=3), results(case, on_numpy(case.net("fp64")))  # the third is a replay
    for name, values in want.items():
        assert np.isfinite(values).all(), name
        assert_close(got[name], values, TOLERANCE[precision], name)


@pytest.mark.parametrize("case", [case for case in CASES if case.differentiable and case.kind != "Accuracy"], ids=str)
def test_gradients_match_finite_differences(case, engine):
    net = case.net("fp64")
    set_engine_or_skip(net, "op", engine)
    assert caffelite.check_gradients(net, samples=12, step=1e-5) < 1e-6


def test_every_layer_type_has_a_case():
    """Apart from those that have tests of their own."""
    left = builtin_layer_types() - {case.kind for case in CASES}
    assert {kind for kind in left if not kind.endswith("Data")} == {
        "Input",
        "Parameter",
        "Python",
        "Silence",
        "HDF5Output",
    }
