"""Cards and installs that lack something: cuDNN, clusters, bfloat16 or a working method."""

import types

import numpy as np
import pytest

import caffelite
from caffelite.devices import cuda, libraries
from caffelite.engines import Registry, tuning
from caffelite.engines.caffe import head

from ..nets import assert_close, build, conv, copy_params, dense, inputs, layer, log_softmax, noise, on_numpy

PASCAL = cuda.Chip("GTX 1080", (6, 1), 20, 8 << 30)


@pytest.fixture(autouse=True)
def asked_afresh():
    libraries._why_no_cudnn.cache_clear()
    yield
    libraries._why_no_cudnn.cache_clear()


def installed_cudnn(monkeypatch, version):
    dll = types.SimpleNamespace(cudnnGetVersion=lambda: version)
    monkeypatch.setattr(libraries, "cudnn", lambda: types.SimpleNamespace(dll=dll))


@pytest.mark.parametrize(("version", "reason"), [(91002, ""), (91900, "cuDNN 9.19.0 has dropped the GTX 1080")])
def test_a_card_that_cudnn_has_dropped_goes_on_without_it(monkeypatch, caplog, version, reason):
    installed_cudnn(monkeypatch, version)
    monkeypatch.setattr(cuda, "chosen_chip", lambda: PASCAL)
    assert [libraries.why_no_cudnn().partition(";")[0] for _ in range(2)] == [reason] * 2
    assert len(caplog.records) == bool(reason)


def test_cuda_13_on_a_card_that_it_has_dropped_names_the_other_extra(monkeypatch):
    runtime = types.SimpleNamespace(runtimeGetVersion=lambda: 13000)
    monkeypatch.setattr(cuda, "cupy", lambda: types.SimpleNamespace(cuda=types.SimpleNamespace(runtime=runtime)))
    monkeypatch.setattr(cuda, "describe", lambda _: PASCAL)
    with pytest.raises(caffelite.EngineError, match=r"CUDA 13 has dropped the GTX 1080.*cuda12"):
        caffelite.set_mode_gpu()


def test_two_cudnn_wheels_are_reported(monkeypatch, tmp_path):
    for major in 12, 13:
        (folder := tmp_path / f"nvidia_cudnn_cu{major}-9.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: nvidia-cudnn-cu{major}\nVersion: 9.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "both installed" in libraries.cudnn_clash()


def test_without_cudnn_a_net_trains_on_the_other_engines(gpu, monkeypatch, caplog):
    def missing():
        raise caffelite.EngineError("cuDNN 9 cannot be loaded")

    monkeypatch.setattr(libraries, "cudnn", missing)
    libraries._why_no_cudnn.cache_clear()
    caffelite.set_mode_gpu()
    layers = inputs(x=(2, 3, 9, 9)), conv("c", "x", 8, "engine: CUDNN"), layer("op", "Softmax", "c", "y")
    net, reference = build(*layers), on_numpy(build(*layers))
    copy_params(net, reference)
    for each in net, reference:
        each.forward(x=noise(2, 3, 9, 9))
        each.backward(y=noise(2, 8, 9, 9))
    assert_close(net.params["c"][0].diff, reference.params["c"][0].diff, 1e-5)
    assert (net.engines["c"], net.engines["op"]) == ("CAFFE", "FUSED") and len(caplog.records) == 1
    with pytest.raises(caffelite.EngineError, match="cannot be loaded"):
        net.set_engine("c", "CUDNN")


def test_bfloat16_on_an_older_card_gets_a_notice(dry_gpu, monkeypatch, caplog):
    monkeypatch.setattr(cuda, "chip", lambda: cuda.Chip("T4", (7, 5), 40, 16 << 30))
    build(inputs(x=(2, 8)), dense("fc", "x", 8), precision="bf16").explain()
    assert "no bfloat16 matrix units" in caplog.text
    with pytest.raises(head.Unsupported, match="bfloat16"):
        Registry.engines["CUDNN"].check(head.Setting(caffelite.devices.formats.BFLOAT16, False, False, False))


def test_an_engine_whose_methods_all_fail_is_refused(dry_gpu, monkeypatch):
    def fails(*_):
        raise caffelite.EngineError("status 15")

    monkeypatch.setattr(tuning, "SMALLEST_TIMED", 0)
    monkeypatch.setattr(tuning, "recall", lambda _: None)
    monkeypatch.setattr(tuning, "may_time", lambda *_: True)
    monkeypatch.setattr(tuning, "trial", fails)
    assert "plain maths" in build(inputs(x=(2, 8)), dense("fc", "x", 8)).explain()


@pytest.mark.parametrize("shape", [(2, 40000), (2, 1000, 40)])
def test_a_gpu_that_cannot_place_a_cluster_takes_another_traversal(dry_gpu, monkeypatch, shape):
    monkeypatch.setattr(libraries, "fits_cluster", lambda *_: False)
    build(inputs(x=shape), layer("op", "Softmax", "x", "y")).forward()
    assert dry_gpu.launched and not any(name.startswith("cluster") for name in dry_gpu.launched)


@pytest.mark.parametrize("shape", [(2, 40000), (2, 262144), (2, 1000, 40)])
def test_hopper_says_that_it_can_place_them(gpu, monkeypatch, shape):
    if cuda.chip().capability < (9, 0):
        pytest.skip("clusters need Hopper")
    answers, ask = [], libraries.fits_cluster
    monkeypatch.setattr(libraries, "fits_cluster", lambda *given: answers.append(ask(*given)) or answers[-1])
    net = build(inputs(x=shape), layer("op", "Softmax", "x", "y"))
    assert_close(net.forward(x=noise(*shape))["y"], np.exp(log_softmax(noise(*shape))))
    assert answers == [True]
