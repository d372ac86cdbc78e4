"""The GPU's path as far as the host sees it. CPU tensors stand in for CUDA's."""

import contextlib

import numpy as np
import pytest

from caffelite.devices import cuda

from .test_module import BLOCK, DROPOUT, HEAD, LOSS, Module, build, torch


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_steady_training_replays_copies_nothing_and_sees_each_update(dry_gpu, monkeypatch, precision):
    from caffelite.torch import _module, _runner, _weights

    def view_owned_by(lease, array):
        lease.__array_interface__ = array.__array_interface__
        return np.asarray(lease)

    monkeypatch.setattr(cuda, "view_owned_by", view_owned_by)
    for module in _runner, _weights:
        monkeypatch.setattr(module, "is_gpu", lambda device: True)
    monkeypatch.setattr(_module, "on_stream", contextlib.nullcontext)
    net = build(*BLOCK, DROPOUT, HEAD, LOSS, precision=precision)
    net.plan.own_gpu_mode = False
    module, x, labels = Module(net, ["c", "loss"]), torch.ones(4, 3, 6, 6, requires_grad=True), torch.zeros(4)
    optimiser, weights = torch.optim.SGD(module.parameters(), 0.1), net.graph.nodes[1].params[0].data
    for _ in range(4):
        counts, version = dry_gpu.counts.copy(), weights.version
        sum(each.sum() for _ in range(2) for each in module(x, labels)).backward()
        optimiser.step()
    assert set(dry_gpu.counts - counts) == {"replays"} and weights.version > version
    assert weights.current[0] == weights.plain(gpu=True)
