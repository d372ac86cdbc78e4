"""The losses of the softmax family on every engine, against float64 calculations written here."""

import gc
import tracemalloc

import numpy as np
import pytest

import caffelite
from caffelite.devices import cuda

from ..nets import TOLERANCE, assert_close, build, dense, inputs, layer, log_softmax, noise, on_numpy
from .shapes import REGIME_SHAPES

# CUDNN has no loss.
on_each_engine = pytest.mark.parametrize("engine", ["FUSED", "CAFFE", "NUMBA", "NUMPY"], indirect=True)
on_fast_engines = pytest.mark.parametrize("engine", ["FUSED", "NUMBA"], indirect=True)
AWKWARD = [(6, 10), (6, 1001), (4, 40001), (4, 19, 7), (4, 300, 8), (4, 40000), (4, 900, 8)]
AWKWARD += [(4, 5, 3001), (4, 231, 301), (4, 2100, 9)]


def labels_for(shape):
    """With the first and the last class among them, where a kernel's edges are."""
    labels = np.random.default_rng(2).integers(shape[1], size=shape[:1] + shape[2:])
    labels.flat[0], labels.flat[-1] = 0, shape[1] - 1
    return labels


def one_hot(labels, classes):
    return np.expand_dims(labels, 1) == np.arange(classes).reshape(-1, *[1] * (labels.ndim - 1))


def loss_net(kind, x, t, engine, settings="", **options):
    net = build(inputs(x=x.shape, t=t.shape), layer("op", kind, "x t", "loss", settings), **options)
    net.set_engine("op", engine)
    return net


def fused_net(kind, x, t, engine, **options):
    layers = layer("log", "LogSoftmax", "x", "log_p"), layer("op", kind, "log_p t", "loss")
    net = build(inputs(x=x.shape, t=t.shape), *layers, keep=[], **options)
    assert net.engines["log"] == net.engines["op"] == engine and "fused with op" in net.explain()
    return net


def check(net, x, given, t, divergence=False, tolerance=TOLERANCE["fp32"]):
    """The mean over distributions of the cross-entropy between the dense targets t and softmax(x)."""
    log_p, count = log_softmax(x), x.size // x.shape[1]
    with np.errstate(all="ignore"):
        terms = np.where(t > 0, t * ((np.log(t, dtype=float) if divergence else 0) - log_p), 0)
    assert_close(net.forward(x=x, t=given)["loss"], terms.sum() / count, tolerance, "loss", scale=1)
    expected = (np.exp(log_p) * t.sum(1, keepdims=True, dtype=float) - t) / count
    assert_close(net.backward()["x"], expected, tolerance, "gradient", scale=t.max() / count)


def soft_targets(shape):
    t = np.maximum(noise(*shape, seed=5), 0)
    t[:, -1] += 0.5
    return t / t.sum(1, keepdims=True)


@on_fast_engines
@pytest.mark.parametrize("shape", REGIME_SHAPES, ids=str)
def test_edges_between_regimes(engine, shape):
    x, labels, t = noise(*shape) * 2, labels_for(shape), soft_targets(shape)
    hot = one_hot(labels, shape[1])
    check(loss_net("SoftmaxWithLoss", x, labels, engine), x, labels, hot)
    smoothed = loss_net("SoftmaxWithLoss", x, labels, engine, "loss_param { label_smoothing: 0.25 }")
    check(smoothed, x, labels, 0.75 * hot + 0.25 / shape[1])
    check(fused_net("KLDivLoss", x, t, engine), x, t, t, divergence=True)


@pytest.mark.parametrize("shape", AWKWARD, ids=str)
@pytest.mark.parametrize("precision", ["fp64", "bf16", "fp16"])
def test_other_types_in_each_regime(gpu, precision, shape):
    x, labels, t = noise(*shape), labels_for(shape), np.round(np.abs(noise(*shape, seed=4)) * 16) / 64
    net = loss_net("SoftmaxWithLoss", x, labels, "FUSED", precision=precision)
    check(net, x, labels, one_hot(labels, shape[1]), tolerance=TOLERANCE[precision])
    check(fused_net("KLDivLoss", x, t, "FUSED", precision=precision), x, t, t, True, TOLERANCE[precision])


@on_each_engine
@pytest.mark.parametrize("shape", AWKWARD, ids=str)
def test_masks_offsets_and_confident_mistakes(engine, shape):
    labels = labels_for(shape)
    hot = one_hot(labels, shape[1])
    net = loss_net("SoftmaxWithLoss", hot, labels, engine)
    masked = np.where(
        hot | (np.arange(shape[1]).reshape(-1, *[1] * (len(shape) - 2)) > shape[1] - 3), noise(*shape), -np.inf
    )
    for x in masked, noise(*shape) * 2 - np.float32(1e7), noise(*shape) - np.float32(500) * hot:
        check(net, x.astype(np.float32), labels, hot)
    assert net.blobs["loss"].data > 490


@on_each_engine
@pytest.mark.parametrize("shape", AWKWARD, ids=str)
def test_nan_shows_in_the_loss_unless_its_label_is_ignored(engine, shape):
    x, labels = noise(*shape), np.ones_like(labels_for(shape))
    x[1, 3] = np.nan
    net = loss_net("SoftmaxWithLoss", x, labels, engine, "loss_param { ignore_label: -1 }")
    assert np.isnan(net.forward(x=x, t=labels)["loss"])
    labels[1] = -1
    assert_close(net.forward(x=x, t=labels)["loss"], -np.delete(log_softmax(x)[:, 1], 1, axis=0).mean())
    assert not net.backward()["x"][1].any()


@on_each_engine
@pytest.mark.parametrize("shape", AWKWARD, ids=str)
def test_divergence_skips_zero_targets_even_at_minus_infinity(engine, shape):
    t = soft_targets(shape)
    x = np.where(t > 0, noise(*shape), -np.inf).astype(np.float32)
    log_p, count, used = log_softmax(x).astype(np.float32), x.size // shape[1], t > 0
    net = loss_net("KLDivLoss", x, t, engine)
    log_ratio = np.log(t[used], dtype=float) - log_p[used]
    assert_close(net.forward(x=log_p, t=t)["loss"], (t[used] * log_ratio).sum() / count, scale=1)
    gradients = net.backward()
    assert_close(gradients["x"], -t / count)
    assert_close(gradients["t"][used], (log_ratio + 1) / count)
    assert not gradients["t"][~used].any()
    if engine in ("FUSED", "NUMBA"):
        check(fused_net("KLDivLoss", x, t, engine), x, t, t, divergence=True)


@on_each_engine
@pytest.mark.parametrize("kind", ["SoftmaxWithLoss", "NLLLoss", "InnerProductSoftmaxLoss"])
@pytest.mark.parametrize(
    ("label", "shown"), [(70, "70"), (-1, "-1"), (2.5, "2.5"), (np.nan, "nan"), (1e30, "1.0+2e\\+30")]
)
def test_a_bad_label_names_the_layer_and_the_value(engine, kind, label, shown):
    x, labels = noise(3, 70), np.float32([0, label, 69])
    net = loss_net(kind, x, labels, engine, "inner_product_param { num_output: 70 }")
    with pytest.raises(caffelite.DataError, match=rf"layer 'op' \({kind}\): label {shown} is not"):
        net.forward(x=x, t=labels)
    assert np.isfinite(net.forward(x=x, t=np.float32([0, 1, 69]))["loss"])


def test_a_row_of_four_million_is_within_1e_5(engine):
    x = np.random.default_rng(0).standard_normal(4_000_000, np.float32)
    net = build(inputs(x=x.shape), layer("op", "LogSoftmax", "x", "y"))
    net.set_engine("op", engine)
    assert np.abs(net.forward(x=x)["y"] - log_softmax(x, 0)).max() < 1e-5


@on_fast_engines
@pytest.mark.parametrize("kind", ["NLLLoss", "KLDivLoss"])
@pytest.mark.parametrize("top", ["log_p", "fc"], ids=["apart", "in-place"])
def test_fusion_changes_no_result_even_if_an_engine_is_set_between_passes(engine, kind, top):
    given = {"x": noise(5, 4), "t": labels_for((5, 7)) if kind == "NLLLoss" else np.abs(noise(5, 7)) + 0.1}
    layers = (
        inputs(x=(5, 4), t=given["t"].shape),
        dense("fc", "x", 7),
        layer("log", "Softmax", "fc", top, "softmax_param { algorithm: ACCURATE algorithm_train: LOG }"),
        layer("op", kind, f"{top} t", "loss"),
    )
    nets = []
    for keep in [], None:
        caffelite.set_random_seed(0)
        nets.append(build(*layers, keep=keep, precision="fp64"))
    net, twin = nets[0], on_numpy(nets[1])
    loss, gradients = twin.forward(**given)["loss"], twin.backward()
    for forward, backward in ("DEFAULT", "DEFAULT"), ("DEFAULT", "NUMPY"), ("NUMPY", "DEFAULT"):
        net.set_engine("log", forward)
        assert ("fused" in net.explain()) == (forward == "DEFAULT")
        assert_close(net.forward(**given)["loss"], loss, 1e-12)
        net.set_engine("log", backward)
        for name, gradient in net.backward().items():
            assert_close(gradient, gradients[name], 1e-12, name)
    assert caffelite.check_gradients(net) < 1e-6


@pytest.mark.parametrize("shape", [(3, 40001), (2, 2100, 9), (2, 231, 301)], ids=str)
def test_a_gradient_never_uses_the_statistics_of_an_earlier_pass(gpu, shape):
    labels = labels_for(shape)
    net = loss_net("SoftmaxWithLoss", noise(*shape), labels, "FUSED")
    for seed, engine in enumerate(["FUSED", "NUMPY", "FUSED", "NUMBA", "FUSED"]):
        x = noise(*shape, seed=seed) + seed
        net.set_engine("op", engine)
        net.forward(x=x, t=labels)
        net.set_engine("op", "FUSED")
        assert_close(net.backward()["x"], (np.exp(log_softmax(x)) - one_hot(labels, shape[1])) / labels.size)


def output_layer(rows, classes, **options):
    fillers = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" }'
    settings = (
        f"inner_product_param {{ num_output: {classes} {fillers} }} loss_param {{ ignore_label: 3 }} loss_weight: 2"
    )
    return build(
        inputs(x=(rows, 24), t=(rows,)), layer("fc", "InnerProductSoftmaxLoss", "x t", "loss", settings), **options
    )


@pytest.fixture
def small_chunks(monkeypatch):
    for module in "layers.inner_product_softmax_loss", "engines.numba.projected_loss", "engines.fused.projected_loss":
        monkeypatch.setattr(f"caffelite.{module}.MOST_LOGITS", 1)


@on_each_engine
@pytest.mark.parametrize("classes", [11, 20001])
def test_chunked_output_layer_equals_inner_product_and_softmax_with_loss(engine, classes, small_chunks, tmp_path):
    net = output_layer(150, classes)
    net.set_engine("fc", engine)
    net.save(tmp_path / "lm.caffemodel")
    loss = layer("loss", "SoftmaxWithLoss", "fc t", "loss", "loss_param { ignore_label: 3 } loss_weight: 2")
    layers = inputs(x=(150, 24), t=(150,)), dense("fc", "x", classes), loss
    twin = on_numpy(build(*layers, precision="fp64", weights=tmp_path / "lm.caffemodel"))
    for rows in 150, 150, 150, 70:
        given = {"x": noise(rows, 24), "t": labels_for((rows, classes))}
        for each in net, twin:
            each.blobs["x"].reshape(rows, 24)
            each.blobs["t"].reshape(rows)
        assert_close(net.forward(**given)["loss"], twin.forward(**given)["loss"])
        assert_close(net.backward()["x"], twin.backward()["x"], 2e-5)
    for ours, expected in zip(net.params["fc"], twin.params["fc"]):
        assert_close(ours.diff, expected.diff)


def test_a_smaller_last_batch_allocates_nothing_on_the_gpu(gpu, small_chunks):
    net, pool = output_layer(256, 40000), cuda.cupy().get_default_memory_pool()

    def step(rows):
        net.blobs["x"].reshape(rows, 24)
        net.blobs["t"].reshape(rows)
        net.forward(x=noise(rows, 24), t=np.zeros(rows))
        net.backward()

    step(256)
    gc.collect()
    before = pool.used_bytes()
    for rows in 200, 65, 1:
        step(rows)
    assert pool.used_bytes() == before


def test_on_the_cpu_neither_whole_logits_nor_a_smaller_batch_take_memory(small_chunks):
    rows, classes = 2048, 8000
    output_layer(2, 70).forward()  # compiles
    tracemalloc.start()
    try:
        net, peaks = output_layer(rows, classes), []
        for batch in rows, 1000:
            net.blobs["x"].reshape(batch, 24)
            net.blobs["t"].reshape(batch)
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            net.forward()
            net.backward()
            peaks.append(tracemalloc.get_traced_memory()[1] - before)
    finally:
        tracemalloc.stop()
    assert peaks[0] < rows * classes * 4 / 8 and peaks[1] < 64 * classes * 4 / 4
