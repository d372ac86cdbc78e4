import numpy as np
import pytest
from PIL import Image

import caffelite
from caffelite import DataError, ModelError, io

from ..nets import assert_close, dense, inputs, layer, noise

SETTINGS = {"mean": np.array([10.0, 20, 30]), "raw_scale": 255, "input_scale": 0.01, "channel_swap": (2, 1, 0)}
PIXELS = np.random.default_rng(0).integers(0, 256, (20, 24, 3), np.uint8)


@pytest.fixture
def model(tmp_path):
    files = tmp_path / "deploy.prototxt", tmp_path / "weights.caffemodel"
    files[0].write_text(inputs(data=(4, 3, 8, 8)) + dense("scores", "data", 5))
    caffelite.Net(files[0], caffelite.TEST).save(files[1])
    return files


def scores_of(net, crops):
    prepared = ((np.asarray(crops)[..., ::-1] * 255.0 - SETTINGS["mean"]) * 0.01).transpose(0, 3, 1, 2)
    weights, bias = (blob.data for blob in net.params["scores"])
    return prepared.reshape(len(prepared), -1) @ weights.T + bias


def test_classifier(model, mode):
    net = caffelite.Classifier(*model, image_dims=np.array([11, 12]), **SETTINGS)
    images = noise(3, 11, 12, 3)
    assert_close(net.predict(images, oversample=False), scores_of(net, images[:, 1:9, 2:10]), 1e-5)
    assert_close(
        net.predict(list(images)), scores_of(net, io.oversample(images, (8, 8))).reshape(3, 10, 5).mean(1), 1e-5
    )
    assert_close(images, noise(3, 11, 12, 3), 0)
    assert net.predict([]).shape == (0, 5)


def test_classifier_resizes_to_its_input_by_default(model):
    net, image = caffelite.Classifier(*model, **SETTINGS), PIXELS / 255
    assert_close(net.predict([image], False), scores_of(net, [io.resize_image(image, (8, 8))]), 1e-5)


def test_classifier_refuses_what_does_not_fit(model):
    with pytest.raises(DataError, match=r"takes items of shape \(3, 8, 8\), not \(4, 8, 8\)"):
        caffelite.Classifier(*model).predict([noise(8, 8, 4)])
    with pytest.raises(DataError, match="a crop of 8 x 8 does not fit"):
        caffelite.Classifier(*model, image_dims=(4, 4)).predict([PIXELS])
    model[0].write_text(
        layer("data", "Parameter", "", "data", "parameter_param { shape { dim: [4, 192] } }")
        + dense("scores", "data", 5)
    )
    with pytest.raises(ModelError, match="has no Input layer"):
        caffelite.Classifier(*model)


def test_detector(model, tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "image.png")
    net = caffelite.Detector(*model, **SETTINGS)
    windows = [(y, 2 * y, y + 8, 2 * y + 8) for y in range(5)]
    found = net.detect_windows(zip([path], [windows]))
    assert [(each["filename"], each["window"]) for each in found] == [(path, window) for window in windows]
    want = scores_of(net, [PIXELS[y0:y1, x0:x1] / 255 for y0, x0, y1, x1 in windows])
    assert_close([each["prediction"] for each in found], want, 1e-5)
    for window in [(30, 30, 40, 40), (5, 5, 1, 9), (1, 2, 3)]:
        with pytest.raises(DataError, match=r"image\.png: the window"):
            net.detect_windows([(path, [window])])


def test_context_outside_the_image_is_the_mean(model):
    net = caffelite.Detector(*model, context_pad=2, **SETTINGS)
    crop = net.crop(np.ones((40, 40, 3), np.float32), np.array([0, 0, 15, 15]))
    want = np.broadcast_to(np.array([30, 20, 10]) / 255, (8, 8, 3)).copy()
    want[2:, 2:] = 1
    assert_close(crop, want)
    with pytest.raises(ModelError, match="context_pad is 4"):
        net.configure_crop(4)
