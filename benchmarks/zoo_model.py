"""One of a zoo's architectures. docs/performance-cpu.md says what a zoo must hold."""

import json
import runpy

import numpy as np

import caffelite


class ZooModel:
    def __init__(self, zoo, name):
        self._folder, self._check = zoo / "architectures" / name, runpy.run_path(str(zoo / "check.py"))
        self._case = json.loads((self._folder / "case.json").read_text())
        self.prototxt = self._folder / "deploy.prototxt"

    def weights(self, net):
        """Drawn arrays for each layer of the net."""
        recipe, gains = self._check["recipe"], self._case["gains"]
        return {
            layer: recipe(layer, net.layer_dict[layer].type, [blob.shape for blob in blobs], gains.get(layer, 1))
            for layer, blobs in net.params.items()
        }

    def inputs(self):
        """One picture, and any other input whole."""
        return {
            name: np.ascontiguousarray(
                self._check["make_input"](self._folder, given)[: 1 if "shape" in given else None]
            )
            for name, given in self._case["inputs"].items()
        }

    def net(self, **options):
        """With those weights, and the shape of one picture."""
        net = caffelite.Net(self.prototxt, caffelite.TEST, **options)
        for layer, values in self.weights(net).items():
            for blob, value in zip(net.params[layer], values):
                blob.data[...] = value
        (given,) = self._case["inputs"].values()
        return net, given["shape"][1:]
