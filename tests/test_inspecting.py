"""The summary, the drawing and the comparison of engines."""

import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import caffelite
from caffelite.checks import comparison
from caffelite.cli import main
from caffelite.engines import CPU_ENGINES, GPU_ENGINES
from caffelite.proto import caffe_pb2

from .layers.cases import CASES
from .nets import ROOT, TOLERANCE, build, conv, dense, inputs, layer

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
LAYERS = (
    inputs(x=(2, 3, 8, 8), label=(2,)),
    conv("conv", "x", 4),
    layer("relu", "ReLU", "conv", "conv"),
    dense("fc", "conv", 10),
    layer("prob", "Softmax", "fc", "prob"),
    layer("loss", "SoftmaxWithLoss", "fc label", "loss", "include { phase: TRAIN }"),
)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "net.prototxt").write_text("".join(LAYERS))
    return str(tmp_path / "net.prototxt")


def device(mode):
    return ["-gpu", "0"] * (mode == "gpu")


def texts(svg):
    return [text.text.strip() for text in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_summary_counts(mode, model, capsys):
    assert main(["summary", model, "--shape", "x=4,3,8,8", *device(mode)]) == 0
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines()}
    engines = GPU_ENGINES if mode == "gpu" else CPU_ENGINES
    assert rows["conv"][:-1] == ["Convolution", "4x4x8x8", "112", "55k", "4.1kB"] and rows["conv"][-1] in engines
    assert rows["relu"][1:-1] == ["4x4x8x8", "-", "1.0k", "-"]
    assert rows["fc"][2:4] == ["2.6k", "20k"] and rows["label"] == ["2"]
    assert rows["5"][:2] == ["layers,", "2,682"]


@pytest.mark.parametrize("name", ["googlenet", "resnet50"])
def test_tables_fit_80_columns_with_whole_names(name):
    text = re.sub(r"weight_filler \{[^}]*\}", "", (ROOT / "models" / name / "deploy.prototxt").read_text())
    net = caffelite.Net.from_string(text)
    net.blobs["data"].reshape(32, 3, 224, 224)
    result = comparison.Result(1234.5, 1e-7)
    trials = [comparison.Trial("CUDNN", result, result)] * 2
    nodes = [node for node in net.graph.nodes if node.layer.type != "Split"]
    compared = comparison.report(net, [comparison.Comparison(node, trials, "CUDNN") for node in nodes])
    for table in net.summary(), compared:
        assert max(map(len, table.splitlines())) <= 80
        assert {node.name for node in nodes} <= {
            line.split()[0] for line in table.splitlines() if len(line.split()) > 3
        }


def test_a_very_long_name_gets_its_own_line_and_a_fallback_is_marked():
    lines = build(inputs(x=(1, 2)), layer("n" * 70, "ReLU", "x", "y", "engine: CUDNN")).summary().splitlines()
    assert "n" * 70 in lines and max(map(len, lines)) <= 80
    assert lines[lines.index("n" * 70) + 1].endswith("!") and "CUDNN" not in "".join(lines)


def test_repr():
    assert repr(build('name: "small"', *LAYERS)) == (
        "<Net 'small', TRAIN, fp32: 6 layers, 2,682 parameters; x 2x3x8x8, label 2 -> loss scalar, prob 2x10>"
    )


@needs_graphviz
def test_the_drawing_has_shapes_engines_and_both_phases(mode, model, tmp_path):
    assert main(["draw", model, str(tmp_path / "net.svg"), "--rankdir", "LR", *device(mode)]) == 0
    found = texts((tmp_path / "net.svg").read_text())
    assert {"TRAIN", "TEST", "2x3x8x8", "2x4x8x8", "scalar"} <= set(found) and found.count("fc") == 2
    assert f"Softmax [{caffelite.Net(model).engines['prob']}]" in found
    assert any(text.startswith("+ relu: ReLU [") for text in found) and not any("split" in text for text in found)
    assert main(["draw", model, str(tmp_path / "net.png"), "--phase", "TEST"]) == 0
    assert (tmp_path / "net.png").read_bytes().startswith(b"\x89PNG")


def test_dot_needs_neither_graphviz_nor_a_net_that_builds(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert caffelite.Net(model)._repr_svg_() is None
    (tmp_path / "net.prototxt").write_text("".join(LAYERS).replace("ReLU", "Mystery"))
    assert main(["draw", model, str(tmp_path / "net.dot"), "--phase", "TEST"]) == 0
    source = (tmp_path / "net.dot").read_text()
    assert "Mystery" in source and source.count("->") == 5 and "2x10" not in source
    assert main(["draw", model, str(tmp_path / "net.svg")]) == 1 and "install Graphviz" in capsys.readouterr().err


@needs_graphviz
@settings(max_examples=8)
@given(st.text("\"\\:<>{}|&;#-=[]'Nnlé", min_size=1, max_size=12))
@example('a" URL="b')
@example("<<script>x</script>>")
def test_names_stay_text_in_a_notebook(name):
    param = caffe_pb2.NetParameter(name=name, layer=[{"name": name, "type": "ReLU", "bottom": ["x"], "top": [name]}])
    assert texts(caffelite.Net.from_string(inputs(x=(1, 2)) + str(param))._repr_svg_()).count(name) == 3


def test_compare_writes_the_fastest_engines(mode, model, tmp_path, capsys):
    weights, out = str(tmp_path / "net.caffemodel"), str(tmp_path / "fast.prototxt")
    caffelite.Net(model).save(weights)
    assert (
        main(["compare", model, weights, "--phase", "TRAIN", "--iterations", "1", "--write", out, *device(mode)]) == 0
    )
    rows = re.findall(r"^(\w*) .*?([A-Z]{5})(\*?) +(\S+) +(\S+) +(\S+) +(\S+)$", capsys.readouterr().out, re.MULTILINE)
    starred, name = {}, ""
    for first, engine, star, *numbers in rows:
        name = first or name
        assert min(map(float, numbers[::2])) > 0 and max(map(float, numbers[1::2])) < 1e-5
        if star or first:
            starred[name] = engine
    written = caffelite.Net(out, caffelite.TRAIN).engines
    assert list(starred) == ["conv", "relu", "fc", "prob", "loss"] and starred.items() <= written.items()
    assert set(starred.values()) <= set(GPU_ENGINES if mode == "gpu" else CPU_ENGINES)


def test_compare_shows_no_fallback_and_never_picks_a_wrong_engine(monkeypatch):
    from caffelite.engines import Registry, numba
    from caffelite.ops import Softmax

    def run():
        (row,) = comparison.compare(build(inputs(x=(4, 9)), layer("s", "Softmax", "x", "y", "engine: NUMBA")), 1, False)
        return row

    class WrongAxis(numba.SoftmaxKernel):
        def __init__(self, op, setting):
            super().__init__(Softmax(op.shape, 0, op.algorithm), setting)

    kernels = Registry.engines["NUMBA"].kernels
    monkeypatch.setitem(kernels, Softmax, [WrongAxis])
    wrong = run()
    assert wrong.trials[0].engine == "NUMBA" and wrong.trials[0].forward.error > 0.1 and wrong.fastest == "NUMPY"
    monkeypatch.setitem(kernels, Softmax, [])
    assert [trial.engine for trial in run().trials] == ["NUMPY"]


@pytest.mark.parametrize("case", {case.kind: case for case in CASES if case.shapes}.values(), ids=str)
def test_every_type_can_be_compared(mode, case, monkeypatch):
    net = case.net("fp32")
    given = case.inputs()
    monkeypatch.setattr(comparison, "sample", lambda graph, value, _: np.float32(given[graph.name_of[value]]))
    (row,) = comparison.compare(net, 1, trained=True)
    assert row.fastest and "op" in net.summary()
    for trial in row.trials:
        assert max(result.error for result in trial[1:] if result) <= 2 * TOLERANCE["fp32"], trial
