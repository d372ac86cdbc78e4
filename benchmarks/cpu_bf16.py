"""bf16 against float32 on the CPU, from a host array to a host array. The two take turns, and must agree."""

import argparse
import statistics
from pathlib import Path

import numpy as np
from cpu_races import timed
from zoo_model import ZooModel


def load(zoo, name, batch, precision):
    net, shape = ZooModel(zoo, name).net(precision=precision)
    (blob,), x = net.inputs, np.random.default_rng(0).standard_normal((batch, *shape), np.float32)
    net.blobs[blob].reshape(*x.shape)
    return net, lambda: net.forward(**{blob: x})[net.outputs[0]]


def milliseconds(run, repeats):
    return [1e3 * timed(run)() for _ in range(repeats)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=["resnet50", "vgg16_v1"])
    parser.add_argument("--zoo", type=Path, required=True, help="as for cpu_nets.py")
    parser.add_argument("--batch", type=int, default=32)
    options = parser.parse_args()
    for name in options.nets:
        (_, wide), (net, narrow) = (load(options.zoo, name, options.batch, each) for each in ("fp32", "bf16"))
        error = np.abs(narrow() - wide()).max() / np.abs(wide()).max()
        assert error < 0.1, error
        rounds = [[statistics.median(milliseconds(run, 3)) for run in (wide, narrow)] for _ in range(3)]
        slow, fast = map(statistics.median, zip(*rounds))
        used = next((each for each in ("AMX", "AVX512-BF16") if each in str(net.explain())), "float32")
        print(f"{name}: fp32 {slow:.1f} ms, bf16 {fast:.1f} ms on {used}, {slow / fast:.2f} times; error {error:.1e}")


if __name__ == "__main__":
    main()
