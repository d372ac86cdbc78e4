"""An SSD's training speed with its own augmentation, from JPEGs of VOC's sizes, and MultiBoxLoss's share of a step.

    python benchmarks/ssd.py TRAIN.prototxt [--precision bf16] [--batch 32] [--cpu]

Only the data layer's source, batch size and label map are changed. The pictures are made in a temporary folder, so they
are read from the page cache. Speeds are medians of several runs of steps, by the wall clock. The loss's time is that of
its forward and backward passes run alone, without a CUDA graph, so it is an upper bound.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
from data import seconds_per_step
from google.protobuf import text_format

import caffelite
from caffelite.data.detection.objects import Box, annotated_record
from caffelite.data.images import encode_image
from caffelite.data.resize import resize
from caffelite.data.writing import new_database
from caffelite.proto import caffe_pb2

SIZES = (375, 500), (375, 500), (333, 500), (500, 375)
DISTINCT = 64


def scene(random, classes):
    """Detail at every scale, so that the JPEG is as large as a photograph's, and about 2.5 tinted objects as in VOC."""
    height, width = np.array(SIZES[random.integers(len(SIZES))]) - random.integers(0, 8, 2)
    octaves = [resize(random.integers(0, 256, (3, n, n), np.uint8), height, width) for n in (4, 16, 64, 400)]
    image, boxes = np.average(octaves, axis=0, weights=(8, 4, 2, 7)).astype(np.uint8), []
    for _ in range(random.geometric(0.4)):
        label, sides = int(random.integers(1, classes)), random.uniform(0.1, 0.8, 2)
        start = random.uniform(0, 1 - sides)
        left, top, right, bottom = (np.r_[start, start + sides] * (width, height, width, height)).astype(int)
        tint = np.random.default_rng(label).integers(0, 128, (3, 1, 1), np.uint8)
        image[:, top:bottom, left:right] = image[:, top:bottom, left:right] // 2 + tint
        boxes.append(Box(label, (left / width, top / height, right / width, bottom / height)))
    return image, encode_image(image, "jpg"), boxes


def write_database(path, count, classes):
    """Returns the mean size of a JPEG."""
    random = np.random.default_rng(0)
    scenes = [scene(random, classes) for _ in range(DISTINCT)]
    with new_database(str(path), "lmdb") as database:
        for number, at in enumerate(random.integers(0, DISTINCT, count)):
            image, file, boxes = scenes[at]
            database.put(f"{number:08d}", annotated_record(image, file, -1, boxes))
    return np.mean([len(file) for _, file, _ in scenes])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a training prototxt with AnnotatedData and MultiBoxLoss")
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--images", type=int, default=2000, help="records in the database")
    parser.add_argument("--steps", type=int, default=100, help="in each run; far more than are prefetched")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    if not options.cpu:
        caffelite.set_mode_gpu()
    caffelite.set_random_seed(0)

    model = text_format.Merge(options.model.read_text(), caffe_pb2.NetParameter())
    feed, loss = (next(each for each in model.layer if each.type == kind) for kind in ("AnnotatedData", "MultiBoxLoss"))
    with tempfile.TemporaryDirectory() as folder:
        size = write_database(Path(folder, "db"), options.images, loss.multibox_loss_param.num_classes)
        feed.data_param.source, feed.data_param.batch_size = str(Path(folder, "db")), options.batch
        feed.data_param.backend = feed.data_param.LMDB
        feed.annotated_data_param.ClearField("label_map_file")
        net = caffelite.Net.from_string(str(model), caffelite.TRAIN, precision=options.precision, keep=())
        solver = caffelite.SGD(net, 1e-4, 0.9, 5e-4)
        solver.step()
        first_loss = solver.loss
        times = [seconds_per_step(solver.step, options.steps) for _ in range(options.runs + 1)][1:]  # one warms up
        last_loss = solver.loss
        assert np.isfinite(last_loss)
        [row] = (row for row in net.profile(max(options.steps // 5, 1)).layers if row.name == loss.name)
        only_feed = caffelite.Net.from_string(f"layer {{ {feed} }}", caffelite.TRAIN, precision=options.precision)
        alone = [seconds_per_step(only_feed.forward_pass, options.steps) for _ in range(2)][1]

    step, loss_ms = statistics.median(times), row.forward_ms + row.backward_ms
    print(f"batch {options.batch}, {options.precision}, JPEGs of {size / 1e3:.0f} kB")
    print(f"training\t{options.batch / step:.0f} pictures/s\t{step * 1e3:.2f} ms a step")
    print(f"AnnotatedData alone\t{options.batch / alone:.0f} pictures/s")
    print(f"MultiBoxLoss ({row.engine})\t{loss_ms:.3f} ms\t{loss_ms / step / 1e3:.1%} of a step")
    print(f"the loss went from {first_loss:.2f} to {last_loss:.2f}")


if __name__ == "__main__":
    main()
