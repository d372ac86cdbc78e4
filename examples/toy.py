"""A small trained model and some pictures, for the tutorial and for the examples when you give them no files.

python examples/toy.py FOLDER
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import caffelite as caffe

MEAN = 104, 117, 123  # like most published models, this one takes BGR from 0 to 255, less a mean
LETTERS = "AEHKX"
BODY = """name: "digits"
layer { name: "data" type: "Input" top: "data" input_param { shape { dim: 1 dim: 3 dim: 28 dim: 28 } } }
layer { name: "scale" type: "Power" bottom: "data" top: "scale" power_param { scale: 0.01 } }
layer { name: "conv" type: "Convolution" bottom: "scale" top: "conv"
        convolution_param { num_output: 16 kernel_size: 5 weight_filler { type: "xavier" } } }
layer { name: "relu1" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool" pooling_param { pool: MAX kernel_size: 4 stride: 4 } }
layer { name: "hidden" type: "InnerProduct" bottom: "pool" top: "hidden"
        inner_product_param { num_output: 64 weight_filler { type: "xavier" } } }
layer { name: "relu2" type: "ReLU" bottom: "hidden" top: "hidden" }
layer { name: "scores" type: "InnerProduct" bottom: "hidden" top: "scores" inner_product_param { num_output: 10 } }
"""
SOFTMAX = 'layer { name: "prob" type: "Softmax" bottom: "scores" top: "prob" }\n'
LOSS = """layer { name: "label" type: "Input" top: "label" input_param { shape { dim: 1 } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }"""


def picture(text, random):
    """Light characters on a dark ground, each somewhere in a square of 28 pixels."""
    image = Image.new("RGB", (28 * len(text), 28), tuple(random.integers(0, 90, 3)))
    for place, character in enumerate(text):
        centre, colour = random.uniform(11, 17, 2) + np.array([28 * place, 0]), tuple(random.integers(160, 256, 3))
        font = ImageFont.load_default(random.integers(18, 27))
        ImageDraw.Draw(image).text(tuple(centre), character, colour, font, anchor="mm")
    return image


def train_on_digits(random):
    caffe.set_random_seed(0)
    labels = random.integers(10, size=1000)
    pictures = np.array([picture(str(label), random) for label in labels])
    data = (pictures[..., ::-1] - np.float32(MEAN)).transpose(0, 3, 1, 2)
    net = caffe.Net.from_string((BODY + LOSS).replace("dim: 1 ", "dim: 32 "), caffe.TRAIN)
    sgd = caffe.SGD(net, learning_rate=0.02, momentum=0.9)
    for batch in random.integers(len(labels), size=(400, 32)):
        net.blobs["data"].data[...], net.blobs["label"].data[...] = data[batch], labels[batch]
        sgd.step()
    return net


def make(folder):
    """Write deploy.prototxt, digits.caffemodel, 7.png, 2719.png, and pictures of letters with letters.txt."""
    folder, random = Path(folder), np.random.default_rng(0)
    (folder / "letters").mkdir(parents=True, exist_ok=True)
    (folder / "deploy.prototxt").write_text(BODY + SOFTMAX)
    train_on_digits(random).save(folder / "digits.caffemodel")
    for text in "7", "2719":
        picture(text, random).save(folder / f"{text}.png")
    labels = {f"letters/{number}.png": number % len(LETTERS) for number in range(250)}
    for name, label in labels.items():
        picture(LETTERS[label], random).save(folder / name)
    (folder / "letters.txt").write_text("".join(f"{name} {label}\n" for name, label in labels.items()))


def parser(description, *files):
    """For an example that takes these files, or none."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in files:
        parser.add_argument(name, nargs="?", type=Path)
    parser.add_argument("--mean", nargs=3, type=float, default=MEAN, metavar=("B", "G", "R"))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the input once the mean is taken off")
    parser.add_argument("--gpu", action="store_true")
    return parser


def files(given, folder, *own):
    """The user's files, or else ours of these names, made in the folder."""
    if all(given):
        return given
    if any(given):
        raise SystemExit(f"give all {len(given)} files, or none")
    make(folder)
    return [Path(folder, name) for name in own]


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("folder")
    make(folder := arguments.parse_args().folder)
    print(f"Wrote a model of digits, and pictures, to {folder}")
