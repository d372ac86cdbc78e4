from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st

import caffelite
from caffelite.cli import main
from caffelite.cli.plot import read_curves
from caffelite.proto import caffe_pb2

LOG = """
I0131 09:05:07.123456  4242 solver.cpp:330] Iteration 0, Testing net (#0)
I0131 09:05:07.123456  4242 solver.cpp:397]     Test net output #0: top $1^$ = 0.1
I0131 09:05:07.123456  4242 solver.cpp:397]     Test net output #1: loss = 2.5 (* 1 = 2.5 loss)
I0131 09:05:07.123456  4242 solver.cpp:218] Iteration 0 (-5.1848e-44 iter/s, 0.134s/2 iters), loss = 2.25
I0131 09:05:07.123456  4242 solver.cpp:237]     Train net output #0: loss = 2.5 (* 1 = 2.5 loss)
I0131 09:05:07.123456  4242 solver.cpp:237]     Train net output #1: accuracy = 0.25
I0131 09:05:07.123456  4242 sgd_solver.cpp:105] Iteration 0, lr = 0.01
I0131 09:05:07.123456  4242 solver.cpp:310] Iteration 100, loss = 1e-05
I0131 09:05:07.123456  4242 solver.cpp:330] Iteration 100, Testing net (#1)
I0131 09:05:07.123456  4242 solver.cpp:397]     Test net output #0: recall = 0.5
I0131 09:05:07.123456  4242 solver.cpp:397]     Test net output #1: recall = 0.75
"""
V0 = """layers { bottom: "x" top: "y"
                 layer { name: "fit" type: "innerproduct" num_output: 2 blobs_lr: 1 blobs_lr: 2 } }"""
V1 = """layers { bottom: "x" top: "y" name: "fit" type: INNER_PRODUCT blobs_lr: 1 blobs_lr: 2
                 inner_product_param { num_output: 2 } }"""
INPUT = 'input: "x" input_dim: 1 input_dim: 3 input_dim: 1 input_dim: 1 '
TODAY = """layer { name: "input" type: "Input" top: "x" input_param { shape { dim: 1 dim: 3 dim: 1 dim: 1 } } }
           layer { name: "fit" type: "InnerProduct" bottom: "x" top: "y" param { lr_mult: 1 } param { lr_mult: 2 }
                   inner_product_param { num_output: 2 } }"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_curves_are_read_from_caffes_lines():
    losses, scores = read_curves(LOG.splitlines())
    assert losses == {"train loss": {0: 2.25, 100: 1e-5}, "test loss": {0: 2.5}}
    assert scores == {
        "train accuracy": {0: 0.25},
        "test top $1^$": {0: 0.1},
        "test #1 recall": {100: 0.5},
        "test #1 recall[1]": {100: 0.75},
    }


@given(st.lists(st.integers(0, 9), min_size=1))
def test_a_later_run_replaces_all_from_its_start_on(iterations):
    losses, _ = read_curves(f"Iteration {at}, loss = {line}" for line, at in enumerate(iterations))
    kept = {at: line for line, at in enumerate(iterations) if all(later > at for later in iterations[line + 1 :])}
    assert losses == {"train loss": kept}


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.SVG", b"<?xml")])
def test_plot_draws_whatever_the_log_holds(name, start):
    pytest.importorskip("matplotlib")
    many = "".join(f"Test net output #{at}: prob = {at}\n" for at in range(30))
    odd = "".join(
        f"Iteration {200 + at}, loss = {loss}\n" for at, loss in enumerate(["-nan", "inf", "1.2.3", *"1234567"])
    )
    Path("log").write_bytes(b"\xff" + (LOG + many + odd).replace("\n", "\r\n").encode())
    assert main(["plot", "log", name]) == 0
    assert Path(name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plot empty a.png", "empty: has no"),
        ("plot lost a.png", "lost: cannot be read"),
        ("plot log log", "must end in .png"),
        ("plot log lost/a.png", "lost/a.png: cannot be written"),
        ("upgrade_net_proto_text log new", "log:2"),
        ("upgrade_net_proto_binary log new", "log: "),
        ("upgrade_net_proto_binary empty new", "empty: "),
        ("upgrade_solver_proto_text lost new", "lost: cannot be read"),
    ],
)
def test_bad_files_are_named_and_nothing_is_written(capsys, words, message):
    if words.startswith("plot"):
        pytest.importorskip("matplotlib")
    Path("log").write_text(LOG)
    Path("empty").touch()
    assert main(words.split()) == 1
    assert message in capsys.readouterr().err and len(list(Path().iterdir())) == 2


def parsed(text):
    return text_format.Parse(text, caffe_pb2.NetParameter())


@pytest.mark.parametrize("old", [INPUT + V0, INPUT + V1, TODAY], ids=["V0", "V1", "today"])
def test_a_prototxt_is_upgraded_even_in_place(old):
    Path("net").write_text(old)
    assert main(["upgrade_net_proto_text", "net", "net"]) == 0
    assert parsed(Path("net").read_text()) == parsed(TODAY)


def test_old_batch_norm_statistics_get_no_rate_or_decay():
    Path("old").write_text('layer { type: "BatchNorm" param { lr_mult: 1 } param { name: "shared" } param {} }')
    assert main(["upgrade_net_proto_text", "old", "new"]) == 0
    specs = parsed(Path("new").read_text()).layer[0].param
    assert [(spec.name, spec.lr_mult, spec.decay_mult) for spec in specs] == [("", 0, 0), ("shared", 0, 0), ("", 0, 0)]


@pytest.mark.parametrize("text", [V0, V1], ids=["V0", "V1"])
def test_upgraded_weights_keep_their_values(text):
    old = parsed('input: "x" ' + text)
    blobs = (old.layers[0].layer if text == V0 else old.layers[0]).blobs
    blobs.add(num=1, channels=1, height=2, width=3, data=range(6))
    blobs.add(num=1, channels=1, height=1, width=2, data=[7, 8])
    Path("old").write_bytes(old.SerializeToString())
    assert main(["upgrade_net_proto_binary", "old", "new"]) == 0
    new = caffe_pb2.NetParameter.FromString(Path("new").read_bytes())
    assert not new.layers and [each.type for each in new.layer] == ["InnerProduct"]
    net = caffelite.Net.from_string(TODAY, weights="new")
    assert net.forward(x=np.ones((1, 3, 1, 1)))["y"].tolist() == [[10, 20]]


def test_a_solvers_type_becomes_a_string():
    Path("old").write_text("base_lr: 0.001 solver_type: ADADELTA")
    assert main(["upgrade_solver_proto_text", "old", "new"]) == 0
    assert Path("new").read_text() == 'base_lr: 0.001\ntype: "AdaDelta"\n'
