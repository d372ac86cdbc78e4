import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffelite

from ...data.sets import feed, pictures, write_list
from ...nets import assert_close, dense, layer, noise
from ...solvers.runs import parameters, write_net, write_solver
from .running import one_layer

MARGINS = "SINGLE", "DOUBLE", "TRIPLE", "QUADRUPLE"
CENTRES = "center_loss_param { num_output: 7 } loss_weight: 0.25"


def test_centres_move_whatever_the_loss_weight(mode):
    net = one_layer("CenterLoss", CENTRES, x=[[1, 2], [3, 6], [5, 5]], label=[0, 0, 2])
    centres = net.params["op"][0]
    centres.data[...], centres.diff[...] = 1, 10
    assert_close(net.forward()["y"], (1 + 29 + 32) / 6)
    assert_close(net.backward()["x"], np.array([[0, 1], [2, 5], [4, 4]]) * 0.25 / 3)
    assert_close(centres.diff[:3], 10 - np.array([[2 / 3, 6 / 3], [0, 0], [4 / 2, 4 / 2]]))


def test_center_loss_has_no_weight_of_its_own(caplog):
    net = one_layer("CenterLoss", "center_loss_param { num_output: 2 }", x=[[1, 2]], label=[1])
    net.forward()
    assert not net.backward()["x"].any()
    assert "without a loss_weight" in caplog.text


@pytest.mark.parametrize("m", [1, 2, 3, 4])
def test_margin_follows_the_angle_all_the_way_round(mode, m):
    angles = (np.arange(24) + 0.5) * math.pi / 24
    x, own = 3 * np.stack([np.cos(angles), np.sin(angles)], axis=1), np.array([1, 0])
    settings = f"margin_inner_product_param {{ num_output: 2 type: {MARGINS[m - 1]} base: 0.5 }}"
    net = one_layer("MarginInnerProduct", settings, x=x, label=np.zeros(24))
    net.params["op"][0].data[...] = [[5, 0], [0, 2]]
    k = np.floor(m * angles / math.pi)
    psi = (-1) ** k * np.cos(m * angles) - 2 * k
    assert_close(net.forward()["y"], np.stack([(0.5 * x[:, 0] + 3 * psi) / 1.5, x[:, 1]], axis=1))
    assert_close(net.params["op"][0].data, np.eye(2))

    net.blobs["y"].diff[...] = dy = noise(24, 2)
    a = (-1) ** k * m * np.sin(m * angles) / np.sin(angles)
    b = (psi - a * np.cos(angles)) / 3
    margin = (a[:, None] * own + b[:, None] * x) / np.hypot(a, b)[:, None]
    assert_close(net.backward()["x"], dy[:, :1] * (0.5 * own + margin) / 1.5 + dy[:, 1:] * [0, 1])
    assert_close(net.params["op"][0].diff, dy.T @ x)


def test_lambda_falls_to_its_floor_and_zeros_stay_finite(mode):
    settings = "num_output: 2 type: TRIPLE base: 12 gamma: 1 iteration: 1 lambda_min: 2.5"
    net = one_layer("MarginInnerProduct", f"margin_inner_product_param {{ {settings} }}", "y l", x=[[0, 0]], label=[1])
    assert_close([net.forward()["l"].item() for _ in range(4)], [4, 3, 2.5, 2.5])
    net.blobs["y"].diff[...] = 1
    assert np.isfinite(net.backward()["x"]).all()
    net.blobs["label"].data[...] = 2
    with pytest.raises(caffelite.DataError, match="label 2 is not"):
        net.forward()


@pytest.fixture
def face_solver(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_list(pictures(7))
    margin = 'num_output: 7 type: QUADRUPLE base: 10 gamma: 0.5 weight_filler { type: "xavier" }'
    write_net(
        feed("ImageData", 4, "shuffle: true", "scale: 0.004 mirror: true"),
        dense("features", "x", 5),
        layer("centres", "CenterLoss", "features label", "centres", CENTRES),
        layer("fc", "MarginInnerProduct", "features label", "fc lambda", f"margin_inner_product_param {{ {margin} }}"),
        layer("loss", "SoftmaxWithLoss", "fc label", "loss"),
    )

    def make(gpu=False, **options):
        return caffelite.get_solver(write_solver("solver_mode: GPU" * gpu, momentum=0.5), **options)

    return make


def test_a_snapshot_resumes_bit_for_bit(face_solver):
    whole, resumed = face_solver(), face_solver()
    whole.step(3)
    whole.snapshot()
    whole.step(3)
    resumed.restore("s_iter_3.solverstate")
    resumed.step(3)
    assert resumed.net.blobs["lambda"].data.item() == 2.5
    assert_array_equal(parameters(resumed.net), parameters(whole.net))


def test_centres_learn_as_fast_under_a_loss_scale(face_solver, gpu):
    moved = []
    for precision in "fp32", "fp16":
        solver = face_solver(gpu=True, precision=precision)
        solver.step(4)
        moved.append(solver.net.params["centres"][0].data.copy())
    assert_close(moved[1], moved[0], 0.05)


def test_the_loss_scale_reaches_the_centres_gradient(face_solver, dry_gpu):
    """Two loss weights are scaled and restored, and the centres' factor is only scaled."""
    face_solver(gpu=True, precision="fp16").step(1)
    assert [*dry_gpu.launched].count("scale_loss_weights") == 5
