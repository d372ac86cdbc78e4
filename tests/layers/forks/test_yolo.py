import math

import numpy as np
import pytest

from ...nets import assert_close
from .naive_boxes import around, survivors
from .running import output

BIASES = [10, 14, 23, 27, 37, 58, 81, 82]


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def by_softmax(objectness, logits):
    score = objectness * math.exp(max(logits)) / sum(map(math.exp, logits))
    return [(logits.index(max(logits)), score)]


def by_sigmoids(objectness, logits):
    return [(at, objectness * sigmoid(logit)) for at, logit in enumerate(logits)]


@pytest.mark.parametrize(
    ("kind", "settings", "anchors", "scored"),
    [
        ("Yolo", "biases: [1, 2, 1.5, 0.5]", [[(1, 2), (1.5, 0.5)]] * 2, by_softmax),
        (
            "Yolov3",
            f"biases: {BIASES} mask: [2, 3, 0, 1] anchors_scale: [32, 16]",
            [np.reshape(BIASES[4:], (2, 2)) / 32, np.reshape(BIASES[:4], (2, 2)) / 16],
            by_sigmoids,
        ),
    ],
)
def test_detections_against_loops(mode, kind, settings, anchors, scored):
    grids = [np.random.default_rng(side).standard_normal((2, 2, 8, side, side + 1), np.float32) for side in (3, 6)]
    want = []
    for image in range(2):
        rows = []
        for grid, sizes in zip(grids, anchors):
            height, width = grid.shape[3:]
            for box, row, column in np.ndindex(2, height, width):
                x, y, w, h, objectness, *logits = grid[image, box, :, row, column].tolist()
                centre = (column + sigmoid(x)) / width, (row + sigmoid(y)) / height
                corners = around(*centre, math.exp(w) * sizes[box][0] / width, math.exp(h) * sizes[box][1] / height)
                found = scored(sigmoid(objectness), logits)
                rows += [[image, at + 1, score, *corners] for at, score in found if score > 0.3]
        want += survivors(sorted(rows, key=lambda row: -row[2]), 0.45)
    own = f"{kind.lower()}_detection_output_param {{ num_classes: 3 num_box: 2 confidence_threshold: 0.3 {settings} }}"
    coarse, fine = (grid.reshape(2, 16, *grid.shape[3:]) for grid in grids)
    assert_close(output(f"{kind}DetectionOutput", own, coarse=coarse, fine=fine), [[want]])
    nothing = output(f"{kind}DetectionOutput", own, coarse=0 * coarse - 200, fine=0 * fine - 200)
    assert nothing[0, 0].tolist() == [[0] + [-1] * 6, [1] + [-1] * 6]
