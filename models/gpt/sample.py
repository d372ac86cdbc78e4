"""Continue a prompt with weights that solver.prototxt has trained."""

import argparse
import sys
from pathlib import Path

import numpy as np

import caffelite as caffe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=200, help="how many bytes to draw (default: 200)")
    options = parser.parse_args()
    if not (tokens := list(options.prompt.encode())):
        parser.error("the prompt is empty")
    try:
        net = caffe.Net(Path(__file__).with_name("deploy.prototxt"), weights=options.weights)
    except (OSError, caffe.CaffeliteError) as error:
        parser.error(str(error))
    steps, random = net.blobs["tokens"].shape[1], np.random.default_rng()
    for _ in range(options.tokens):
        window = tokens[-steps:]
        net.blobs["tokens"].data[0, : len(window)] = window  # no step sees what lies after it
        scores = net.forward()["scores"][0, len(window) - 1]
        tokens.append(int((scores + random.gumbel(size=len(scores))).argmax()))  # a draw from their softmax
    sys.stdout.reconfigure(errors="backslashreplace")  # on Windows, a pipe takes only one code page
    print(bytes(tokens).decode(errors="replace"))


if __name__ == "__main__":
    main()
