"""AlexNet's training speed when it is fed from an LMDB of raw or JPEG 3x256x256 images, against a fixed Input.

    python benchmarks/data.py [--precision bf16] [--batch 128] [--cpu]

The databases are made in a temporary folder, so they are read from the page cache. Each figure is the median of
several runs of steps, by the wall clock, with the feeds taking turns.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from google.protobuf import text_format

import caffelite
from caffelite.data.images import decode_image, encode_image
from caffelite.data.records import encoded_record_of, record_of
from caffelite.data.resize import resize
from caffelite.data.writing import new_database
from caffelite.proto import caffe_pb2

MODEL = Path(__file__).parent.parent / "models/alexnet/train_val.prototxt"
SIZE, CROP, CLASSES = 256, 227, 1000
DISTINCT = 64


def pictures():
    """Detail at every scale, so that the JPEGs are about as large as photographs'."""
    random = np.random.default_rng(0)
    for _ in range(DISTINCT):
        octaves = [resize(random.integers(0, 256, (3, n, n), np.uint8), SIZE, SIZE) for n in (4, 16, 64, SIZE)]
        yield np.average(octaves, axis=0, weights=(8, 4, 2, 1)).astype(np.uint8)


def write_database(path, contents, make_record, count):
    with new_database(str(path), "lmdb") as database:
        for number in range(count):
            database.put(f"{number:08d}", make_record(contents[number % DISTINCT], number % CLASSES))


def alexnet(source, options):
    """With no source, an Input layer takes the Data layer's place."""
    model = text_format.Parse(MODEL.read_text(), caffe_pb2.NetParameter())
    feed = model.layer[0]
    feed.data_param.source, feed.data_param.batch_size = str(source), options.batch
    if source is None:
        feed.type = "Input"
        feed.input_param.shape.add(dim=[options.batch, 3, CROP, CROP])
        feed.input_param.shape.add(dim=[options.batch])
    return caffelite.Net.from_string(str(model), caffelite.TRAIN, precision=options.precision)


def check(net, images, steps, options):
    """The last batch has the labels that are due, and its first image is a window of the right record."""
    numbers = ((steps - 1) * options.batch + np.arange(options.batch)) % options.images
    np.testing.assert_array_equal(net.blobs["label"].data, numbers % CLASSES)
    got = net.blobs["data"].data[0] + np.reshape(net.layers[0].layer_param.transform_param.mean_value, (3, 1, 1))
    windows = np.lib.stride_tricks.sliding_window_view(images[numbers[0] % DISTINCT], got.shape)[0]
    assert any(np.array_equal(window, view) for row in windows for window in row for view in (got, got[..., ::-1]))


def seconds_per_step(step, steps):
    caffelite.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    caffelite.synchronize()
    return (time.perf_counter() - start) / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--images", type=int, default=4096, help="records in each database")
    parser.add_argument("--steps", type=int, default=100, help="in each run; far more than are prefetched")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    if not options.cpu:
        caffelite.set_mode_gpu()

    raw = list(pictures())
    files = [encode_image(image, "jpg") for image in raw]
    expected = {"raw": raw, "JPEG": [decode_image(file, "colour") for file in files]}
    with tempfile.TemporaryDirectory() as folder:
        write_database(Path(folder, "raw"), raw, record_of, options.images)
        write_database(Path(folder, "JPEG"), files, encoded_record_of, options.images)
        nets = {"Input": alexnet(None, options)} | {name: alexnet(Path(folder, name), options) for name in expected}
        nets["Input"].blobs["data"].data[...] = raw[0][:, :CROP, :CROP] - 115.0
        solvers = {name: caffelite.SGD(net, 1e-4, 0.9, 5e-4) for name, net in nets.items()}
        times = {name: [] for name in nets}
        for _ in range(options.runs + 1):  # the first run warms up
            for name, solver in solvers.items():
                times[name].append(seconds_per_step(solver.step, options.steps))
        for name, images in expected.items():
            check(nets[name], images, (options.runs + 1) * options.steps, options)
        assert all(np.isfinite(solver.loss) for solver in solvers.values())
        alone = {
            name: seconds_per_step(lambda net=nets[name]: net.forward_pass(end="data"), options.steps)
            for name in expected
        }

    medians = {name: statistics.median(each[1:]) for name, each in times.items()}
    print(f"batch {options.batch}, {options.precision}, JPEGs of {np.mean([len(file) for file in files]) / 1e3:.0f} kB")
    print("feed\tms a step\timages/s\tshare of Input\timages/s of the Data layer alone")
    for name, seconds in medians.items():
        row = f"{name}\t{seconds * 1e3:.2f}\t{options.batch / seconds:.0f}\t{medians['Input'] / seconds:.0%}"
        print(row + (f"\t{options.batch / alone[name]:.0f}" if name in alone else ""))


if __name__ == "__main__":
    main()
