import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffelite
from caffelite import CaffeliteError

from ..nets import build, dense, layer
from .sets import feed, pictures, reader, take, write_database, write_list, write_mean


def windows_of(image, size):
    """By (top, left, mirrored)."""
    corners = ((y, x) for y in range(image.shape[1] - size + 1) for x in range(image.shape[2] - size + 1))
    return {(y, x, m): image[:, y : y + size, x : x + size][..., :: 1 - 2 * m] for y, x in corners for m in (0, 1)}


@pytest.mark.parametrize("precision", ["fp32", "fp64"])
def test_training_takes_every_window_and_the_mean_moves_with_it(mode, precision):
    image, mean = pictures(1)[0], pictures(1, seed=1)[0] / 4
    write_database([image])
    write_mean(mean)
    transform = 'crop_size: 5 mirror: true scale: 0.5 mean_file: "mean.binaryproto"'
    x, _ = take(reader("Data", 50, transform=transform, precision=precision), 3)
    possible = windows_of((image - mean) / 2, 5)
    found = [[key for key, window in possible.items() if np.array_equal(window, got)] for got in x]
    assert {key for (key,) in found} == set(possible)
    assert x.dtype.itemsize == int(precision[2:]) // 8


@pytest.mark.parametrize("means", [[], [9.0], [1.0, 20.0, 300.0]], ids=len)
def test_testing_takes_the_centre_of_images_of_any_size(mode, means):
    images = [pictures(1, 3, 6, 7)[0], pictures(1, 3, 9, 3)[0]]
    write_list(images)
    transform = "crop_size: 3" + "".join(f" mean_value: {mean}" for mean in means)
    x, _ = take(reader("ImageData", 2, transform=transform, phase=caffelite.TEST))
    assert_array_equal(x, np.array([images[0][:, 1:4, 2:5], images[1][:, 3:6]]) - np.reshape(means or 0, (-1, 1, 1)))


@pytest.mark.parametrize("precision", ["fp32", "fp64"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("transform", ["", "mirror: true", "crop_size: 33 mirror: true", "crop_size: 1"])
def test_the_kernel_gives_numpys_bits(gpu, transform, dtype, precision):
    write_database(pictures(7, 3, 40, 70).astype(dtype))
    write_mean(pictures(1, 3, 40, 70, seed=1)[0] / 7)
    for mean in 'mean_file: "mean.binaryproto"', "mean_value: [1.1, 2.2, 3.3]", "":
        found = []
        for engine in "CAFFE", "NUMPY":
            caffelite.set_random_seed(1)
            net = reader("Data", 5, transform=f"{transform} {mean} scale: 0.017", precision=precision)
            net.set_engine("feed", engine)
            found.append(take(net, 6)[0])
        assert_array_equal(*found)


def test_slots_are_not_reused_while_the_gpu_is_behind(gpu):
    import cupy

    write_database(np.arange(64, dtype=np.uint8).reshape(-1, 1, 1, 1) * np.ones((3, 128, 128), np.uint8))
    net, square, seen = reader("Data", 4, "prefetch: 2"), cupy.ones((4096, 4096), "float32"), []
    for _ in range(16):
        square @ square
        net.forward_pass()
        seen.append(net.blobs["x"].gpu_data.mean(axis=(1, 2, 3), dtype="float64"))
    assert_array_equal(cupy.concatenate(seen).get(), np.arange(64))


def test_a_gpu_step_costs_one_upload_and_no_download_or_new_plan(dry_gpu):
    write_database(pictures(4))
    layers = feed("Data", 2, transform="crop_size: 4"), dense("fc", "x", 4)
    solver = caffelite.SGD(build(*layers, layer("loss", "SoftmaxWithLoss", "fc label")), 0.1)
    for _ in range(6):
        solver.step()
    dry_gpu.counts.clear()
    solver.step()
    assert set(dry_gpu.counts) == {"uploads ahead", "replays"}
    assert dry_gpu.counts["uploads ahead"] == 1


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ("crop_size: 7", "is 6 high and 7 wide, too small for crop_size 7"),
        ("mean_value: [1, 2]", "has 3 channels, but there are 2 of mean_value"),
        ('mean_file: "mean.binaryproto"', r"\(3, 6, 7\), but the mean in mean.binaryproto has \(3, 4, 4\)"),
        ('mean_file: "mean.binaryproto" mean_value: 1', "not both"),
        ('mean_file: "gone"', "gone: cannot be read"),
        ("force_color: true force_gray: true", "not both"),
    ],
)
def test_settings_that_do_not_fit_are_refused_at_set_up(transform, message):
    write_database(pictures(1))
    write_mean(np.zeros((3, 4, 4)))
    with pytest.raises(CaffeliteError, match=f"'feed'.*{message}"):
        reader("Data", 1, transform=transform)


@pytest.mark.parametrize("batch", [0, 2**31])
def test_impossible_batch_sizes_are_refused(batch):
    with pytest.raises(caffelite.ModelError, match=f"batch_size.*{batch}"):
        reader("ImageData", batch)
