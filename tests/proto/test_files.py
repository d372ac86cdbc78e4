import subprocess
import sys

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

import caffelite
from caffelite import ModelError
from caffelite.proto import caffe_pb2

from ..nets import ROOT, assert_close, build, dense, inputs, layer

TEXT = """name: "tiny"  # d\xe9j\xe0 vu
input: "x"
input_dim: 1 input_dim: 2 input_dim: 3 input_dim: 4

layer
{
  # layer {
  name: "prob"
  type: "Softmax"
  bottom: "x"
  top: "prob"
}
layer { name: "act" type: "ReLU" bottom: "prob" top: "prob" }"""


def load(tmp_path, content):
    (tmp_path / "net.prototxt").write_bytes(content)
    return caffelite.Net(tmp_path / "net.prototxt", caffelite.TEST)


def test_the_shipped_schema_is_built_from_the_proto_files(tmp_path):
    pytest.importorskip("grpc_tools")
    command = [sys.executable, "-m", "grpc_tools.protoc", "-Iproto", f"--descriptor_set_out={tmp_path / 'schema'}"]
    subprocess.run([*command, "caffe.proto", "weights.proto"], cwd=ROOT, check=True)
    built, shipped = (path.read_bytes() for path in (tmp_path / "schema", ROOT / "caffelite/proto/schema.binpb"))
    assert descriptor_pb2.FileDescriptorSet.FromString(built) == descriptor_pb2.FileDescriptorSet.FromString(shipped)


def test_the_schema_stays_out_of_the_default_pool():
    assert caffe_pb2.NetState(phase=caffe_pb2.TEST, level=3).SerializeToString() == b"\x08\x01\x10\x03"
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("caffe.NetParameter")


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", " \r\n\r\n").encode("latin-1"),
        TEXT.replace("\n", "\r").encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    net = load(tmp_path, content)
    assert list(net.layer_dict) == ["input", "prob", "act"] and net.blobs["prob"].shape == (1, 2, 3, 4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"Softmax"', '"Sofmax"', r"net.prototxt:5: layer 'prob' \(Sofmax\): .*did you mean 'Softmax'"),
        ('bottom: "prob"', 'bottom: "probs"', r"net.prototxt:13: layer 'act' .*'probs'; did you mean 'prob'"),
        ('bottom: "prob"', 'bottom: "x"', "its top 'prob' is already a top of layer 'prob'"),
        ('bottom: "x"', 'botom: "x"', "net.prototxt:10: .*botom"),
        (" input_dim: 4", "", "four `input_dim`"),
        ("layer { name", "layers { } layer { name", "V1"),
        (TEXT, "", "has no layers"),
    ],
)
def test_errors_name_the_file_and_the_line(tmp_path, old, new, message):
    with pytest.raises(ModelError, match=message):
        load(tmp_path, TEXT.replace(old, new).encode())


def test_utf_16_is_named(tmp_path):
    with pytest.raises(ModelError, match="UTF-16"):
        load(tmp_path, TEXT.encode("utf-16"))


def two_layers(head="head", outputs=2, **options):
    return build(
        inputs(x=(1, 3)),
        dense("body", "x", 4),
        layer("n", "BatchNorm", "body", "body"),
        dense(head, "body", outputs),
        **options,
    )


def test_saved_weights_are_plain_caffe_and_load_by_name(mode, tmp_path):
    net, path = two_layers(), tmp_path / "net.caffemodel"
    net.forward()
    net.save(path)
    saved = caffe_pb2.NetParameter.FromString(path.read_bytes())
    assert [each.name for each in saved.layer] == list(net.layer_dict)
    assert list(saved.layer[1].blobs[0].shape.dim) == [4, 3]
    assert list(saved.layer[1].blobs[0].data) == net.params["body"][0].data.ravel().tolist()
    tuned = two_layers("new_head", weights=path, precision="fp64")
    assert np.array_equal(tuned.params["body"][0].data, net.params["body"][0].data)
    assert tuned.params["n"][2].data == 1
    assert not np.allclose(tuned.params["new_head"][0].data, net.params["head"][0].data)


def test_old_and_foreign_weight_files(tmp_path):
    """V1 layers, 4-D blobs, doubles, unpacked floats, and a fork's field on a number that BVLC uses otherwise."""
    old = caffe_pb2.NetParameter()
    body = old.layers.add(name="body")
    body.blobs.add(num=1, channels=1, height=4, width=3, double_data=range(12))
    body.blobs.add(num=1, channels=1, height=1, width=4, data=range(4))

    def field(tag, content):
        return tag + bytes([len(content)]) + content

    unpacked = field(b"\x3a", field(b"\x0a", b"\x02")) + b"".join(b"\x2d" + np.float32(v).tobytes() for v in (5, 6))
    matrix = caffe_pb2.BlobProto(shape={"dim": [2, 4]}, data=range(8)).SerializeToString()
    head = field(b"\x0a", b"head") + field(b"\x3a", matrix) + field(b"\x3a", unpacked) + field(b"\xfa\x08", b"\xff\xff")
    (tmp_path / "old").write_bytes(old.SerializeToString() + field(b"\xa2\x06", head))
    net = two_layers(weights=tmp_path / "old")
    assert_close(net.params["body"][0].data, np.arange(12).reshape(4, 3))
    assert net.params["head"][1].data.tolist() == [5, 6]


def test_weights_that_do_not_fit_load_nothing(tmp_path):
    two_layers().save(tmp_path / "net.caffemodel")
    net = two_layers(outputs=5)
    before = net.params["body"][0].data.copy()
    with pytest.raises(ModelError, match=r"'head'.*\(5, 4\).*net.caffemodel holds \[\(2, 4\)"):
        net.copy_from(tmp_path / "net.caffemodel")
    assert np.array_equal(net.params["body"][0].data, before)


@pytest.mark.parametrize("damage", [lambda whole: whole[:-9], lambda whole: b"", lambda whole: b"<html>404</html>"])
def test_damaged_weights_name_the_file(tmp_path, damage):
    net, path = two_layers(), tmp_path / "net.caffemodel"
    net.save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=r"net\.caffemodel"):
        net.copy_from(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "net.caffemodel").write_bytes(b"old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(ModelError, match=r"net\.caffemodel: cannot be written: No space"):
        two_layers().save(tmp_path / "net.caffemodel")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
