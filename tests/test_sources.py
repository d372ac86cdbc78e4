"""Nets, weights and solvers from what a program holds, and other habits of Python."""

import io
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st

import caffelite
from caffelite import TEST, ModelError, Net, layers
from caffelite.proto import caffe_pb2

from .nets import ROOT, dense, inputs, layer

OLD_FORM = 'input: "x" input_shape { dim: 2 dim: 3 }' + dense("a", "x", 2) + layer("sum", "Eltwise", "a a", "y")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.prototxt").write_text(OLD_FORM)


@pytest.mark.parametrize("make", [Net, Net.from_string])
def test_a_message_builds_a_net_and_stays_as_it_was(make):
    message = text_format.Parse(OLD_FORM, caffe_pb2.NetParameter())  # which is upgraded, and gets a Split
    before = message.SerializeToString()
    net = make(message, TEST)
    assert message.SerializeToString() == before
    message.Clear()
    assert (
        list(net.layer_dict) == list(pickle.loads(pickle.dumps(net)).layer_dict) == list(Net("net.prototxt").layer_dict)
    )


def test_a_net_spec_builds_a_net_and_errors_name_its_layer():
    spec = caffelite.NetSpec()
    spec.x = layers.Input(shape={"dim": [2, 3]})
    spec.y = layers.InnerProduct(spec.x, num_output=4)
    assert Net(spec, TEST).forward()["y"].shape == (2, 4)
    spec.bad = layers.InnerProduct(spec.y)
    with pytest.raises(ModelError, match="<NetSpec>: layer 'bad'"):
        Net(spec, TEST)


@pytest.mark.parametrize("given", [None, 3, caffe_pb2.SolverParameter()])
def test_anything_else_is_no_net(given):
    with pytest.raises(ModelError, match=f"a NetParameter or a NetSpec, not as a {type(given).__name__}"):
        Net(given, TEST)


def test_a_message_may_not_run_code_unless_allowed():
    text = inputs(x=(1,)) + layer("p", "Python", "x", "y", 'python_param { module: "os" layer: "L" }')
    with pytest.raises(ModelError, match="not allowed"):
        Net(text_format.Parse(text, caffe_pb2.NetParameter()), TEST, allow_python=False)


def zipped(content):
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("weights", content)
    return zipfile.ZipFile(archive).open("weights")


@pytest.mark.parametrize("save", [Net.save, Net.save_hdf5])
@pytest.mark.parametrize("form", [bytes, bytearray, memoryview, io.BytesIO, zipped, lambda _: b"w"])
def test_weights_in_any_form(save, form):
    save(source := Net("net.prototxt"), "w")
    content, copied = Path("w").read_bytes(), Net(b"net.prototxt")
    assert copied.copy_from(form(content)).loaded == ["a"]
    for net in copied, Net("net.prototxt", weights=form(content)), Net(b"net.prototxt", form(content), TEST):
        assert np.array_equal(net.params["a"][0], source.params["a"][0])


def test_content_without_a_nul_is_still_content():
    blob = caffe_pb2.BlobProto(shape={"dim": [1]}, data=[1.2345678])
    content = caffe_pb2.NetParameter(layer=[{"name": "p", "blobs": [blob]}]).SerializeToString()
    text = layer("p", "Parameter", "", "p", "parameter_param { shape { dim: 1 } }")
    assert b"\0" not in content and Net.from_string(text, weights=content).forward()["p"] == np.float32(1.2345678)


@pytest.mark.skipif(os.name == "nt", reason="no such name is allowed")
def test_a_path_with_a_control_byte_is_still_a_path():
    Net("net.prototxt").save("w\n")
    assert Net("net.prototxt").copy_from(b"w\n").loaded == ["a"]


def test_bad_weights_are_named():
    net = Net("net.prototxt")
    net.save("w")
    with open("w", "rb") as spent, open("w") as text:
        content = spent.read()
        refusals = {
            "lost.caffemodel: cannot be read": b"lost.caffemodel",
            "<bytes>: .* truncated": content[:-3],
            "<bytes>: is a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
            "<file>: .* damaged HDF5": io.BytesIO(b"\x89HDF\r\n\x1a\n"),
            "w: is empty, or has already been read": spent,
            'w: is open as text; open it with "rb"': text,
            "not as a list": [content],
        }
        for message, weights in refusals.items():
            with pytest.raises(ModelError, match=message):
                net.copy_from(weights)
    with pytest.raises(ModelError, match="w: cannot be read"):
        net.copy_from(spent)


@given(st.binary(max_size=300))
def test_any_bytes_give_our_error(content):
    with pytest.raises(ModelError):
        Net("net.prototxt", weights=content)


def test_a_solver_takes_a_message_and_leaves_it_alone():
    message = caffe_pb2.SolverParameter(base_lr=0.1, lr_policy="fixed", solver_type="ADAM", momentum=0.9)
    text_format.Parse(inputs(x=(2, 3)) + dense("a", "x", 1, "loss_weight: 1"), message.net_param)
    before, solver = message.SerializeToString(), caffelite.get_solver(message)
    solver.step(2)
    solver.snapshot()
    assert isinstance(solver, caffelite.AdamSolver) and solver.param.base_lr == message.base_lr
    assert caffelite.SGDSolver(message).param.type == "SGD" and message.SerializeToString() == before
    assert Path("SolverParameter_iter_2.caffemodel").exists()
    with pytest.raises(ModelError, match="NetParameter"):
        caffelite.get_solver(message.net_param)


def test_a_blob_is_an_array(mode):
    blob = caffelite.Blob((2, 3))
    np.asarray(blob)[...] = 2
    np.array(blob)[...] = 3
    assert blob.data.tolist() == np.asarray(blob, np.int64).tolist() == [[2] * 3] * 2
    with pytest.raises(ValueError, match="copy"):
        np.asarray(blob, np.float64, copy=False)


def test_dir_lists_the_layer_types():
    assert dir(layers) == caffelite.layer_type_list() and "Convolution" in dir(layers)


def test_pytorch_is_loaded_by_its_module_alone():
    code = """
import importlib.util, sys, caffelite
for name in {*caffelite.__all__, *dir(caffelite)}:
    getattr(caffelite, name)
assert "torch" not in sys.modules
assert not importlib.util.find_spec("torch") or caffelite.torch.Module
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
