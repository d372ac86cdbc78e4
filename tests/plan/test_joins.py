"""Where Concat and Slice need no copy. The blocks and the random nets check the values."""

import numpy as np
import pytest

import caffelite
from caffelite import TEST, TRAIN

from ..nets import build, inputs, layer
from .blocks import BLOCKS, FROZEN, convolve, rectify

BRANCHES = convolve("a", "x", 8) + rectify("a") + convolve("b", "x", 16) + rectify("b")
JOIN = layer("both", "Concat", "a b", "both")


def ending(bottom="both"):
    return convolve("end", bottom, 8) + layer(
        "loss", "Reduction", "end", "loss", "loss_weight: 1 include { phase: TRAIN }"
    )


def branching(*layers, phase=TRAIN, keep=(), shape=(2, 8, 4, 4)):
    return build(inputs(x=shape), *layers, phase=phase, force_backward=False, precision="bf16", keep=keep)


def inside(net):
    graph = net.graph
    return {graph.name_of[part] for part in graph.joints if net.plan.selector._portion(part)}


@pytest.mark.parametrize("phase", [TRAIN, TEST])
def test_neither_pass_copies(dry_gpu, phase):
    cut = layer("cut", "Slice", "both", "c d", "slice_param { slice_point: 16 }")
    rest = convolve("e", "c", 8) + convolve("f", "d", 8) + layer("sum", "Eltwise", "e f", "sum")
    net = branching(BRANCHES, JOIN, cut, rest, ending("sum"), phase=phase)
    net.forward_pass()
    net.backward_pass()
    assert inside(net) == set("abcd") and "2 of its 2 parts lie inside the whole" in net.explain()
    assert not {"join", "copy_rows"} & set(dry_gpu.launched)


def test_branches_that_write_into_one_whole_still_overlap(dry_gpu):
    net = branching(BRANCHES, JOIN, ending(), phase=TEST)
    for _ in range(2):
        net.forward_pass()
    queued = {work.__self__.node.name: (at, lane, after) for at, (lane, after, work) in enumerate(dry_gpu.queued)}
    (a, a_lane, _), (b, b_lane, before_b), (_, _, before_join) = map(queued.get, ["a", "b", "both"])
    assert a_lane != b_lane and a not in before_b and b in before_join


def test_another_engine_gets_a_copy(dry_gpu):
    net = branching(BRANCHES, JOIN, ending())
    net.forward_pass()
    net.set_engine("a/act", "NUMPY")
    net.backward_pass()
    assert dry_gpu.launched.count("copy_rows") == 2  # its data and its diff


def test_parts_stay_apart_where_the_whole_would_not_keep_them():
    drop, view = layer("drop", "Dropout", "both", "both"), layer("view", "Flatten", "both", "view")
    assert inside(branching(BRANCHES, JOIN, ending())) == {"a", "b"}
    assert inside(branching(BRANCHES, JOIN, ending(), keep=["a"])) == {"b"}
    assert not inside(branching(BRANCHES, JOIN, ending(), keep=["both"]))
    assert not inside(branching(BRANCHES, JOIN, drop, ending()))
    assert inside(branching(BRANCHES, JOIN, drop, ending(), phase=TEST)) == {"a", "b"}
    assert not inside(branching(BRANCHES, JOIN, view, ending()))
    assert not inside(branching(BRANCHES, JOIN, ending(), shape=(2, 8, 1, 1)))
    assert not inside(branching(BRANCHES.replace("num_output: 16", "num_output: 12"), JOIN, ending()))
    assert inside(
        branching(BRANCHES.replace("convolution_param", f"{FROZEN} convolution_param", 1), JOIN, ending())
    ) == {"b"}


@pytest.mark.parametrize("parts, expected", [(64, 64), (65, 0)])
def test_a_concat_of_very_many_parts_copies(parts, expected):
    names = [f"p{at}" for at in range(parts)]
    join = layer("both", "Concat", " ".join(names), "both")
    assert len(inside(branching(*(convolve(name, "x", 8) for name in names), join, ending()))) == expected


def test_a_solver_blames_the_branch_that_overflowed(gpu, tmp_path):
    (tmp_path / "net").write_text(BLOCKS["joined"].text())
    (tmp_path / "solver").write_text(f'net: "{tmp_path / "net"}" base_lr: 0.1 lr_policy: "fixed"')
    solver = caffelite.get_solver(tmp_path / "solver", precision="bf16", keep=())
    solver.net.params["halves"][1].data[-1] = np.inf
    with pytest.raises(caffelite.CaffeliteError, match=r"first to produce a NaN or an infinity was .*'halves"):
        solver.step(20)
        caffelite.synchronize()
