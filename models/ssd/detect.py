"""Print what the small SSD finds in a picture, through `caffelite.dnn` or ONNX Runtime."""

import argparse
from pathlib import Path

import numpy as np
from make_scenes import CLASSES
from PIL import Image

from caffelite import dnn

LEAST_SCORE = 0.4


def detections(model: Path, blob: np.ndarray) -> np.ndarray:
    """Rows of (image, class, score, x1, y1, x2, y2), with corners as fractions of the picture."""
    if model.suffix == ".onnx":
        import onnxruntime

        return onnxruntime.InferenceSession(model).run(None, {"data": blob})[0][0, 0]
    net = dnn.readNetFromCaffe(str(Path(__file__).with_name("deploy.prototxt")), str(model))
    net.setInput(blob)
    return net.forward()[0, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a .caffemodel or an .onnx file")
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    picture = Image.open(options.picture).convert("RGB")
    blob = dnn.blobFromImage(np.asarray(picture), 1 / 256, (96, 96), swapRB=True)
    for _, label, score, *box in sorted(detections(options.model, blob).tolist(), key=lambda row: -row[2]):
        if score >= LEAST_SCORE:
            print(CLASSES[int(label) - 1], f"{score:.2f}", *np.rint(np.multiply(box, picture.size * 2)).astype(int))


if __name__ == "__main__":
    main()
