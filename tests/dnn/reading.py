import pytest

import caffelite

from ..nets import noise


def saved(text, folder, like=None):
    """The paths of the prototxt and of weights, which are those of the net `like` if that is given."""
    net = caffelite.Net.from_string(like or text)
    for blob in net.params.get("norm", ()):
        blob.data[...] = 1.5 + noise(*blob.shape) / 4
    (folder / "net.prototxt").write_text(text)
    net.save(folder / "net.caffemodel")
    return str(folder / "net.prototxt"), str(folder / "net.caffemodel")


def opencv(*files):
    cv2 = pytest.importorskip("cv2")
    if not hasattr(cv2.dnn, "readNetFromCaffe"):
        pytest.skip("needs OpenCV 4")
    net = cv2.dnn.readNetFromCaffe(*files)
    net.enableFusion(False)
    return net


def outputs(net, **arrays):
    """Of every layer."""
    for name, array in arrays.items():
        net.setInput(array, name)
    return net.forward(net.getLayerNames())
