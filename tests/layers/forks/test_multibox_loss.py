import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import caffelite
from caffelite.layers.forks.boxes import overlaps
from caffelite.layers.forks.matching import BARRED, UNMATCHED, match
from caffelite.plan.stage import Stage

from ...nets import TOLERANCE, assert_close, build, dense, inputs, layer, noise
from .running import one_layer

NO_BOX = [[-1] * 8]
ON_KERNELS = [
    "",
    "code_type: CENTER_SIZE",
    "code_type: CORNER_SIZE loc_loss_type: L2 loc_weight: 0.5",
    "code_type: CENTER_SIZE encode_variance_in_target: true bp_inside: true",
    "conf_loss_type: LOGISTIC use_difficult_gt: false",
    "conf_loss_type: LOGISTIC background_label_id: 99",
    "match_type: BIPARTITE neg_pos_ratio: 2.5 neg_overlap: 0.1",
    "ignore_cross_boundary_bbox: true overlap_threshold: 0.3 neg_pos_ratio: 1000",
    "neg_pos_ratio: 0 overlap_threshold: 0",
]
IN_NUMPY_ONLY = [
    "mining_type: NONE",
    "mining_type: NONE conf_loss_type: LOGISTIC",
    "mining_type: HARD_EXAMPLE sample_size: 9 ignore_cross_boundary_bbox: true",
    "use_prior_for_matching: false bp_inside: true",
    "nms_param { nms_threshold: 0.4 }",
    "mining_type: NONE share_location: false",
    "mining_type: NONE share_location: false use_prior_for_matching: false conf_loss_type: LOGISTIC",
]


def grid_priors(cells):
    """As PriorBox makes them, so that many overlaps tie."""
    centres = np.tile((np.indices((cells, cells)).reshape(2, -1, 1).T + 0.5) / cells, 2)
    boxes = centres + np.array([[-1, -1, 1, 1], [-2, -1, 2, 1], [-1, -2, 1, 2]])[:, None] * 0.12
    return np.stack([boxes, np.broadcast_to([0.1, 0.1, 0.2, 0.2], boxes.shape)]).reshape(1, 2, -1)


def random_labels(rows, images, classes, seed=0):
    """In no order. The last image has no box, and some boxes are there twice."""
    random = np.random.default_rng(seed)
    near = random.uniform(0, 0.7, (rows, 2))
    boxes = np.hstack([near, near + random.uniform(0.02, 0.3, (rows, 2))])[random.integers(rows, size=rows)]
    firsts = random.integers(-1, images - 1, rows), random.integers(1, classes, rows), np.zeros(rows)
    return np.column_stack([*firsts, boxes, random.random(rows) < 0.3])[None, None]


def loss_net(rules="", cells=4, images=3, classes=4, label=None, more="", precision="fp32"):
    count, label = (
        3 * cells**2,
        random_labels(9, images, classes) if label is None else np.reshape(label, (1, 1, -1, 8)),
    )
    arrays = {
        "loc": noise(images, count * 4 * (classes if "share_location" in rules else 1)),
        "conf": noise(images, count * classes, seed=1),
        "priors": grid_priors(cells),
        "label": label,
    }
    own = f"multibox_loss_param {{ num_classes: {classes} {rules} }} {more}"
    feed = inputs(**{name: array.shape for name, array in arrays.items()})
    net = build(feed, layer("op", "MultiBoxLoss", " ".join(arrays), "y", own), precision=precision)
    for name, array in arrays.items():
        net.blobs[name].data[...] = array
    return net


def results(net, engine):
    net.set_engine("op", engine)
    loss = net.forward()["y"].copy()
    net.blobs["loc"].diff[...] = net.blobs["conf"].diff[...] = np.nan
    net.backward()
    return loss, net.blobs["loc"].diff.copy(), net.blobs["conf"].diff.copy()


def assert_same_as_numpy(net, engine, tolerance=TOLERANCE["fp32"]):
    for got, want, what in zip(results(net, engine), results(net, "NUMPY"), ("loss", "loc", "conf")):
        assert_close(got, want, tolerance, what)


def relabel(net, label):
    net.blobs["label"].reshape(label.shape)
    net.blobs["label"].data[...] = label


@pytest.fixture
def fast_engine(mode):
    return "CAFFE" if mode == "gpu" else "NUMBA"


@given(st.integers(0, 10**6), st.integers(0, 9), st.sampled_from([0.2, 0.5, math.inf]))
def test_matching_takes_the_best_free_pair_each_time(seed, count, threshold):
    random = np.random.default_rng(seed)
    priors, boxes = (np.sort(random.integers(6, size=(n, 2, 2)), axis=1).reshape(n, 4) / 4 for n in (12, count))
    barred = random.random(12) < 0.2
    shared = overlaps(priors, boxes) * ~barred[:, None]
    want, left = np.where(barred, BARRED, UNMATCHED), shared.copy()
    for prior, row in enumerate(shared):
        if row.max(initial=0) >= threshold:
            want[prior] = row.argmax()
    while left.any():
        prior, box = np.unravel_index(left.argmax(), left.shape)
        want[prior], left[prior], left[:, box] = box, 0, 0
    matches, highest = match(priors, boxes, barred, threshold)
    assert matches.tolist() == want.tolist() and highest.tolist() == shared.max(axis=1, initial=0).tolist()


@pytest.mark.parametrize("kernels", [False, True])
def test_a_loss_worked_by_hand(fast_engine, kernels):
    """The first prior matches. The second overlaps nothing, and is a harder negative than the third."""
    priors = [[[0, 0, 0.4, 0.4, 0.6, 0.6, 1, 1, 0.6, 0, 1, 0.4], [0.1] * 12]]
    arrays = {"loc": np.zeros((1, 12)), "conf": [[0, 0, 0, 2, 0, 1]], "priors": priors}
    label = [[[[0, 1, 0, 0.05, 0, 0.4, 0.6, 0]]]]
    net = one_layer("MultiBoxLoss", "multibox_loss_param { num_classes: 2 neg_pos_ratio: 1 }", **arrays, label=label)
    loss, loc, conf = results(net, fast_engine if kernels else "NUMPY")
    assert_close(loss, 0.5**2 / 2 + (2 - 0.5) + math.log(2) + math.log(1 + math.e**2))
    assert_close(loc, [[-0.5, 0, 0, -1] + [0] * 8])
    assert_close(conf, [[0.5, -0.5, -1 / (1 + math.e**-2), 1 / (1 + math.e**-2), 0, 0]])


@pytest.mark.parametrize("rules", ON_KERNELS)
def test_kernels_match_numpy_as_the_boxes_change(fast_engine, rules):
    net = loss_net(rules, cells=15, classes=21, more="loss_weight: 0.5")
    for seed, rows in enumerate([5, 40, 1, 5]):
        relabel(net, random_labels(rows, 3, 21, seed))
        assert_same_as_numpy(net, fast_engine)


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(1, 30))
def test_kernels_match_numpy_where_boxes_compete_for_priors(fast_engine, seed, cells, rows):
    assert_same_as_numpy(loss_net(cells=cells, label=random_labels(rows, 3, 4, seed)), fast_engine)


def test_kernels_take_more_boxes_than_a_block_has_threads(fast_engine):
    label = random_labels(1100, 2, 4)
    label[0, 0, 30:-30, 0] = -1
    assert_same_as_numpy(loss_net(images=2, label=label), fast_engine)


@pytest.mark.parametrize(
    "more",
    [
        "loss_param { normalization: FULL }",
        "loss_param { normalize: false }",
        "propagate_down: [false, true, false, false]",
        "propagate_down: [true, false, false, false]",
    ],
)
def test_kernels_follow_the_layers_other_settings(fast_engine, more):
    assert_same_as_numpy(loss_net(more=more), fast_engine)


def test_any_class_is_an_object_to_an_agnostic_loss(fast_engine):
    net = loss_net("map_object_to_agnostic: true", classes=2, label=random_labels(9, 3, 7))
    assert_same_as_numpy(net, fast_engine)
    want = results(net, fast_engine)[0]
    net.blobs["label"].data[..., 1] = 1
    assert results(net, fast_engine)[0] == want


def test_of_equally_hard_negatives_the_first_are_mined(fast_engine):
    net = loss_net(cells=15)
    net.blobs["conf"].data[...] = 0
    assert_same_as_numpy(net, fast_engine)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_narrow_gradients_match_numpy(gpu, precision):
    assert_same_as_numpy(loss_net(precision=precision), "CAFFE", TOLERANCE[precision])


def test_a_batch_without_boxes_teaches_nothing(fast_engine):
    for engine in fast_engine, "NUMPY":
        assert not any(each.any() for each in results(loss_net(label=NO_BOX), engine))


def test_a_logit_that_is_not_a_number_reaches_the_loss(fast_engine):
    net = loss_net(label=[0, 1, 0, 0, 0, 0.2, 0.2, 0])
    net.blobs["conf"].data[0, -1] = np.nan
    assert all(np.isnan(results(net, engine)[0]) for engine in (fast_engine, "NUMPY"))


@pytest.mark.parametrize("rules", ON_KERNELS + IN_NUMPY_ONLY)
def test_gradients_match_finite_differences(rules):
    net = loss_net(rules, precision="fp64")
    for name in "loc", "conf":  # off the grid of `noise`, where negatives could tie
        net.blobs[name].data[...] += np.random.default_rng(0).normal(0, 0.01, net.blobs[name].shape)
    _, *gradients = results(net, "NUMPY")
    for name, gradient in zip(("loc", "conf"), gradients):
        step, losses = noise(*gradient.shape, seed=5).astype(float) * 1e-7, []
        for sign in 1, -2:
            net.blobs[name].data[...] += sign * step
            losses.append(float(net.forward()["y"]))
        assert gradient.any() and losses[0] - losses[1] == pytest.approx(2 * (gradient * step).sum(), rel=1e-5)


@pytest.mark.parametrize("rules", IN_NUMPY_ONLY)
def test_other_settings_run_in_numpy_and_say_so(fast_engine, rules):
    net = loss_net(rules)
    assert net.engines["op"] == "NUMPY" and net.forward()["y"] > 0
    with pytest.raises(caffelite.EngineError, match="no kernel for this layer with these settings"):
        net.set_engine("op", fast_engine)


@pytest.mark.parametrize(
    ("column", "value", "complaint"),
    [
        (0, 3, "in image 3, which is not a whole number from 0 to 2"),
        (0, -2, "in image -2"),
        (1, 0, "class 0, which is the background_label_id"),
        (1, 4, "class 4, .* 0 to 3; num_classes counts the background too"),
        (1, 1.5, "class 1.5"),
        (1, np.nan, "class nan"),
        (5, 0, "width or height of -0.25"),
        (6, np.inf, "width or height of inf"),
    ],
)
def test_a_bad_box_is_refused_and_the_next_batch_runs(fast_engine, column, value, complaint):
    for engine in fast_engine, "NUMPY":
        label = np.array([[[[1, 2, 0, 0.25, 0.25, 0.5, 0.5, 0]] * 2]])
        label[0, 0, 1, column] = value
        net = loss_net(label=label)
        with pytest.raises(caffelite.DataError, match=f"layer 'op' .*{complaint}"):
            results(net, engine)
        relabel(net, label[:, :, :1])
        assert results(net, engine)[0] > 0


@pytest.mark.parametrize(
    ("rules", "complaint"),
    [
        ("share_location: false", "MAX_NEGATIVE needs share_location"),
        ("do_neg_mining: false", "contradicts mining_type"),
        ("background_label_id: 4", "4 is not one of 4 classes"),
        ("map_object_to_agnostic: true", "needs num_classes 2"),
        ("neg_pos_ratio: -1", "neg_pos_ratio must be 0 or more"),
        ("mining_type: HARD_EXAMPLE sample_size: 0", "sample_size must be"),
    ],
)
def test_bad_settings_are_refused(rules, complaint):
    with pytest.raises(caffelite.ModelError, match=complaint):
        loss_net(rules)


def test_another_forks_normalization_is_refused():
    with pytest.raises(caffelite.ModelError, match="PRE_FIXED is for R-FCN's losses"):
        loss_net(more="loss_param { normalization: PRE_FIXED }").forward()


def test_the_kernels_compile(dry_gpu):
    pytest.importorskip("cuda.bindings.nvrtc")
    dry_gpu.compiles = True
    for code, precision in ("CORNER", "fp32"), ("CENTER_SIZE", "bf16"), ("CORNER_SIZE", "fp16"):
        results(loss_net(f"code_type: {code}", precision=precision), "CAFFE")
    assert {"multibox_images", "multibox_total", "multibox_backward"} <= dry_gpu.kernels


def two_headed_net(**options):
    """Its two losses make the labels pass through a Split."""
    net = build(
        inputs(x=(3, 5), priors=(1, 2, 192)),
        layer("boxes", "Python", "", "label", f'python_param {{ module: "{__name__}" layer: "MoreBoxesEachTime" }}'),
        dense("loc", "x", 192),
        dense("conf", "x", 192),
        *(
            layer(name, "MultiBoxLoss", "loc conf priors label", name, "multibox_loss_param { num_classes: 4 }")
            for name in "ab"
        ),
        force_backward=False,
        **options,
    )
    net.blobs["x"].data[...], net.blobs["priors"].data[...] = noise(3, 5), grid_priors(4)
    return net


class MoreBoxesEachTime(caffelite.Layer):
    rows = 1

    def reshape(self, bottom, top):
        top[0].reshape(1, 1, self.rows, 8)

    def forward(self, bottom, top):
        self.rows += 3
        top[0].reshape(1, 1, self.rows, 8)
        top[0].data[...] = random_labels(self.rows, 3, 4)


def test_new_numbers_of_boxes_bind_and_capture_no_other_layer_again(dry_gpu, monkeypatch):
    trainer, bound, bind = caffelite.SGD(two_headed_net(keep=()), 0.01), set(), Stage._bind
    for _ in range(4):
        trainer.step()
    before = dry_gpu.counts.copy()
    monkeypatch.setattr(Stage, "_bind", lambda self, gpu: bound.update(t.node for t in self._tasks) or bind(self, gpu))
    for _ in range(5):
        trainer.step()
    added = dry_gpu.counts - before
    assert {node.name for node in bound} == {"a", "b"}
    assert added["replays"] >= 10 and not added["captures"] and not added["downloads"]


def test_training_through_changing_boxes_matches_numpy(mode):
    learnt = []
    for engine in "DEFAULT", "NUMPY":
        caffelite.set_random_seed(0)
        net = two_headed_net(keep=())
        net.plan.prefer(engine)
        trainer = caffelite.SGD(net, 0.1)
        for _ in range(6):
            trainer.step()
        learnt.append([net.params[name][0].data for name in ("loc", "conf")])
    assert_close(*learnt, 1e-3)
