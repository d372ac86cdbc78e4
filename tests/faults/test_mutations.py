"""Damaged models either work or raise one of our errors."""

import pytest
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st

import caffelite
from caffelite.proto import blocks, caffe_pb2

from ..data import sets
from ..layers.case import Case
from ..layers.cases import CASES
from ..layers.support import has_kernel
from ..nets import build, conv, dense, inputs, layer, noise
from .mutations import (
    damaged_bytes,
    damaged_text,
    examples,
    floats,
    is_affordable,
    mutate_field,
    only_our_errors,
    shapes,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*escape sequence:DeprecationWarning")

SMALL_CASES = [case for case in CASES if all(len(shape) < 6 and max(shape) < 100 for shape in case.shapes.values())]
KERNEL_CASES = [case for case in SMALL_CASES if has_kernel(case, "NUMBA")]
ALL_CASES = [
    *SMALL_CASES,
    Case("Parameter", "plain", {}, "parameter_param { shape { dim: 2 } }"),
    Case("Input", "plain", {}, "input_param { shape { dim: 2 dim: 3 } }"),
    Case("HDF5Output", "plain", {"x": (2, 3), "z": (2,)}, 'hdf5_output_param { file_name: "out" }', ""),
    Case("Silence", "plain", {"x": (2, 3)}, tops=""),
    Case("DummyData", "plain", {}, 'dummy_data_param { shape { dim: 2 } data_filler { type: "uniform" } }'),
    Case("MemoryData", "plain", {}, "memory_data_param { batch_size: 1 channels: 1 height: 2 width: 2 }", "y z"),
]
COMMON_FIELDS = ["loss_weight", "propagate_down", "param", "blobs", "phase", "top", "bottom", "loss_param"]
LAYERS = [
    inputs(x=(2, 3, 4, 4), label=(2,)),
    conv("c", "x", 4, 'param { name: "w" lr_mult: 2 }'),
    layer("n", "BatchNorm", "c", "c"),
    layer("p", "Pooling", "c", "p", "pooling_param { pool: MAX kernel_size: 2 stride: 2 }"),
    dense("fc", "p", 3),
    layer("hits", "Accuracy", "fc label", "hits", "include { phase: TEST }"),
    layer("loss", "SoftmaxWithLoss", "fc label", "loss"),
]
V1 = """input: "x" input_dim: 1 input_dim: 2 input_dim: 4 input_dim: 4
layers { name: "c" type: CONVOLUTION bottom: "x" top: "c" blobs_lr: 1 blobs_lr: 2 param: "w"
  convolution_param { num_output: 2 kernel_size: 3 } }
layers { name: "r" type: RELU bottom: "c" top: "c" }"""
V0 = """input: "x" input_dim: 1 input_dim: 2 input_dim: 4 input_dim: 4
layers { layer { name: "pad" type: "padding" pad: 1 } bottom: "x" top: "padded" }
layers { layer { name: "c" type: "conv" num_output: 2 kernelsize: 3 blobs_lr: 1 } bottom: "padded" top: "c" }
layers { layer { name: "p" type: "pool" pool: AVE kernelsize: 2 } bottom: "c" top: "p" }"""
SOLVER = f"""base_lr: 0.1 momentum: 0.5 lr_policy: "step" stepsize: 1 gamma: 0.5 type: "Adam" max_iter: 2
test_iter: 1 test_interval: 1 display: 1 snapshot_after_train: false net_param {{ {"".join(LAYERS)} }}"""


@pytest.fixture(autouse=True)
def plain_maths_in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("CAFFELITE_ENGINE", "NUMPY")  # compiling a kernel for each odd shape would take minutes
    monkeypatch.chdir(tmp_path)


def both_passes(net):
    if is_affordable(net):
        net.forward()
        net.backward()


@pytest.fixture
def default_engines(plain_maths_in_a_scratch_folder, monkeypatch, mode):
    """Their kernels take raw pointers, so a missing check is a crash and not an IndexError."""
    monkeypatch.delenv("CAFFELITE_ENGINE")


@pytest.mark.parametrize("kind", sorted({case.kind for case in ALL_CASES}))
@examples(6)
@given(data=st.data())
def test_settings_and_shapes(kind, data):
    run_mutated(data.draw, [case for case in ALL_CASES if case.kind == kind])


@pytest.mark.parametrize("op", sorted({case.op_type.__name__ for case in KERNEL_CASES}))
@examples(12)
@given(data=st.data())
def test_settings_and_shapes_on_the_default_engines(default_engines, op, data):
    run_mutated(data.draw, [case for case in KERNEL_CASES if case.op_type.__name__ == op])


def run_mutated(draw, cases):
    case = draw(st.sampled_from(cases))
    kind = case.kind
    tested = layer("op", kind, " ".join(case.shapes), case.tops, case.settings)
    param = text_format.Parse("force_backward: true" + "\n" + tested, blocks.wide_class(caffe_pb2.NetParameter)())
    block = blocks.block_of(kind)
    own = block.name if block else getattr(caffelite.layer._registry[kind], "settings_field", "")
    sizes = {name: list(shape) for name, shape in case.shapes.items()}
    for _ in range(draw(st.integers(1, 3))):
        change = draw(st.sampled_from(["own"] * 4 * bool(own) + ["common"] + ["shape", "axis", "axis"] * bool(sizes)))
        if change in ("own", "common"):
            mutate_field(draw, param.layer[0], [own] if change == "own" else COMMON_FIELDS)
            continue
        new, axis, size = draw(shapes), draw(st.integers(0, 3)), draw(st.integers(0, 2))
        for name in list(sizes) if draw(st.booleans()) else [draw(st.sampled_from(list(sizes)))]:
            sizes[name] = new if change == "shape" else [size if at == axis else n for at, n in enumerate(sizes[name])]
    # The shapes change either before the net is built, or between its passes.
    first = case.shapes if draw(st.booleans()) else sizes
    with only_our_errors():
        net = caffelite.Net.from_string(inputs(**first) * bool(first) + str(param), draw(st.sampled_from([0, 1])))
        for name, values in case.inputs().items():
            blob = net.blobs[name]
            blob.reshape(sizes[name])
            blob.data.flat = draw(floats) if draw(st.integers(0, 5)) == 5 else values
        net.reshape()
        both_passes(net)
        net.save("saved")
        net.copy_from("saved")


@pytest.mark.parametrize("axis", [None, 0, 1, 2, 3])
def test_every_layer_with_an_empty_axis_or_none(axis):
    for case in ALL_CASES:
        sizes = {
            name: [n * (at != axis) for at, n in enumerate(s) if axis is not None] for name, s in case.shapes.items()
        }
        with only_our_errors():
            tested = layer("op", case.kind, " ".join(sizes), case.tops, case.settings)
            both_passes(build(inputs(**sizes) * bool(sizes), tested, phase=case.phase))


@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered:RuntimeWarning")  # from a scale like 3e38
@pytest.mark.parametrize("kind", ["Data", "ImageData", "HDF5Data", "WindowData"])
def test_data_layers_settings(kind):
    images = sets.pictures(3)
    sets.write_database(images)
    sets.write_list(images)
    sets.write_tables(3)
    sets.write_windows(images[0], "1 0.9 0 0 4 4", "2 0.1 1 1 5 5")
    valid = sets.feed(kind, 2, transform="crop_size: 3" * (kind == "WindowData"))
    both_passes(build(valid))

    @examples(15)
    @given(st.data())
    def check(data):
        param = text_format.Parse(valid, caffe_pb2.NetParameter())
        for _ in range(data.draw(st.integers(1, 2))):
            mutate_field(data.draw, param.layer[0], [caffelite.layer._registry[kind].settings_field, "transform_param"])
        with only_our_errors():
            both_passes(caffelite.Net.from_string(str(param), caffelite.TRAIN))

    check()


@pytest.mark.parametrize("text", ["".join(LAYERS), V1, V0], ids=["current", "V1", "V0"])
@examples(60)
@given(data=st.data())
def test_prototxts(text, data):
    with only_our_errors():
        both_passes(caffelite.Net.from_string(data.draw(damaged_text(text)), caffelite.TRAIN))


@examples(40)
@given(data=st.data())
def test_a_net_with_fused_layers_on_the_default_engines(default_engines, data):
    param = text_format.Parse("".join(LAYERS), caffe_pb2.NetParameter())
    changed = data.draw(st.sampled_from(param.layer[:5]))
    mutate_field(data.draw, changed, [caffelite.layer._registry[changed.type].settings_field])
    with only_our_errors():
        both_passes(caffelite.Net.from_string(str(param), data.draw(st.sampled_from([0, 1]))))


@pytest.mark.parametrize("text", [V1, V0], ids=["V1", "V0"])
@examples(40)
@given(data=st.data())
def test_old_layers_fields(text, data):
    param = text_format.Parse(text, caffe_pb2.NetParameter())
    old = data.draw(st.sampled_from(list(param.layers)))
    if text == V0:
        old.layer.type = data.draw(st.sampled_from([old.layer.type, "images", "data", "window_data", "lrn", "concat"]))
    mutate_field(data.draw, old.layer if text == V0 else old)
    with only_our_errors():
        both_passes(caffelite.Net.from_string(str(param), caffelite.TRAIN))


@examples(40)
@given(data=st.data())
def test_solvers(data):
    if data.draw(st.booleans()):
        text = (
            data.draw(damaged_text(SOLVER.partition("net_param")[0])) + " net_param" + SOLVER.partition("net_param")[2]
        )
    else:
        param = text_format.Parse(SOLVER, caffe_pb2.SolverParameter())
        for _ in range(data.draw(st.integers(1, 2))):
            mutate_field(data.draw, param)
        text = str(param)
    with open("solver.prototxt", "w", encoding="utf-8") as file:
        file.write(text)
    with only_our_errors():
        solver = caffelite.get_solver("solver.prototxt")
        if max(solver.param.iter_size, *solver.param.test_iter, 1) < 100:  # more is a wish for a long run
            solver.step(2)


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_weights(save, tmp_path):
    net, path = build(inputs(x=(1, 2)), dense("a", "x", 2), layer("n", "BatchNorm", "a", "a")), tmp_path / "weights"
    getattr(net, save)(path)

    @examples(60)
    @given(damaged_bytes(path.read_bytes()))
    def check(content):
        path.write_bytes(content)
        net.params["a"][0].data[...] = before = noise(2, 2)
        try:
            net.copy_from(path)
        except caffelite.ModelError as error:
            assert str(path) in str(error) and (net.params["a"][0].data == before).all()

    check()
