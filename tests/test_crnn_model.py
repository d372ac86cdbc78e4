"""The CRNN's documented steps, on items that are easy to tell apart."""

import gzip
import runpy
import shutil
import sys

import numpy as np

import caffelite

from .nets import ROOT


def test_it_learns_to_read_strips_of_any_width(mode, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "models/crnn", tmp_path / "models/crnn", ignore=shutil.ignore_patterns("snapshot_*"))
    monkeypatch.chdir(tmp_path)
    items, classes = np.zeros((3, 28, 28), np.uint8), np.arange(900, dtype=np.uint8) % 3
    for at, item in enumerate(items):
        item[9 * at : 9 * at + 9, 8:20] = 255
    for part in "train", "t10k":
        for name, content in (
            ("images-idx3", bytes(16) + items[classes].tobytes()),
            ("labels-idx1", bytes(8) + classes.tobytes()),
        ):
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    monkeypatch.setattr(sys, "argv", ["make_strips.py", ".", "data/strips"])
    runpy.run_path("models/crnn/make_strips.py", run_name="__main__")

    net = caffelite.Net("models/crnn/train_test.prototxt", caffelite.TRAIN)
    solver = caffelite.SGD(net, 0.02, momentum=0.9)
    for _ in range(100):
        solver.step()
    reader = caffelite.Net("models/crnn/deploy.prototxt", caffelite.TEST)
    reader.share_with(net)
    reader.blobs["data"].reshape(1, 1, 28, 160)
    found = reader.forward(data=np.pad(np.hstack(items[[2, 0, 0, 1]]), [(0, 0), (24, 24)])[None, None])["items"]
    assert found.ravel().tolist() == [3, 1, 1, 2] + [-1] * 16
