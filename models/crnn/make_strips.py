"""Paste Fashion-MNIST's items, or MNIST's digits, side by side into strips for the CRNN to read.

python models/crnn/make_strips.py /usr/share/datasets/fashion-mnist data/strips
"""

import argparse
import gzip
from pathlib import Path

import h5py
import numpy as np

SIDE, WIDTH, FEWEST, MOST = 28, 144, 2, 4


def read(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(len(labels), SIDE, SIDE), labels


def strips(images: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each item is used once, with gaps of any width. Labels count from 1, because 0 is the blank that pads them."""
    random = np.random.default_rng(0)
    ends = random.integers(FEWEST, MOST + 1, len(images)).cumsum()
    groups = np.split(random.permutation(len(images)), ends[ends <= len(images)])[:-1]
    data, labels = np.zeros((len(groups), 1, SIDE, WIDTH), np.uint8), np.zeros((len(groups), MOST), np.uint8)
    for strip, row, items in zip(data, labels, groups):
        row[: len(items)] = classes[items] + 1
        gaps = np.sort(random.integers(WIDTH - SIDE * len(items) + 1, size=len(items)))
        for item, left in zip(items, gaps + SIDE * np.arange(len(items))):
            strip[0, :, left : left + SIDE] = images[item]
    return data, labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="the folder of the four .gz files")
    parser.add_argument("target", type=Path, help="the folder for the HDF5 files and their lists")
    arguments = parser.parse_args()
    for name, part in ("train", "train"), ("test", "t10k"):
        try:
            data, labels = strips(*read(arguments.source, part))
            arguments.target.mkdir(parents=True, exist_ok=True)
        except (OSError, EOFError, ValueError) as error:
            parser.error(f"cannot make strips of the {part} files in {arguments.source}: {error}")
        with h5py.File(path := arguments.target / f"{name}.h5", "w") as file:
            file["data"], file["label"] = data, labels
        path.with_suffix(".txt").write_text(f"{path}\n", encoding="utf-8")
        print(f"{path}: {len(data)} strips")


if __name__ == "__main__":
    main()
