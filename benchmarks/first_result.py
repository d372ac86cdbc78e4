"""Seconds from the start of a process to ResNet-50's first result on the GPU, with empty caches and with full ones."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import race_nets

import caffelite

MODEL = race_nets.MODELS / "resnet50" / "deploy.prototxt"
PROGRAM = """
import sys, caffelite
caffelite.set_mode_gpu()
net = caffelite.Net(sys.argv[1], caffelite.TEST, weights=sys.argv[2], precision=sys.argv[3])
net.blobs["data"].data[...] = 1
assert abs(net.forward()["prob"][0].sum() - 1) < 0.02
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "resnet50.caffemodel")
        caffelite.Net(MODEL, caffelite.TEST).save(weights)
        for precision in sys.argv[1:] or ("bf16", "fp32"):
            caches = ("CAFFELITE_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
            environment = os.environ | {name: f"{folder}/{precision}/{name}" for name in caches}
            for state in "cold", "warm":
                start = time.perf_counter()
                subprocess.run([sys.executable, "-c", PROGRAM, MODEL, weights, precision], env=environment, check=True)
                print(f"{precision} {state}: {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
