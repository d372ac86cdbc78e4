import subprocess
import sys

import numpy as np
import pytest

import caffelite
from caffelite import ModelError, dnn
from caffelite.devices import mode as modes

from ..conftest import why_no_gpu
from ..nets import ROOT, assert_close, conv, dense, inputs, layer, noise
from .reading import opencv, saved

HEAD = """detection_output_param { num_classes: 2 share_location: true background_label_id: 2 code_type: CENTER_SIZE
    keep_top_k: 50 confidence_threshold: 0.8 nms_param { nms_threshold: 0.4 } }"""
SSD = "".join(
    [
        inputs(x=(1, 3, 6, 6)),
        layer("norm", "BatchNorm", "x", "x"),
        conv("conv", "x", 4).replace('name: "conv"', 'name: "conv_layer"'),
        layer("relu", "ReLU", "conv", "conv"),
        dense("fc", "conv", 3),
        layer("twice", "Sigmoid", "fc", "a"),
        layer("twice", "TanH", "fc", "b"),
        layer("cut", "Slice", "conv", "left right", "slice_param { slice_point: 2 }"),
        layer("loc", "Flatten", "conv", "loc"),
        layer("conf", "Flatten", "left", "conf"),
        layer("priors", "PriorBox", "conv x", "priors", "prior_box_param { min_size: 2 variance: 0.1 clip: false }"),
        layer("out", "DetectionOutput", "loc conf priors", "out", HEAD),
    ]
)
X = noise(1, 3, 6, 6)


@pytest.fixture
def files(tmp_path):
    return saved(SSD, tmp_path)


@pytest.fixture
def net(files):
    net = dnn.readNetFromCaffe(*files)
    net.setInput(X)
    return net


@pytest.fixture
def theirs(files):
    net = opencv(*files)
    net.setInput(X)
    return net


def test_names_ids_and_weights_match_opencv(net, theirs):
    assert net.getLayerNames() == theirs.getLayerNames()
    assert net.getUnconnectedOutLayersNames() == theirs.getUnconnectedOutLayersNames()
    np.testing.assert_array_equal(net.getUnconnectedOutLayers(), theirs.getUnconnectedOutLayers(), strict=True)
    for name in (*net.getLayerNames(), "x", "_input"):
        assert net.getLayerId(name) == theirs.getLayerId(name)
    for number in range(1, len(net.getLayerNames()) + 1):
        ours, other = net.getLayer(number), theirs.getLayer(number)
        assert (ours.name, ours.type, len(ours.blobs)) == (other.name, other.type, len(other.blobs))
        for got, want in zip(ours.blobs, other.blobs):
            np.testing.assert_array_equal(got, want, strict=True)
    for name in (name for name in dir(dnn) if name.startswith("DNN_")):
        assert getattr(dnn, name) == getattr(sys.modules["cv2"].dnn, name)


def test_every_layers_output_matches_opencv(net, theirs):
    for model in net, theirs:
        model.setInput(noise(2, 3, 6, 6), "x", 0.75, (0.5, -1))
    names = net.getLayerNames()
    for name, together, want in zip(names, net.forward(names), theirs.forward(names)):
        assert_close(together, want, what=name)
        assert_close(net.forward(name), want, what=name)
    assert net.forward().shape == (1, 1, 100, 7) and 0 < np.count_nonzero(net.forward()[..., 2]) < 100
    assert_close(net.forwardAndRetrieve(["cut"])[0][1], net.forward("relu")[:, 2:])


def listed(shapes):
    return [[shape.tolist() for shape in layer] for layer in shapes]


@pytest.mark.parametrize("shapes", [(2, 3, 6, 6), [(2, 3, 6, 6)], np.array([3, 3, 6, 6])])
def test_queries_match_opencv(net, theirs, shapes):
    assert net.getLayerTypes() == theirs.getLayerTypes()
    for kind in (*net.getLayerTypes(), "relu", "Input"):
        assert net.getLayersCount(kind) == theirs.getLayersCount(kind)
    (ids, bottoms, tops), want = net.getLayersShapes(shapes), theirs.getLayersShapes(shapes)
    np.testing.assert_array_equal(ids, want[0], strict=True)
    assert (listed(bottoms), listed(tops)) == (listed(want[1]), listed(want[2]))
    for number in ids.tolist():
        assert listed(net.getLayerShapes(shapes, number)) == listed([bottoms[number], tops[number]])
        assert net.getMemoryConsumption(number, shapes) == theirs.getMemoryConsumption(number, shapes)
    assert net.getMemoryConsumption(shapes) == theirs.getMemoryConsumption(tops[0][0])
    assert net.getFLOPS(2, shapes) == pytest.approx(theirs.getFLOPS(2, shapes), rel=0.02)
    assert net.getFLOPS(shapes) == sum(net.getFLOPS(number, shapes) for number in ids)


def test_queries_take_any_shapes_and_leave_the_net_alone(tmp_path):
    twins = conv("conv", "x z", 4).replace('top: "conv"', 'top: "a" top: "b"')
    files = saved(inputs(x=(0, 0, 0, 0), z=(0,)) + twins, tmp_path, like=inputs(x=X.shape, z=X.shape) + twins)
    net, shape = dnn.readNetFromCaffe(*files), (2, 3, 5, 7)
    each = 2 * 27 * 2 * 4 * 5 * 7
    assert (net.getFLOPS([shape] * 2), net.getFLOPS(layerId="b", netInputShapes=[shape] * 2)) == (2 * each, each)
    net.setInput(X, "x")
    net.setInputShape("z", X.shape)
    assert listed(net.getLayersShapes()[2]) == [[[1, 3, 6, 6]] * 2, [[1, 4, 6, 6]], [[1, 4, 6, 6]]]
    for shapes, message in [
        (shape, "one shape for each of the inputs"),
        ([shape, (2, 3, -1, 7)], "not negative"),
        ([shape, (2, 3, 1.5, 7)], "whole numbers"),
        ([(2, 5, 5, 7)] * 2, "layer 'conv'"),
    ]:
        with pytest.raises(dnn.error, match=message):
            net.getFLOPS(shapes)
    net.setInput(X, "z")
    assert net.forward().shape == (1, 4, 6, 6)


def test_in_place_layers_change_neither_inputs_nor_results(net):
    before = net.forward("conv")
    kept = before.copy()
    assert before.min() < 0
    assert_close(net.forward("relu"), np.maximum(before, 0))
    assert_close(net.forward("conv_layer"), kept)
    net.setInput(noise(3, 3, 4, 7))
    assert net.forward("conv").shape == (3, 4, 4, 7)
    np.testing.assert_array_equal(before, kept)
    with pytest.raises(ModelError, match=r"net\.prototxt:5: layer 'fc'"):
        net.forward("fc")


def test_only_the_layers_needed_run_on_one_copy_of_the_weights(net):
    net.forward("twice_1")
    first, (total, times) = net._last, net.getPerfProfile()
    ran = {name for name, ticks in zip(net.getLayerNames(), times) if ticks}
    assert "twice_1" in ran and ran <= {"norm", "conv", "relu", "fc", "twice_1"} and total >= times.sum()
    net.forward("conv")
    net.forward("twice_1")
    assert net._last is first
    net.getLayer("fc").blobs = [np.zeros((3, 144)), np.ones((1, 3))]
    assert_close(net.forward("twice_1"), np.full((1, 3), np.tanh(1)))
    net.setParam("conv", 0, 0 * net.getParam("conv", 0))
    assert_close(net.forward("conv"), np.full((1, 4, 6, 6), 0.1))


def test_every_way_to_read(files, net):
    prototxt, weights = files
    text, content = (np.fromfile(path, np.uint8) for path in files)
    for other in (
        dnn.readNet(prototxt, weights),
        dnn.readNet(weights, prototxt),
        dnn.readNet("caffe", content, text),
        dnn.readNet(framework="caffe", bufferModel=content, bufferConfig=text),
        dnn.readNetFromCaffe(text.tobytes(), content.tobytes()),
        dnn.readNetFromCaffe(bufferProto=text, bufferModel=content),
    ):
        other.setInput(X)
        assert not other.empty()
        assert_close(other.forward("fc"), net.forward("fc"))
    assert dnn.Net().empty()


def test_bad_files_and_calls(files, net):
    prototxt, weights = files
    for call, message in [
        (lambda: dnn.readNetFromCaffe(SSD.replace("num_output: 3", "num_output: 5").encode(), weights), "layer 'fc'"),
        (lambda: dnn.readNetFromCaffe(ROOT / "models/lenet/deploy.prototxt", weights), "has no weights for"),
        (lambda: dnn.readNetFromCaffe(weights, prototxt), "swapped"),
        (lambda: dnn.readNetFromCaffe(prototxt, b"junk"), "^<weights buffer>: "),
        (lambda: dnn.readNetFromCaffe(layer("p", "Python", "", "y").encode()), "runs no code"),
        (lambda: dnn.readNetFromCaffe(layer("p", "python", "", "y").encode()), "Python layers are not allowed"),
        (lambda: dnn.readNet("model.onnx"), "reads only Caffe's"),
        (lambda: dnn.readNet(weights), "needs its prototxt"),
        (lambda: dnn.readNetFromCaffe(*files).forward(), "input 'x' is not set"),
        (lambda: dnn.Net().forward(), "is empty"),
        (lambda: net.forward("rellu"), "did you mean 'relu'"),
        (lambda: net.getLayer(-1), "no layer with id -1"),
        (lambda: net.setInput(X, "y"), "no input 'y'"),
        (lambda: setattr(net.getLayer("fc"), "blobs", [np.zeros((144, 3))]), r"layer 'fc'.*not \[\(144, 3\)\]"),
    ]:
        with pytest.raises(dnn.error, match=message):
            call()


def test_colorization_sets_the_weights_that_the_file_lacks(tmp_path):
    body = inputs(x=(1, 3, 6, 6)) + conv("conv", "x", 4)
    tail = layer("rh", "Scale", "conv", "rh") + layer(
        "ab", "Convolution", "rh", "ab", "convolution_param { num_output: 2 kernel_size: 1 }"
    )
    net = dnn.readNetFromCaffe((body + tail + layer("Silence", "Silence", "ab")).encode(), saved(body, tmp_path)[1])
    net.setInput(X)
    with pytest.raises(ModelError, match=r"layer 'rh' .*has no weights"):
        net.forward()
    points = noise(2, 4, 1, 1)
    net.getLayer(net.getLayerId("ab")).blobs = [points]
    net.getLayer(net.getLayerId("rh")).blobs = [np.full([1, 4], 2.5, "float32")]
    assert_close(net.forward(), np.einsum("oc,nchw->nohw", points[..., 0, 0], 2.5 * net.forward("conv")))


def test_an_input_needs_no_shape(tmp_path):
    weights = saved(inputs(x=(1, 3, 6, 6)) + conv("conv", "x", 4), tmp_path)[1]
    net = dnn.readNetFromCaffe(('input: "x"' + conv("conv", "x", 4)).encode(), weights)
    assert net.getLayerNames() == ("conv",)
    net.setInput(X[..., :5])
    assert net.forward().shape == (1, 4, 6, 5)


class CentreCrop:
    def __init__(self, params, blobs):
        assert params == {"axis": 2, "offset": (0, 0)} and not blobs

    def getMemoryShapes(self, shapes):
        self.margin = (shapes[0][2] - shapes[1][2]) // 2
        return [[*shapes[0][:2], *shapes[1][2:]]]

    def forward(self, arrays):
        return [arrays[0][:, :, self.margin : -self.margin, self.margin : -self.margin]]


@pytest.mark.parametrize(("kind", "first"), [("Crop", False), ("Crop", True), ("Centre", True)])
def test_a_registered_class_replaces_a_type_in_this_module_only(kind, first, request):
    text = inputs(x=X.shape, like=(1, 1, 2, 2)) + layer(
        "crop", kind, "x like", "y", "crop_param { axis: 2 offset: [0, 0] }"
    )
    request.addfinalizer(lambda: dnn.dnn_unregisterLayer(kind))
    net = None if first else dnn.readNetFromCaffe(text.encode())
    dnn.dnn_registerLayer(kind, CentreCrop)
    net = net or dnn.readNetFromCaffe(text.encode())
    net.setInput(X)
    net.setInput(X[:, :, :4, :4], "like")
    assert_close(net.forward(), X[:, :, 1:5, 1:5])
    assert "Centre" not in caffelite.layer_type_list()
    plain = caffelite.Net.from_string(text.replace("Centre", "Crop"))
    assert_close(plain.forward(x=X, like=X[:, :1, :2, :2])["y"], X[:, :, :2, :2])


@pytest.mark.parametrize(("target", "tolerance"), [(dnn.DNN_TARGET_CUDA, 1e-5), (dnn.DNN_TARGET_CUDA_FP16, 1e-2)])
def test_a_cuda_target_uses_the_gpu_for_this_net_alone(gpu, net, target, tolerance):
    caffelite.set_mode_cpu()
    want = net.forward("fc")
    net.setPreferableBackend(dnn.DNN_BACKEND_CUDA)
    net.setPreferableTarget(target)
    for _ in range(3):  # the third is a replay
        assert_close(net.forward("fc"), want, tolerance)
    assert net._last.blob(net._asked("fc")[0])._value.data.current[0].gpu
    assert net._last.net.graph.precision == ("fp16" if tolerance > 1e-3 else "fp32")
    assert net.getPerfProfile()[1].any() and not modes.gpu_mode()
    net.getLayer("fc").blobs = [np.zeros((3, 144)), np.ones(3)]
    assert_close(net.forward("fc"), np.ones((1, 3)))


def test_the_cpu_target_ignores_the_processes_mode(mode, net):
    net.forward("fc")
    assert not net._last.blob(net._asked("fc")[0])._value.data.current[0].gpu
    assert modes.gpu_mode() == (mode == "gpu")


def test_without_a_gpu_there_is_a_notice(net, caplog):
    if not why_no_gpu():
        pytest.skip("there is a GPU")
    want = net.forward()
    net.setPreferableTarget(dnn.DNN_TARGET_CUDA_FP16)
    assert "runs on the CPU" in caplog.text and dnn.getAvailableTargets(dnn.DNN_BACKEND_CUDA) == ()
    assert_close(net.forward(), want)


def test_opencv_is_not_imported():
    code = "import sys, caffelite; caffelite.dnn.blobFromImage([[1]]); print({'cv2', 'onnx'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"
