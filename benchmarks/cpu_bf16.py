"""bf16 against float32 on the CPU, from a host array to a host array. The two take turns, and must agree."""

import argparse
import json
import runpy
import statistics
import time
from pathlib import Path

import numpy as np

import caffelite


def load(zoo, name, batch, precision):
    folder, recipe = zoo / "architectures" / name, runpy.run_path(str(zoo / "check.py"))["recipe"]
    case = json.loads((folder / "case.json").read_text())
    net = caffelite.Net(folder / "deploy.prototxt", caffelite.TEST, precision=precision)
    for layer, blobs in net.params.items():
        shapes = [tuple(blob.shape) for blob in blobs]
        for blob, value in zip(blobs, recipe(layer, net.layer_dict[layer].type, shapes, case["gains"].get(layer, 1))):
            blob.data[...] = value
    ((blob, spec),) = case["inputs"].items()
    x = np.random.default_rng(0).standard_normal((batch, *spec["shape"][1:]), np.float32)
    net.blobs[blob].reshape(*x.shape)
    return net, lambda: net.forward(**{blob: x})[net.outputs[0]]


def milliseconds(run, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(1e3 * (time.perf_counter() - start))
    return times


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
