"""Train a teacher on generated spirals, then a small student on the teacher's softened outputs."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from tqdm import trange

import caffelite

HERE = Path(__file__).parent
ARMS = 5


def load_spirals(net: caffelite.Net, random: np.random.Generator) -> np.ndarray:
    count = net.blobs["points"].num
    labels, radius = random.integers(ARMS, size=count), random.uniform(0.3, 2, count)
    angle = 2 * np.pi * labels / ARMS + 2 * radius + random.normal(0, 0.2, count)
    net.blobs["points"].data[...] = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    if "label" in net.blobs:
        net.blobs["label"].data[...] = labels
    return labels


def train(net: caffelite.Net, name: str, rate: float, steps: int, random: np.random.Generator) -> None:
    sgd = caffelite.SGD(net, rate, momentum=0.9, weight_decay=1e-4)
    for step in trange(steps, desc=name, unit="step", ncols=79, disable=None):
        load_spirals(net, random)
        sgd.learning_rate = rate * (1 - step / steps)
        sgd.step()


def report(net: caffelite.Net, when: str) -> None:
    random, figures = np.random.default_rng(1), []
    for _ in range(20):
        labels = load_spirals(net, random)
        found = net.forward(["teacher", "student"])
        figures.append(
            [*((found[name].argmax(1) == labels).mean() for name in ("teacher", "student")), float(found["divergence"])]
        )
    teacher, student, divergence = np.mean(figures, axis=0)
    print(f"{when}: teacher {teacher:.1%}, student {student:.1%}, divergence {divergence:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    if parser.parse_args().gpu:
        caffelite.set_mode_gpu()
    caffelite.set_random_seed(0)
    random = np.random.default_rng(0)
    teacher = caffelite.Net(HERE / "teacher.prototxt", caffelite.TRAIN)
    train(teacher, "teacher", 0.05, 1000, random)
    # With `keep`, LogSoftmax and KLDivLoss run as one kernel.
    net = caffelite.Net(HERE / "train.prototxt", caffelite.TRAIN, keep=["teacher", "student"])
    with tempfile.TemporaryDirectory() as scratch:
        teacher.save(Path(scratch, "teacher.caffemodel"))
        net.copy_from(Path(scratch, "teacher.caffemodel"))
    report(net, "Before")
    train(net, "student", 0.01, 2000, random)
    report(net, "After")


if __name__ == "__main__":
    main()
