import numpy as np
import pytest

import caffelite

from ..nets import TOLERANCE, assert_close, build, builtin_layer_types, inputs, layer, noise, on_numpy
from .attention_cases import COMPOSITE_CASES
from .cases import CASES
from .support import each_runnable, net_on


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


@each_runnable(CASES)
def test_engine_matches_plain_maths_in_float64(case, engine, precision):
    net = net_on(case, engine, precision)
    got, want = results(case, net, passes=3), results(case, on_numpy(case.net("fp64")))  # the third is a replay
    for name, values in want.items():
        assert np.isfinite(values).all(), name
        assert_close(got[name], values, TOLERANCE[precision], name)


@each_runnable([case for case in CASES if case.differentiable and case.kind != "Accuracy"], precisions=["fp64"])
def test_gradients_match_finite_differences(case, engine, precision):
    net = net_on(case, engine, precision)
    assert caffelite.check_gradients(net, samples=12, step=1e-5) < 1e-6


@pytest.mark.parametrize("name", ["max", "max-padded", "max-global", "ceil-mode"])
def test_cudnn_pools_by_maximum_where_no_backward_pass_follows(gpu, name):
    """The cases have a backward pass, so it refuses them."""
    case = next(case for case in CASES if str(case) == f"Pooling-{name}")
    net = build(inputs(**case.shapes), layer("op", "Pooling", "x", "y", case.settings), force_backward=False)
    net.set_engine("op", "CUDNN")
    assert_close(net.forward(**case.inputs())["y"], on_numpy(case.net("fp64")).forward()["y"])


def test_every_layer_type_has_a_case():
    """Apart from those that have tests of their own."""
    left = builtin_layer_types() - {case.kind for case in CASES + COMPOSITE_CASES}
    assert {kind for kind in left if not kind.endswith("Data")} == {
        "Input",
        "Parameter",
        "Python",
        "Silence",
        "HDF5Output",
    }
