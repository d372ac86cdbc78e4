"""Old and foreign ways to write a net."""

import logging

import pytest

import caffelite
from caffelite import ModelError
from caffelite.proto import caffe_pb2
from caffelite.proto.text import Prototxt
from caffelite.proto.upgrade import upgrade

from ..data.sets import pictures, reader, write_database
from ..nets import build, builtin_layer_types, inputs, layer

INPUT = 'input: "x" input_dim: 1 input_dim: 2 input_dim: 4 input_dim: 4\n'
CURRENT = """layer { name: "c" type: "Convolution" bottom: "x" top: "c" param { lr_mult: 1 decay_mult: 3 }
  param { lr_mult: 2 } convolution_param { num_output: 2 kernel_size: 3 pad: 1 } }
layer { name: "p" type: "Pooling" bottom: "c" top: "p" pooling_param { pool: AVE kernel_size: 2 } }"""
V1 = """layers { name: "c" type: CONVOLUTION bottom: "x" top: "c" blobs_lr: 1 blobs_lr: 2 weight_decay: 3
  convolution_param { num_output: 2 kernel_size: 3 pad: 1 } }
layers { name: "p" type: POOLING bottom: "c" top: "p" pooling_param { pool: AVE kernel_size: 2 } }"""
V0 = """layers { layer { name: "pad" type: "padding" pad: 1 } bottom: "x" top: "padded" }
layers { layer { name: "c" type: "conv" num_output: 2 kernelsize: 3 blobs_lr: [1, 2] weight_decay: 3 }
  bottom: "padded" top: "c" }
layers { layer { name: "p" type: "pool" pool: AVE kernelsize: 2 } bottom: "c" top: "p" }"""


def settings(text):
    return [each.layer_param for each in caffelite.Net.from_string(INPUT + text).layers]


def upgraded(**fields):
    prototxt = Prototxt.of(caffe_pb2.NetParameter(layers=[fields]), "old")
    upgrade(prototxt)
    return prototxt.net.layer[0]


@pytest.mark.parametrize("text", [V0, V1], ids=["V0", "V1"])
def test_old_layers_become_current_ones(text):
    assert settings(text) == settings(CURRENT)


def test_every_v1_type_is_a_type_of_ours():
    names = set(caffe_pb2.V1LayerParameter.LayerType.keys()) - {"NONE"}
    assert {upgraded(type=name).type for name in names} <= builtin_layer_types()


@pytest.mark.parametrize(
    "old",
    [
        {"type": "DATA", "data_param": {"source": "db", "scale": 0.5, "crop_size": 3}},
        {"layer": {"type": "data", "source": "db", "scale": 0.5, "cropsize": 3}},
    ],
)
def test_old_data_layers_get_a_transform_param(old):
    moved = {"data_param": {"source": "db"}, "transform_param": {"scale": 0.5, "crop_size": 3}}
    assert upgraded(**old) == caffe_pb2.LayerParameter(type="Data", **moved)


def test_an_old_field_in_a_current_data_layer_is_ignored_with_a_notice(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    write_database(images := pictures(2))
    with caplog.at_level(logging.WARNING, "caffelite"):
        net = reader("Data", 2, "scale: 0.5")
    assert "scale in data_param has no effect" in caplog.text
    assert (net.forward()[net.top_names[net._layer_names[0]][0]] == images).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (V1.replace("kernel_size: 2", "kernel_size: 9"), r":4: layer 'p' \(Pooling\): kernel"),
        (V0.replace("kernelsize: 2", "kernelsize: 9"), r":5: layer 'p' \(Pooling\): kernel"),
        (V1.replace("POOLING", "POOLNG"), ":4: .*did you mean 'POOLING'"),
        (V0.replace('"pool"', '"pol"'), ":5: layer 'p': unknown V0 layer type 'pol'; did you mean 'pool'"),
        (V0.replace('"conv"', '"relu"'), ":3: layer 'c': only a conv or pool layer"),
        ('layers { layer { name: "i" type: "images" new_height: -1 } }', ":2: layer 'i': .*-1"),
    ],
)
def test_errors_in_old_layers_keep_their_line(text, message):
    with pytest.raises(ModelError, match=message):
        settings(text)


def test_mycaffes_syntax():
    text = 'layer\r\n{\r\n name: "loss"\r\n type: "nll_loss"\r\n bottom: "x"\r\n bottom: "label"\r\n top: "loss"\r\n'
    text += " propagate_down: True\r\n propagate_down: False\r\n loss_param\r\n {\r\n loss_scale: 1\r\n }\r\n}\r\n"
    made = build(inputs(x=(2, 3), label=(2,)), text).layers[1]
    assert made.type == "NLLLoss" and made.layer_param.propagate_down == [True, False]
    with pytest.raises(ModelError, match=r"'loss'.*loss_scale is 2.*loss_weight"):
        build(inputs(x=(2, 3), label=(2,)), text.replace("scale: 1", "scale: 2"))


def test_a_types_case_counts_only_where_it_must(monkeypatch):
    assert build(inputs(x=(2, 3)), layer("act", "RELU", "x", "y")).layers[1].type == "ReLU"
    own = "recurrent_param { num_output: 2 }"
    assert build(inputs(x=(2, 3, 1), on=(2, 3)), layer("act", "lstm", "x on", "y", own)).layers[1].type == "LSTM"
    with pytest.raises(ModelError, match="ChWick"):
        build(inputs(x=(2, 3)), layer("act", "CTCLoss", "x", "y"))
    monkeypatch.setitem(caffelite.layer._registry, "Relu", caffelite.Layer)
    with pytest.raises(ModelError, match="unknown layer type 'RELU'"):
        build(inputs(x=(2, 3)), layer("act", "RELU", "x", "y"))


def test_no_net_is_in_mycaffes_run_phase():
    rules = {"always": "exclude { phase: RUN }", "never": "include { phase: RUN }", "fixed": "phase: RUN"}
    for phase in caffelite.TRAIN, caffelite.TEST:
        net = build(inputs(x=(2,)), *(layer(name, "ReLU", "x", "x", rule) for name, rule in rules.items()), phase=phase)
        assert {name: made.phase for name, made in net.layer_dict.items()} == {
            "input": phase,
            "always": phase,
            "fixed": caffelite.TEST,
        }


def test_the_forks_hints_to_cudnn_change_nothing():
    hints = 'cudnn_convolution_algo_seeker: FINDEX conv_algos_override: "1,1,1" cudnn_workspace_limit: 8589934592'
    hinted = "default_cudnn_math_override: 0\n" + CURRENT.replace("pad: 1", f"pad: 1 {hints}")
    assert caffelite.Net.from_string(INPUT + hinted).forward()["p"].shape == (1, 2, 3, 3)
