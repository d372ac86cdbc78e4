"""bfloat16 products on the CPU: with each set of instructions that this processor has, and with their stand-in."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import caffelite
from caffelite.engines.numba import narrow, native
from caffelite.engines.numba.kernels.narrow_arguments import AMX, DOT_PRODUCTS, STAND_IN

from ..nets import assert_close, build, conv, copy_params, dense, inputs, layer, noise, on_numpy
from .test_numba_runtime import default_threads  # noqa: F401

BEST = narrow.way.__wrapped__()
drawn = settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


@pytest.fixture(params=[AMX, DOT_PRODUCTS, STAND_IN], ids=["AMX", "AVX512-BF16", "stand-in"])
def way(request, monkeypatch):
    if request.param < (STAND_IN if BEST is None else BEST):
        pytest.skip("this processor lacks those instructions")
    monkeypatch.setattr(narrow, "way", lambda: request.param)
    monkeypatch.setattr(narrow, "_pays", lambda *_: True)
    return request.param


def rounded(x):
    mantissa, exponent = np.frexp(np.asarray(x, np.float64))
    return np.ldexp(np.round(mantissa * 256) / 256, exponent)


def twins(*layers, phase=caffelite.TEST, **options):
    """The second is plain float32, on the first's weights as bfloat16 holds them."""
    trains = phase == caffelite.TRAIN
    net = build(*layers, phase=phase, force_backward=trains, precision="bf16", **options)
    plain = on_numpy(build(*layers, phase=phase, force_backward=trains))
    copy_params(net, plain)
    for name, blobs in plain.params.items():
        if plain.layer_dict[name].type in ("Convolution", "InnerProduct"):
            blobs[0].data[...] = rounded(blobs[0].data)
    return net, plain


def assert_exact_products(net, plain, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert_close(net.forward(x=x)["y"], plain.forward(x=rounded(x))["y"], 1e-5)
    assert narrow._NOTES[narrow.way()] in str(net.explain())


@drawn
@given(st.data())
def test_convolutions_round_their_operands_and_nothing_else(way, data):
    def pair(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(axes)]

    axes, groups = data.draw(st.sampled_from([2, 2, 1])), data.draw(st.sampled_from([1, 1, 2]))
    channels, filters = (groups * data.draw(st.integers(1 if groups == 1 else 16, 90)) for _ in range(2))
    window = {"kernel_size": pair(1, 4), "pad": pair(0, 3), "stride": pair(1, 3), "dilation": pair(1, 2)}
    shape = data.draw(st.integers(1, 3)), channels, *pair(7, 13)
    own = " ".join(f"{name}: {each}" for name, sizes in window.items() for each in sizes)
    own += (
        f' num_output: {filters} group: {groups} weight_filler {{ type: "xavier" }} bias_filler {{ type: "uniform" }}'
    )
    net, plain = twins(inputs(x=shape), layer("y", "Convolution", "x", "y", f"convolution_param {{ {own} }}"))
    assert_exact_products(net, plain, shape)


@drawn
@given(
    st.sampled_from([32, 64, 96]), st.integers(1, 2), *[st.integers(1, 3)] * 3, st.integers(0, 3), st.integers(7, 30)
)
def test_windows_that_slide_over_a_padded_copy(way, monkeypatch, depth, groups, height, width, gap, pad, side):
    monkeypatch.setattr(narrow, "_MOST_WASTE", 100)
    own = f"kernel_h: {height} kernel_w: {width} dilation: {gap} pad: {pad} group: {groups} num_output: {groups * 40}"
    shape, own = (2, groups * depth, 9, side), f'convolution_param {{ {own} weight_filler {{ type: "xavier" }} }}'
    assert_exact_products(*twins(inputs(x=shape), layer("y", "Convolution", "x", "y", own)), shape)


@pytest.mark.parametrize("channels", range(1, 6))
def test_pictures_that_arrive_in_planes(way, channels):
    assert_exact_products(*twins(inputs(x=(2, channels, 67, 71)), conv("y", "x", 5)), (2, channels, 67, 71))


@drawn
@given(st.integers(1, 70), st.integers(1, 2000), st.integers(1, 200), st.booleans())
def test_inner_products(way, rows, depth, outputs, transposed):
    own = f'num_output: {outputs} transpose: {str(transposed).lower()} weight_filler {{ type: "xavier" }}'
    net, plain = twins(
        inputs(x=(rows, depth)), layer("y", "InnerProduct", "x", "y", f"inner_product_param {{ {own} }}")
    )
    assert_exact_products(net, plain, (rows, depth))


BLOCK = (
    inputs(x=(3, 3, 25, 23)),
    conv("a", "x", 40),
    layer("bent", "PReLU", "a", "a"),
    layer("p", "Pooling", "a", "p", "pooling_param { kernel_size: 3 stride: 2 pad: 1 }"),
    conv("b", "p", 64),
    layer("r", "ReLU", "b", "b"),
    conv("c", "b", 40),
    layer("s", "Eltwise", "p c", "s"),
    layer("t", "ReLU", "s", "s"),
    conv("d", "s", 24),
    layer("q", "Pooling", "d", "q", "pooling_param { kernel_size: 2 stride: 2 }"),
    dense("y", "q", 10),
)


@pytest.mark.parametrize("keep", [None, ()])
def test_a_net_gives_the_same_bits_on_any_number_of_threads(way, keep):
    (net, plain), x, found = twins(*BLOCK, keep=keep), noise(3, 3, 25, 23), set()
    for count in 1, 2, 5:
        caffelite.set_num_threads(count)
        found.add(net.forward(x=x)["y"].tobytes())
    assert len(found) == 1
    assert_close(net.blobs["y"].data, plain.forward(x=x)["y"], 2e-2)


def test_blobs_between_products_are_narrow_and_can_be_read_and_edited(way):
    (net, plain), x = twins(*BLOCK), noise(3, 3, 25, 23)
    x[1, 0, 0, 0] = np.nan
    for each in net, plain:
        each.forward(x=x)
    for name in "apbd":
        np.testing.assert_array_equal(net.blobs[name].data, rounded(net.blobs[name].data))
        assert_close(net.blobs[name].data, plain.blobs[name].data, 2e-2, name)
    edit = np.random.default_rng(0).standard_normal(net.blobs["b"].data.shape, np.float32)
    net.blobs["b"].data[...], plain.blobs["b"].data[...] = edit, rounded(edit)
    assert_close(net.forward(start="c", end="c")["c"], plain.forward(start="c", end="c")["c"], 1e-5)


def test_convolutions_write_inside_a_concat(way):
    joined = conv("a", "x", 24), conv("b", "x", 40), layer("j", "Concat", "a b", "j"), layer("y", "ReLU", "j", "y")
    net, plain = twins(inputs(x=(2, 32, 20, 20)), *joined, keep=())
    assert_exact_products(net, plain, (2, 32, 20, 20))
    assert [format.gap for node in net.graph.nodes[2:4] for format in node.top[0].data.current] == [40, 24]


@pytest.mark.parametrize("keep", [None, ()])
def test_without_amx_thin_layers_and_winograd_stay_in_float32(monkeypatch, keep):
    monkeypatch.setattr(narrow, "way", lambda: max(DOT_PRODUCTS, STAND_IN if BEST is None else BEST))

    def point(name, bottom, filters):
        own = f'convolution_param {{ num_output: {filters} kernel_size: 1 weight_filler {{ type: "xavier" }} }}'
        return layer(name, "Convolution", bottom, name, own)

    layers = conv("a", "x", 64), point("b", "a", 64), point("c", "b", 64), conv("d", "c", 64), point("y", "d", 8)
    (net, plain), x = twins(inputs(x=(2, 3, 20, 20)), *layers, keep=keep), noise(2, 3, 20, 20)
    assert_close(net.forward(x=x)["y"], plain.forward(x=x)["y"], 2e-2)
    assert str(net.explain()).count(narrow._NOTES[narrow.way()]) == 2
    if keep is None:
        stored = [name for name in "abcd" if np.array_equal(net.blobs[name].data, rounded(net.blobs[name].data))]
        assert stored == ["b"]


def test_gradients_are_float32s(way):
    net, plain = twins(inputs(x=(2, 5, 8, 8)), conv("a", "x", 20), dense("y", "a", 7), phase=caffelite.TRAIN)
    for each in net, plain:
        each.forward(x=noise(2, 5, 8, 8))
        each.backward(y=noise(2, 7))
    assert_close(net.blobs["x"].diff, plain.blobs["x"].diff, 1e-2)
    assert_close(net.params["a"][0].diff, plain.params["a"][0].diff, 1e-2)


@pytest.mark.parametrize(
    ("features", "allowed", "expected"),
    [
        ("+avx512f,-avx512bf16", True, None),
        ("+avx512bf16,-amx-bf16", True, DOT_PRODUCTS),
        ("+avx512bf16,+amx-bf16", False, DOT_PRODUCTS),
        ("+avx512bf16,+amx-bf16", True, AMX),
    ],
)
def test_the_choice_of_instructions(monkeypatch, caplog, features, allowed, expected):
    monkeypatch.setattr(narrow, "machine", lambda: native.Machine("x86_64", "", features))
    monkeypatch.setattr(narrow, "_may_use_tiles", lambda: allowed)
    assert narrow.way.__wrapped__() == expected
    assert ("computes in fp32" in caplog.text) == (expected is None)


@pytest.mark.skipif(not native.machine().triple.startswith("x86_64"), reason="LLVM is set up for this processor only")
@pytest.mark.parametrize(("way", "opcode"), [(AMX, b"\xc4\xe2\x4a\x5c\xc4"), (DOT_PRODUCTS, b"\x52")])
def test_the_real_instructions_compile_anywhere(monkeypatch, way, opcode):
    from caffelite.engines.numba.kernels.compiler import compile_kernel

    target, compiled = native.Machine(native.machine().triple, "sapphirerapids", ""), []
    monkeypatch.setattr(narrow, "way", lambda: way)
    monkeypatch.setattr(narrow, "launch", lambda given, _: compiled.append(compile_kernel(given, "f", target)) or int)
    twins(inputs(x=(2, 8)), dense("y", "x", 8))[0].forward()
    assert opcode in compiled[-1]
