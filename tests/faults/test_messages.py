"""Each common mistake gets a message that says which it is."""

import gc
import gzip
import subprocess
import sys

import numpy as np
import pytest

import caffelite
from caffelite import DataError, ModelError
from caffelite.proto import caffe_pb2, text

from ..nets import ROOT, assert_close, build, dense, inputs, layer, noise

NET = """layer { name: "in" type: "Input" top: "data" input_param { shape { dim: [1, 2, 4, 4] } } }
layer {
  name: "pool" type: "Pooling" bottom: "data" top: "pooled"
  pooling_param { pool: MAX kernel_size: 2 }
}
layer { name: "fc" type: "InnerProduct" bottom: "pooled" top: "fc"
  inner_product_param { num_output: 30 } }
"""
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:5e5e\nsize 998\n"
PAGE = b"\n\n<!DOCTYPE html>\n<html><body>Sign in</body></html>"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net").write_text(NET)
    caffelite.Net("net").save("weights")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"Pooling"', "\u201cPooling\u201d", "3: .*curly quotes"),
        ("30", "${CLASSES}", r"7: .*'fc'.*'\$\{CLASSES\}' is a placeholder"),
        ("30", "{{ classes }}", "7: .*is a placeholder"),
        ("30", "%(classes)d", "7: .*is a placeholder"),
        ("30", "NUM_CLASSES", "7: .*NUM_CLASSES; is this a template"),
        ("30", "-30", "7: .*-30"),
        ("30 } }", "30", r"\d: .*closing brace is missing, or it is truncated"),
        ("kernel_size", "kernal_size", "4: .*'kernal_size'; did you mean 'kernel_size'"),
        ("kernel_size: 2", "kernel_size: 2 kernel_size: 3", "4: .*multiple.*kernel_size"),
        ("MAX", "AVG", "4: .*AVG; did you mean 'AVE'"),
        ("pool: MAX", "engine: CUDN", "4: .*CUDN; did you mean 'CUDNN'"),
        ('"Pooling"', '"Poling"', "2: layer 'pool' .*did you mean 'Pooling'"),
        ('bottom: "pooled"', 'bottom: "poled"', "6: layer 'fc' .*did you mean 'pooled'"),
        ('bottom: "data"', 'bottom: "fc"', "2: layer 'pool' .*move layer 'fc' before this one"),
        ('top: "data"', 'top: "data" include { phase: TRAIN }', "2: .*'data' comes from layer 'in'.*phase TEST"),
        ("pooling_param", r'data_param { source: "data\train" } pooling_param', "4: source is a Windows path"),
        ("pooling_param", r'data_param { source: "C:\Users\me" } pooling_param', "4: source is a Windows path"),
        ("pooling_param", "yolov3_param { } pooling_param", "4: .*a training layer of MobileNet-YOLO"),
        ('"Pooling"', '"VideoData"', "2: .*a data layer of yjxiong's"),
        ("pooling_param", "loss_weight: nan pooling_param", "2: layer 'pool' .*loss_weight is nan"),
        ("pooling_param", "clip_param { min: 0 } pooling_param", "2: layer 'pool' .*clip_param.max must be set"),
        ("30", '30 weight_filler { type: "uniform" max: inf }', "6: layer 'fc' .*max is inf"),
        (NET, "base_lr: 0.1", "1: .*is this a solver file"),
    ],
)
def test_mistakes_in_a_prototxt(tmp_path, old, new, message):
    (tmp_path / "net").write_text(NET.replace(old, new), encoding="utf-8")
    with pytest.raises(ModelError, match=f"^net:{message}"):
        caffelite.Net("net")


def test_curly_quotes_in_windows_own_encoding(tmp_path):
    (tmp_path / "net").write_text(NET.replace('"Pooling"', "\u201cPooling\u201d"), encoding="cp1252")
    with pytest.raises(ModelError, match=r"net:3: .*curly quotes"):
        caffelite.Net("net")


@pytest.mark.parametrize("path", ["C:\\data\\train", "caf\xe9/it's"])
def test_escapes_that_protobuf_writes_are_no_windows_paths(path):
    written, read = caffe_pb2.SolverParameter(net=path), caffe_pb2.SolverParameter()
    text.parse_message(text.text_format.MessageToString(written, as_utf8=False) + r'# net: "a\b"', "solver", read)
    assert read == written


@pytest.mark.parametrize("name", ["net", "weights"])
@pytest.mark.parametrize(
    ("content", "message"),
    [(LFS, "Git LFS pointer"), (PAGE, "web page"), (gzip.compress(b"x", mtime=0), "compressed archive")],
)
def test_downloads_that_are_something_else(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=f"^{name}: is a {message}"):
        caffelite.Net("net", weights="weights")


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_a_truncated_download(tmp_path, save):
    getattr(caffelite.Net("net"), save)("weights")
    (tmp_path / "weights").write_bytes((tmp_path / "weights").read_bytes()[:-500])
    with pytest.raises(ModelError, match=r"^weights: .*truncated"):
        caffelite.Net("net", weights="weights")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: caffelite.Net("weights", "net", caffelite.TEST), "^weights: .*arguments swapped"),
        (lambda: caffelite.Net("net", "net", caffelite.TEST), "^net: is a prototxt.*arguments swapped"),
        (lambda: caffelite.get_solver("net"), "^net:1: .*where a solver file is needed"),
        (lambda: caffelite.Net("absent"), "^absent: cannot be read: No such file"),
        (lambda: caffelite.Net("net", weights="."), r"^\.: cannot be read"),
        (lambda: caffelite.Net("net").save("absent/weights"), "^absent/weights: cannot be written"),
        (lambda: caffelite.Net("net").set_engine("fc", "numbba"), "did you mean 'NUMBA'"),
    ],
)
def test_wrong_arguments(call, message):
    with pytest.raises(caffelite.CaffeliteError, match=message):
        call()


@pytest.mark.parametrize("kind", ["Concat", "Eltwise"])
def test_bottoms_that_do_not_fit_are_traced_to_their_layers(kind):
    with pytest.raises(ModelError, match=r"'join'.*\(1, 2, 4, 4\), \(1, 2, 3, 3\); .* from layers 'in', 'pool'$"):
        build(NET, layer("join", kind, "data pooled", "joined"))


def test_a_net_is_usable_after_a_shape_that_does_not_fit(mode):
    net, x = build(inputs(x=(2, 11)), dense("fc", "x", 3)), noise(2, 11)
    want = net.forward(x=x)["fc"].copy()
    net.blobs["x"].reshape(5, 17)
    with pytest.raises(ModelError, match=r"'fc'.* 11 .* 17"):
        net.forward()
    net.blobs["x"].reshape(2, 11)
    assert_close(net.forward(x=x)["fc"], want)


@pytest.mark.parametrize("bad", [-1, 3, 0.5, np.nan, 3e38])
@pytest.mark.parametrize("kind", ["Accuracy", "BatchReindex", "HingeLoss", "InfogainLoss", "MultinomialLogisticLoss"])
def test_every_index_from_data_is_checked(mode, kind, bad):
    net = build(
        inputs(x=(3, 3), label=(3,), gain=(3, 3)), layer("op", kind, "x label" + " gain" * ("Info" in kind), "y")
    )
    net.blobs["label"].data[1] = bad
    with pytest.raises(DataError, match=r"'op'.* is not a whole number from 0 to 2"):
        net.forward()
    net.blobs["label"].data[1] = 2
    assert np.isfinite(net.forward()["y"]).all()


def test_one_hot_labels():
    with pytest.raises(ModelError, match=r"'loss'.*need 6 labels.*\(6, 7\)"):
        build(inputs(x=(6, 7), label=(6, 7)), layer("loss", "SoftmaxWithLoss", "x label", "loss"))


def test_an_output_outlives_its_net(mode):
    def run(x):
        return build(inputs(x=x.shape), layer("act", "TanH", "x", "y")).forward(x=x)["y"]

    kept = run(noise(4, 6))
    gc.collect()
    run(-noise(4, 6))
    assert_close(kept, np.tanh(noise(4, 6)))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_leaves_the_old_file_in_either_format(tmp_path):
    before = (tmp_path / "weights").read_bytes()
    script = f"""if True:
        import resource, sys
        sys.path.insert(0, {str(ROOT)!r})
        import caffelite, h5py
        net = caffelite.Net("net")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        for save in net.save, net.save_hdf5:
            try:
                save("weights")
            except caffelite.ModelError as error:
                print(error)"""
    printed = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.count("weights: cannot be written") == 2
    assert (tmp_path / "weights").read_bytes() == before and len(list(tmp_path.iterdir())) == 2
