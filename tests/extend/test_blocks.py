"""Users' own `*_param` blocks, wherever prototxts are read or written."""

import copy
import dataclasses
import enum
import os
import pickle
import subprocess
import sys
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import caffelite
from caffelite import ModelError, NetSpec, layers, params
from caffelite.cli import main
from caffelite.extend import ArrayLayer, register_layer
from caffelite.proto import caffe_pb2

from ..nets import ROOT, build, inputs, layer


class Mode(enum.Enum):
    FAST = "fast"
    EXACT = "exact"


@dataclasses.dataclass(frozen=True)
class Range:
    low: int = 0
    mode: Mode = Mode.FAST


@dataclasses.dataclass(frozen=True)
class Odd:
    by: float = 0.5
    count: int | None = None
    note: str = ""
    flag: bool = True
    sizes: tuple[int, ...] = (3,)
    words: list[str] = dataclasses.field(default_factory=list)
    side: Literal["left", "right"] = "left"
    mode: Mode = Mode.FAST
    ranges: tuple[Range, ...] = ()
    filler: caffe_pb2.FillerParameter | None = None

    def __post_init__(self):
        if self.by == 13:
            raise ValueError("by is unlucky")


class Keeper(ArrayLayer):
    def reshape(self, bottom, top):
        top[0].reshape(bottom[0].shape)


@pytest.fixture(autouse=True)
def odd(registries_of_our_own):
    register_layer("Odd", odd_param=Odd)(Keeper)


def settings_from(block, kind="Odd"):
    return build(inputs(x=(1,)), layer("op", kind, "x", "y", block)).layers[1].settings


FULL = """odd_param { by: 0.1 count: -3 note: "é" flag: false sizes: [1, 2] sizes: 5 words: "a" side: "right"
    mode: EXACT ranges { low: 4 mode: EXACT } ranges {} filler { type: "xavier" } }"""
RANGES, XAVIER = (Range(4, Mode.EXACT), Range()), caffe_pb2.FillerParameter(type="xavier")
WANTED = Odd(0.1, -3, "é", False, (1, 2, 5), ["a"], "right", Mode.EXACT, RANGES, XAVIER)


def test_a_block_fills_its_dataclass_and_survives_copies():
    assert settings_from("") == Odd() and settings_from(FULL) == WANTED
    net = build(inputs(x=(1,)), layer("op", "Odd", "x", "y", FULL))
    assert pickle.loads(pickle.dumps(net)).layers[1].settings == copy.deepcopy(net).layers[1].settings == WANTED


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("odd_param {\n bye: 1 }", r"<string>:4: .*'op'.*OddParameter has no field 'bye'; did you mean 'by'"),
        ("od_param { by: 1 }", r"<string>:3: .*no field 'od_param'; did you mean 'odd_param'"),
        ("odd_param { mode: EXAKT }", "did you mean 'EXACT'"),
        ('odd_param { side: "lft" }', r":3: layer 'op'.*odd_param.side is 'lft'.*did you mean 'left'"),
        ("odd_param { count: 1.5 }", r":3: .*1\.5"),
        ("odd_param { by: nan }", "by is nan"),
        ("odd_param { by: 13 }", r":3: layer 'op'.*odd_param: by is unlucky"),
    ],
)
def test_mistakes_in_a_block_are_named(block, message):
    with pytest.raises(ModelError, match=message):
        settings_from(block)


@given(
    st.builds(
        Odd,
        by=st.floats(-10, 10),
        count=st.none() | st.integers(-(2**63), 2**63 - 1),
        note=st.text(max_size=8),
        flag=st.booleans(),
        sizes=st.lists(st.integers(-9, 9), min_size=1, max_size=3).map(tuple),
        mode=st.sampled_from(Mode),
    )
)
def test_net_spec_writes_what_the_parser_reads(settings):
    spec = NetSpec()
    spec.x = layers.Input(shape={"dim": [1]})
    spec.whole = layers.Odd(spec.x, odd_param=settings)
    spec.loose = layers.Odd(spec.x, by=settings.by, sizes=settings.sizes, mode=params.Odd.EXACT)
    net = caffelite.Net.from_string(str(spec.to_proto()))
    assert net.layer_dict["whole"].settings == settings
    assert net.layer_dict["loose"].settings == Odd(settings.by, sizes=settings.sizes, mode=Mode.EXACT)


def test_net_spec_gives_the_usual_class_unless_a_block_is_set():
    x = layers.Input(shape={"dim": [1]})
    assert isinstance(layers.Odd(x).to_proto(), caffe_pb2.NetParameter)
    assert b"Odd" in caffelite.draw.draw_net(layers.Odd(x, by=2).to_proto(), ext="raw")
    with pytest.raises(ModelError, match="did you mean 'by'"):
        layers.Odd(x, bye=2).to_proto()


def test_the_upgrade_commands_drawings_and_solvers_keep_a_block(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = 'input: "x" input_shape { dim: 1 }' + layer("op", "Odd", "x", "y", FULL)
    (tmp_path / "net").write_text(text, encoding="utf-8")
    (tmp_path / "solver").write_text(f'base_lr: 1 lr_policy: "fixed" net_param {{ {text} }}', encoding="utf-8")
    assert not main(["upgrade_net_proto_text", "net", "new"]) and not main(["draw", "new", "net.dot"])
    assert not main(["upgrade_solver_proto_text", "solver", "solver2"])
    net = caffelite.Net("new")
    assert net.layers[1].settings == WANTED == caffelite.get_solver("solver2").net.layers[1].settings
    net.save("weights")
    assert not main(["upgrade_net_proto_binary", "weights", "weights2"])
    saved = caffe_pb2.NetParameter.FromString((tmp_path / "weights2").read_bytes())
    assert caffelite.proto.blocks.read_block(saved.layer[1]) == WANTED


def test_a_block_may_have_a_name_that_the_schema_or_another_type_uses():
    mine = dataclasses.make_dataclass("Mine", [("axis", int, 7), ("gain", float)], kw_only=True)
    register_layer("MyScale", scale_param=mine)(Keeper)
    register_layer("MyNorm", layer_norm_param=mine)(Keeper)
    assert settings_from("scale_param { gain: 2 axis: 0 }", "MyScale") == mine(axis=0, gain=2)
    assert settings_from("layer_norm_param { gain: 2 }", "MyNorm") == mine(axis=7, gain=2)
    assert settings_from("layer_norm_param { epsilon: 2 }", "LayerNorm").epsilon == 2
    for block, message in ("gain: 1 num_axes: 1", "has no field 'num_axes'"), ("", "scale_param.gain must be set"):
        with pytest.raises(ModelError, match=message):
            settings_from(f"scale_param {{ {block} }}", "MyScale")


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"odd": Odd}, "ends in _param"),
        ({"odd_param": dict}, "must be a dataclass"),
        ({"a_param": Odd, "b_param": Odd}, "one block"),
        ({"new_param": dataclasses.make_dataclass("New", [("table", dict)])}, "New.table is a"),
        ({"odd_param": dataclasses.make_dataclass("New", [("by", str)])}, "another type"),
    ],
)
def test_a_block_that_cannot_work_is_refused_when_it_is_registered(block, message):
    with pytest.raises(TypeError, match=message):
        register_layer("New", **block)(Keeper)
    assert "New" not in caffelite.layer_type_list() and settings_from("odd_param { by: 2 }").by == 2


def test_a_registered_type_is_never_said_to_be_missing():
    register_layer("DenseCRF")(Keeper)
    with pytest.raises(ModelError, match=r'write register_layer\("DenseCRF", dense_crf_param=SomeDataclass\)$'):
        settings_from("dense_crf_param { }", "DenseCRF")


PLUGIN = """
import dataclasses, sys
from caffelite.extend import *
print("plugin loaded", file=sys.stderr)

@dataclasses.dataclass(frozen=True)
class Twice(Op):
    by: float = 2

@register_layer("Twice", twice_param=Twice)
class TwiceLayer(ArrayLayer):
    def reshape(self, bottom, top): top[0].reshape(bottom[0].shape)
    def forward(self, bottom, top): top[0].data[...] = bottom[0].data * self.settings.by
    def backward(self, top, propagate_down, bottom): bottom[0].diff[...] = top[0].diff * self.settings.by

register_engine("Theirs")
"""


@pytest.mark.parametrize(
    ("kind", "block", "flags", "loads", "complaint"),
    [
        ("Twice", "twice_param { by: 3 }", [], True, ""),
        ("Twice", "", [], True, ""),
        ("relu", "", ["--engine", "theirs"], True, ""),
        ("relu", "", [], False, ""),
        ("Twice", "twice_param { by: 3 }", ["--noallow_python"], False, "no field 'twice_param'"),
        ("Twice", "", ["--noallow_python"], False, "unknown layer type 'Twice'"),
        ("ReLU", "", ["--noallow_python", "--engine", "theirs"], False, "no engine 'THEIRS'"),
    ],
)
def test_train_loads_plugins_only_for_what_it_does_not_know(tmp_path, kind, block, flags, loads, complaint):
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[caffelite]\nbroken = not_there\ntheirs = their_layers\n")
    (tmp_path / "their_layers.py").write_text(PLUGIN)
    source = layer("w", "Parameter", "", "w", "parameter_param { shape { dim: 2 } }")
    (tmp_path / "net").write_text(source + layer("op", kind, "w", "y", f"{block} loss_weight: 1"))
    (tmp_path / "solver").write_text('net: "net" base_lr: 1 lr_policy: "fixed" max_iter: 1 solver_mode: CPU')
    command = [sys.executable, "-m", "caffelite", "train", "--solver", "solver", *flags]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path)])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert bool(done.returncode) == bool(complaint) and complaint in done.stderr, done.stderr
    assert ("plugin loaded" in done.stderr) == ("'broken'" in done.stderr) == loads
