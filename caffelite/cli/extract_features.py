"""`caffelite extract_features`: save blobs of a net to databases, a Datum for each row."""

import argparse
import contextlib
import math
import os

from ..data.databases import BACKENDS
from ..data.records import record_of
from ..data.writing import new_database
from ..devices.mode import set_device, set_mode_cpu, set_mode_gpu
from ..errors import ModelError, logger
from ..net import TEST, Net
from .conversion import progress
from .flags import Parser


def configure(parser: Parser) -> None:
    parser.add_argument("weights", help="a .caffemodel")
    parser.add_argument("model", help="a prototxt with a data layer for the TEST phase")
    parser.add_argument("blobs", help="names, with commas between")
    parser.add_argument("databases", help="a folder to make for each blob, with commas between")
    parser.add_argument("batches", type=int, help="how many forward passes to run")
    parser.add_argument("backend", type=str.lower, choices=BACKENDS)
    parser.add_argument("mode", nargs="?", type=str.upper, choices=("CPU", "GPU"), default="CPU")
    parser.add_argument("device", nargs="?", type=int, default=0, help="the GPU's number (0)")


def run(options: argparse.Namespace) -> None:
    names, folders = options.blobs.split(","), options.databases.split(",")
    if not len(names) == len(folders) == len(set(map(os.path.abspath, folders))):
        raise ModelError(f"give each blob a database of its own; the blobs are {names} and the databases {folders}")
    if options.mode == "GPU":
        set_device(options.device)
    (set_mode_gpu if options.mode == "GPU" else set_mode_cpu)()
    net = Net(options.model, TEST, weights=options.weights)
    if net.inputs:
        raise ModelError(
            f"{options.model}: nothing would fill its inputs {net.inputs}; use a data layer in their place"
        )
    with contextlib.ExitStack() as stack:
        databases = [stack.enter_context(new_database(folder, options.backend)) for folder in folders]
        for _ in stack.enter_context(progress(range(options.batches), options.batches, " batches")):
            blobs = net.forward(blobs=names)
            for name, database in zip(names, databases):
                shape = (*blobs[name].shape, 1, 1, 1)
                for row in blobs[name].reshape(*shape[:3], math.prod(shape[3:])):
                    database.put(f"{database.count:010d}", record_of(row))
    for name, database in zip(names, databases):
        logger.info("Extracted features of %d query images for feature blob %s", database.count, name)
