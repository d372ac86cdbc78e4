"""A net from a NetSpec, with its weights straight from an archive."""

import tempfile
import zipfile

import numpy as np

import caffelite
from caffelite import layers

spec = caffelite.NetSpec()
spec.data = layers.Input(shape={"dim": [2, 8]})
spec.scores = layers.InnerProduct(spec.data, num_output=3, weight_filler={"type": "xavier"})
first = caffelite.Net(spec, caffelite.TEST)

with tempfile.TemporaryDirectory() as folder:
    first.save(f"{folder}/net.caffemodel")
    with zipfile.ZipFile(f"{folder}/model.zip", "w") as archive:
        archive.write(f"{folder}/net.caffemodel", "net.caffemodel")
    with zipfile.ZipFile(f"{folder}/model.zip") as archive, archive.open("net.caffemodel") as file:
        net = caffelite.Net(spec.to_proto(), caffelite.TEST, weights=file)  # or weights=file.read()

print("Same weights:", np.array_equal(net.params["scores"][0], first.params["scores"][0]))
net.forward(data=np.ones((2, 8)))
print("Scores:", np.asarray(net.blobs["scores"])[0])
print("Loss layers:", *(name for name in dir(layers) if name.endswith("Loss")))
