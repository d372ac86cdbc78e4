import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import caffelite

from ..nets import assert_close

CASES = sorted((Path(__file__).parent / "cases").glob("*/*.prototxt"))
STEP = re.compile(r"^#: (\w+)(?: (\{.*?\}))?(?: => (.+))?$", re.MULTILINE)
TOLERANCE = 1e-4

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.parent.name}-{case.stem}")


class Player:
    """Each `do_` method takes a step's arrays and options, and returns what it saw."""

    def __init__(self, path):
        self.path, self.net, self.solver = path, None, None

    def array(self, key):
        field, name, *index = key.split(":")
        return getattr(self.net.params[name][int(index[0])] if index else self.net.blobs[name], field)

    def do_net(self, _, phase, **options):
        self.net = caffelite.Net(self.path, getattr(caffelite, phase), **options)

    def do_solver(self, _):
        self.solver = caffelite.get_solver(self.path)
        self.net = self.solver.net

    def do_select(self, _, test_net=None):
        self.net = self.solver.net if test_net is None else self.solver.test_nets[test_net]

    def do_blobs(self, _):
        return [[name, list(blob.shape)] for name, blob in self.net.blobs.items()]

    def do_params(self, _):
        return [[name, [list(blob.shape) for blob in blobs]] for name, blobs in self.net.params.items()]

    def do_graph(self, _):
        layers = [[name, layer.type] for name, layer in self.net.layer_dict.items()]
        return {"layers": layers, "inputs": self.net.inputs, "outputs": self.net.outputs}

    def do_set(self, arrays):
        for key, values in arrays.items():
            self.array(key)[...] = values

    def do_expect(self, arrays):
        for key, want in arrays.items():
            assert self.array(key).dtype == want.dtype, key
            assert_close(self.array(key), want, TOLERANCE, key, scale=1e-3)

    def do_forward(self, arrays, **options):
        return self.returned("data", self.net.forward(**options, **arrays))

    def do_backward(self, arrays, **options):
        return self.returned("diff", self.net.backward(**options, **arrays))

    def returned(self, field, views):
        self.do_expect({f"{field}:{name}": view for name, view in views.items()})
        return sorted(views)

    def do_resize(self, _, blob, shape):
        self.net.blobs[blob].reshape(*shape)

    def do_feed(self, arrays):
        self.net.set_input_arrays(arrays["data"], arrays["labels"])

    def do_step(self, _, iters):
        self.solver.step(iters)
        return self.solver.iter

    def do_call(self, _, method, args):
        owner, name = method.split(".")
        getattr(getattr(self, owner), name)(*args)


@pytest.fixture
def play(case, tmp_path, monkeypatch):
    text = case.read_text(encoding="utf-8")
    shutil.copy(case, tmp_path)
    if "assets/" in text:
        shutil.copytree(case.parent / "assets", tmp_path / "assets")
    monkeypatch.chdir(tmp_path)

    def steps():
        player, found = Player(case.name), STEP.findall(text)
        assert found
        with np.load(case.with_suffix(".npz")) as recorded:
            for number, (action, options, result) in enumerate(found):
                arrays = {key.partition(":")[2]: recorded[key] for key in recorded if key.startswith(f"{number}:")}
                seen = getattr(player, f"do_{action}")(arrays, **json.loads(options or "{}"))
                assert seen == json.loads(result or "null"), f"step {number} ({action})"

    return steps


@each_case
def test_default_engines(play, mode):
    play()


@each_case
def test_numpy_alone(play, monkeypatch):
    monkeypatch.setenv("CAFFELITE_ENGINE", "NUMPY")
    play()


def test_the_recordings_are_there():
    assert {case.parent.name for case in CASES} == {"data", "layers", "nets", "solvers"}
