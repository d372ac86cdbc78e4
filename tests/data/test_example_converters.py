"""The converters for Caffe's CIFAR-10 and siamese examples."""

import os
from pathlib import Path

import numpy as np
import pytest

from caffelite.cli import main
from caffelite.proto import caffe_pb2

from .sets import pictures, read_database
from .test_converters import write_idx

FILES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]


def write_cifar():
    images = pictures(12, 3, 32, 32)
    for number, name in enumerate(FILES):
        Path(name).write_bytes(b"".join(bytes([at % 10]) + images[at].tobytes() for at in (2 * number, 2 * number + 1)))
    return images


def test_cifar(backend):
    images = write_cifar()
    assert main(["convert_cifar_data", ".", ".", backend]) == 0
    want = [
        caffe_pb2.Datum(channels=3, height=32, width=32, data=x.tobytes(), label=n % 10) for n, x in enumerate(images)
    ]
    assert read_database(f"cifar10_train_{backend}", backend) == {f"{at:05d}": want[at] for at in range(10)}
    assert read_database(f"cifar10_test_{backend}", backend) == {"00000": want[10], "00001": want[11]}


@pytest.mark.parametrize(
    ("content", "message"),
    [(bytes(3074), "is truncated"), (b"\x0b" + bytes(3072), "record 0 has the label 11")],
    ids=["cut", "label"],
)
def test_a_bad_cifar_file_leaves_no_database(content, message, capsys):
    write_cifar()
    Path("test_batch.bin").write_bytes(content)
    assert main(["convert_cifar_data", ".", ".", "lmdb"]) == 1
    assert f"test_batch.bin: {message}" in capsys.readouterr().err
    assert sorted(os.listdir()) == FILES


def test_siamese_pairs_are_labelled_1_if_alike(backend):
    write_idx("images", np.arange(60).repeat(6).reshape(60, 2, 3))
    write_idx("labels", np.arange(60) % 2)
    assert main(["convert_mnist_siamese_data", "images", "labels", "db", *["-backend=lmdb"] * (backend == "lmdb")]) == 0
    records = list(read_database(backend=backend).values())
    assert [(each.channels, each.height, each.width) for each in records] == [(2, 2, 3)] * 60
    assert [each.label for each in records] == [each.data[0] % 2 == each.data[6] % 2 for each in records]
    assert {each.label for each in records} == {0, 1}
