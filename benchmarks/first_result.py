"""Seconds from the start of a process to ResNet-50's first result, with empty caches and with full ones."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import caffelite

MODEL = Path(__file__).parent.parent / "models" / "resnet50" / "deploy.prototxt"
PROGRAM = """
import sys, caffelite
caffelite.set_mode_gpu() if sys.argv[4] == "cuda" else caffelite.set_mode_cpu()
net = caffelite.Net(sys.argv[1], caffelite.TEST, weights=sys.argv[2], precision=sys.argv[3])
net.blobs["data"].data[...] = 1
assert abs(net.forward()["prob"][0].sum() - 1) < 0.02
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=["bf16", "fp32"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "resnet50.caffemodel")
        caffelite.Net(MODEL, caffelite.TEST).save(weights)
        for precision in options.precisions:
            caches = ("CAFFELITE_CACHE_DIR", "NUMBA_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
            environment = os.environ | {name: f"{folder}/{precision}/{name}" for name in caches}
            command = [sys.executable, "-c", PROGRAM, MODEL, weights, precision, options.device]
            for state in "cold", "warm":
                start = time.perf_counter()
                subprocess.run(command, env=environment, check=True)
                print(f"{precision} {state}: {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
