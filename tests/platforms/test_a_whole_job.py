"""From pictures to a resumed run, on the default engine. It needs few kernels, since an emulator compiles slowly."""

import os

import numpy as np

import caffelite
from caffelite.cli import main

from ..data.sets import feed, pictures, write_list
from ..nets import assert_close, conv, dense, layer
from ..solvers.runs import saved, write_net, write_solver


def test_converting_training_and_resuming():
    os.mkdir("données")
    os.chdir("données")
    write_list(pictures(12))
    assert main(["convert_imageset", "", "list.txt", "db"]) == main(["compute_image_mean", "db", "mean"]) == 0
    source = feed("Data", 6, transform='scale: 0.004 mirror: true mean_file: "mean"')
    write_net(source, conv("c", "x", 4), dense("fc", "c", 12), layer("loss", "SoftmaxWithLoss", "fc label", "loss"))
    assert {caffelite.Net("net.prototxt").engines[name] for name in ("c", "fc", "loss")} == {"NUMBA"}
    for extension, more in ("", ""), (".h5", "snapshot_format: HDF5"):
        train = ["train", "-solver", write_solver(more, max_iter=6, snapshot=3, momentum=0.9)]
        found = []
        for flags in [], ["-snapshot", f"s_iter_3.solverstate{extension}"], ["-engine", "NUMPY"]:
            assert main([*train, *flags]) == 0
            found.append(saved(f"s_iter_6.caffemodel{extension}"))
            os.remove(f"s_iter_6.caffemodel{extension}")
        assert np.array_equal(found[0], found[1])
        assert_close(found[0], found[2], 2e-5)
