import importlib.util

import numpy as np
import pytest

import caffelite
from caffelite import ModelError
from caffelite.cli import main

from ..nets import ROOT, assert_close, build, conv, dense, inputs, layer, noise
from .running import assert_agree, dims, exported, onnx

LENET = str(ROOT / "models/lenet/deploy.prototxt")


def small(*more, **options):
    layers = conv("conv", "x", 4), layer("relu", "ReLU", "conv", "conv"), dense("fc", "conv", 3)
    return build(inputs(x=(1, 2, 5, 5)), *layers, *more, phase=caffelite.TEST, force_backward=False, **options)


@pytest.mark.parametrize("precision", ["fp32", "fp64", "fp16"])
def test_names_are_kept_and_the_batch_is_dynamic(mode, precision, tmp_path):
    net = small(layer("prob", "Softmax", "fc", "prob"), precision=precision, keep=())
    model, run = exported(net, tmp_path)
    assert [node.output[0] for node in model.graph.node if node.op_type != "Flatten"] == [
        "conv@conv",
        "conv",
        "fc",
        "prob",
    ]
    assert (dims(model.graph.input[0]), dims(model.graph.output[0])) == (["batch", 2, 5, 5], ["batch", 3])
    assert net.blobs["x"].shape == (1, 2, 5, 5) and not net.blobs["x"].data.any()
    net.blobs["x"].reshape(7, 2, 5, 5)
    x = noise(7, 2, 5, 5)
    assert_close(run(x=x)["prob"], net.forward(x=x)["prob"], 1e-2 if precision == "fp16" else 1e-5)


def test_outputs_cut_off_what_cannot_be_exported(tmp_path):
    net = small(inputs(label=(1,)), layer("loss", "SoftmaxWithLoss", "fc label", "loss"))
    with pytest.raises(ModelError, match=r"layer 'loss' .*name the outputs"):
        exported(net, tmp_path)
    model, run = exported(net, tmp_path, outputs=["fc", "conv"])
    assert [item.name for item in model.graph.input] == ["x"]
    x = noise(1, 2, 5, 5)
    net.blobs["x"].data[...] = x
    assert_close(run(x=x)["conv"], net.forward(["conv"])["conv"])
    with pytest.raises(ModelError, match="no blob 'fcc'; did you mean 'fc'"):
        exported(net, tmp_path, outputs=["fcc"])


def dummy(tops, settings):
    return layer("dummy", "DummyData", "", tops, f"dummy_data_param {{ {settings} }}")


def test_a_dummy_blob_gives_crop_its_size_and_takes_no_room(tmp_path):
    crop = layer("crop", "Crop", "x like", "y", "crop_param { axis: 2 offset: 1 }")
    net = build(inputs(x=(1, 2, 90, 90)), dummy("like", "shape { dim: [1, 2, 70, 80] }"), crop)
    model, run = exported(net, tmp_path)
    assert [item.name for item in model.graph.input] == ["x"] and model.ByteSize() < 2000
    assert assert_agree(net, run, x=noise(3, 2, 90, 90))["y"].shape == (3, 2, 70, 80)


@pytest.mark.parametrize("written", [False, True])
def test_a_constant_dummy_blob_has_its_current_values(written, tmp_path):
    source = dummy("gain noise", 'shape { dim: 3 } data_filler { value: 2.5 } data_filler { type: "gaussian" }')
    net = small(source, layer("scale", "Scale", "fc gain", "y"))
    gain = np.float32([1, -2, 3] if written else [2.5] * 3)
    if written:
        net.blobs["gain"].data[...] = gain
    got = exported(net, tmp_path, outputs=["y", "fc", "gain"])[1](x=noise(4, 2, 5, 5))
    assert_close(got["y"], got["fc"] * gain)
    assert_close(got["gain"], gain)
    with pytest.raises(ModelError, match=r"layer 'dummy' .*gaussian filler draws 'noise' at random"):
        exported(net, tmp_path)


@pytest.mark.parametrize(
    ("last", "reason"),
    [
        (layer("last", "Accuracy", "fc label", "y"), "no converter for this type"),
        (layer("last", "EuclideanLoss", "fc fc", "y"), "it is a loss"),
        (layer("last", "SoftmaxWithLoss", "fc label", "y prob"), "a Softmax layer gives its probabilities"),
        (
            layer(
                "last", "MemoryData", "", "a b", "memory_data_param { batch_size: 1 channels: 1 height: 1 width: 1 }"
            ),
            "it reads data",
        ),
    ],
)
def test_each_refusal_gives_its_reason(last, reason, tmp_path):
    with pytest.raises(ModelError, match=f"layer 'last' .*{reason}"):
        exported(small(inputs(label=(1,)), last), tmp_path)


def test_a_net_that_ends_in_silence_gives_what_is_silenced(tmp_path):
    model, _ = exported(small(layer("quiet", "Silence", "fc")), tmp_path)
    assert [item.name for item in model.graph.output] == ["fc"]


def test_a_batch_that_moves_to_another_axis_stays_dynamic(tmp_path):
    net = build(
        inputs(x=(1, 2, 3, 4)),
        layer("turn", "Permute", "x", "turn", "permute_param { order: [3, 0] }"),
        layer("rows", "Reshape", "turn", "rows", "reshape_param { shape { dim: [4, -1, 6] } }"),
        layer(
            "fc", "InnerProduct", "rows", "fc", "inner_product_param { num_output: 5 axis: 2 bias_filler { value: 1 } }"
        ),
    )
    model, run = exported(net, tmp_path)
    assert dims(model.graph.output[0]) == [4, "batch", 5]
    assert_agree(net, run, x=noise(5, 2, 3, 4))


def test_a_net_with_one_possible_batch_says_so(tmp_path, caplog):
    model, _ = exported(small(layer("r", "Reshape", "fc", "r", "reshape_param { shape { dim: 3 } }")), tmp_path)
    assert dims(model.graph.input[0]) == [1, 2, 5, 5] and "only one batch size" in caplog.text


def test_refusals_name_every_layer_and_leave_an_old_file(tmp_path):
    @caffelite.register_layer("Unexported")
    class Unexported(caffelite.Layer):
        def reshape(self, bottom, top):
            top[0].reshape(bottom[0].shape)

    (tmp_path / "net.onnx").write_text("old")
    with pytest.raises(ModelError, match=r"(?s)layer 'one' .*Python code.*layer 'two'"):
        exported(small(layer("one", "Unexported", "fc", "a"), layer("two", "Unexported", "a", "b")), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_check_stops_a_wrong_model(tmp_path, monkeypatch):
    from caffelite.export.model import CONVERTERS

    monkeypatch.setitem(CONVERTERS, "ReLU", CONVERTERS["TanH"])
    with pytest.raises(ModelError, match=r"output 'fc' differs .* nothing was written"):
        caffelite.export_onnx(small(), tmp_path / "net.onnx")
    assert not list(tmp_path.iterdir())
    assert caffelite.export_onnx(small(), tmp_path / "net.onnx", check=False) is None


def test_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(caffelite.EngineError, match="install the onnx extra"):
        caffelite.export_onnx(small(), tmp_path / "net.onnx")


def test_the_command(tmp_path, capsys):
    weights, out = str(tmp_path / "lenet.caffemodel"), str(tmp_path / "lenet.onnx")
    caffelite.Net(LENET).save(weights)
    assert main(["export", LENET, weights, out, "--shape", "data=3,1,29,29", "--outputs", "ip2,prob"]) == 1
    assert "layer 'ip1'" in capsys.readouterr().err
    assert main(["export", LENET, weights, out, "--shape", "3x1x28x28", "--outputs", "ip2,prob"]) == 0
    assert 0 < np.float32(capsys.readouterr().out.partition("Runtime: ")[2].split()[0]) < 1e-5
    assert [dims(item) for item in onnx.load(out).graph.output] == [["batch", 10]] * 2
    assert main(["export", LENET, weights, weights]) == 1
    assert caffelite.Net(LENET).copy_from(weights).loaded
