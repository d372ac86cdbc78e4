import shutil
from xml.etree import ElementTree

import pytest
from google.protobuf import text_format
from hypothesis import example, given, settings
from hypothesis import strategies as st

import caffelite
from caffelite import EngineError, ModelError, draw
from caffelite.proto import caffe_pb2

from ..nets import layer

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def parsed(text):
    return text_format.Parse(text, caffe_pb2.NetParameter())


NET = parsed(
    layer("train", "Data", "", "data", "include { phase: TRAIN } data_param { batch_size: 64 }")
    + layer("test", "Data", "", "data", "exclude { phase: TRAIN }")
    + layer(
        "conv",
        "Convolution",
        "data",
        "conv",
        "param { lr_mult: 0.01 } param {} convolution_param { num_output: 8 kernel_h: 3 kernel_w: 5 }",
    )
    + layer("pool", "Pooling", "conv", "pool", 'include { stage: "s" } pooling_param { pool: AVE kernel_size: 2 }')
)


def labels(items):
    return [item.get("label").strip('"') for item in items if item.get("label")]


def test_labels_and_phases():
    graph = draw.get_pydot_graph(NET, "TB", phase=caffelite.TRAIN, display_lrm=True)
    assert labels(graph.get_nodes()) == [
        *("data", "conv", "pool", "train (Data)"),
        "conv (Convolution) kernel size: 3 x 5 stride: 1 pad: 0 lr mult: 0.01 1",
        "pool (AVE Pooling) kernel size: 2 stride: 1 pad: 0",
    ]
    assert labels(graph.get_edges()) == ["Batch 64", "8", ""] and len(graph.get_edges()) == 5
    testing = labels(draw.get_pydot_graph(NET, "TB", phase=caffelite.TEST).get_nodes())
    assert "test (Data)" in testing and "train (Data)" not in testing and len(testing) == 6


def test_a_v1_net_is_drawn_and_left_alone():
    old = parsed('input: "x" input_dim: [1, 1, 2, 2] layers { name: "r" type: RELU bottom: "x" top: "x" }')
    assert b"r (ReLU)" in draw.draw_net(old, "BT", "raw")
    assert old.layers and not old.layer


@needs_graphviz
@settings(max_examples=12)
@given(st.text("\"\\:<>{}|&;#-=[]'Nnlé", min_size=1, max_size=12))
@example('a" URL="b')
@example("<<b>x</b>>")
@example("&lt;\\N\\")
@example("node")
def test_names_stay_text(name):
    net = caffe_pb2.NetParameter(name=name, layer=[{"name": name, "type": name, "top": [name]}])
    svg = ElementTree.fromstring(draw.draw_net(net, "LR", "svg"))
    assert sorted(text.text for text in svg.findall(".//{*}text")) == sorted([name, name, f"({name})"])


@needs_graphviz
def test_the_extension_picks_the_format(tmp_path):
    draw.draw_net_to_file(NET, tmp_path / "net.PNG")
    assert (tmp_path / "net.PNG").read_bytes().startswith(b"\x89PNG")
    for name, message in [("net.nonsense", "cannot draw this net as 'nonsense'"), ("net", "needs an extension")]:
        with pytest.raises(ModelError, match=message):
            draw.draw_net_to_file(NET, tmp_path / name)


def test_without_graphviz_an_old_drawing_survives(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "net.png").write_text("old")
    with pytest.raises(EngineError, match="install Graphviz"):
        draw.draw_net_to_file(NET, tmp_path / "net.png")
    assert (tmp_path / "net.png").read_text() == "old"


def test_bad_arguments():
    with pytest.raises(ModelError, match="not a str"):
        draw.draw_net("net.prototxt", "LR")
    with pytest.raises(ModelError, match="rankdir is 'up'"):
        draw.draw_net(NET, "up")
