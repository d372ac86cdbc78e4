"""Kernels that start early in a CUDA graph."""

import re

import numpy as np

import caffelite
from caffelite.devices.head_starts import with_waits
from caffelite.devices.launch import source_of

from ..nets import ROOT, build, conv, inputs, layer, noise


def test_every_kernel_waits_once():
    for path in ROOT.glob("caffelite/**/*.cu"):
        for body in re.findall(r"__global__.*?(?=\n}|__global__|\Z)", with_waits(source_of(path)), re.DOTALL):
            assert body.count("await_earlier_kernels()") == 1, f"{path.name}: {body[:80]}"


def test_replays_give_the_bits_of_kernels_that_run_one_by_one(gpu):
    """Each pass has a new input, so a kernel that read too early would find the last pass's values."""
    layers, last = [inputs(x=(1, 64, 14, 14))], "x"
    for at in range(12):
        layers += [conv(f"a{at}", last, 64, "engine: CAFFE"), layer(f"b{at}", "TanH", last, f"b{at}")]
        layers.append(layer(f"sum{at}", "Eltwise", f"a{at} b{at}", last := f"sum{at}"))

    def net():
        caffelite.set_random_seed(0)
        return build(*layers, phase=caffelite.TEST, force_backward=False, precision="bf16", deterministic=True, keep=())

    pictures = [noise(1, 64, 14, 14, seed=seed) for seed in range(3)]
    wanted, replayed = [net().forward(x=x)[last].copy() for x in pictures], net()
    for turn in range(60):
        np.testing.assert_array_equal(replayed.forward(x=pictures[turn % 3])[last], wanted[turn % 3])
