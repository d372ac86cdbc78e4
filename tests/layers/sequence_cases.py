"""The OCR forks' layers, for the list of cases that runs on every engine."""

from .case import Case, distinct
from .fork_cases import forward_only, given

SCORES = {"x": (6, 3, 5)}
ROWS = given([[1, 1, 4], [2, 0, 3], [0, 0, 0]])
MARKS = given([[0, 0], [1, 1], [0, 1]])


class SmallWeights(Case):
    """Weights of size 1 saturate the gates, and magnify the rounding of narrow types from step to step."""

    def net(self, precision):
        net = super().net(precision)
        for blob in net.params["op"]:
            blob.data[...] /= 8
        return net


SEQUENCE_CASES = [
    Case("Lstm", "whole", {"x": (3, 2, 2, 2)}, "lstm_param { num_output: 3 }"),
    Case("Lstm", "marked", {"x": (3, 2, 4), "marks": (3, 2)}, "lstm_param { num_output: 3 }", values={"marks": MARKS}),
    SmallWeights("Lstm", "wide", {"x": (5, 9, 21)}, "lstm_param { num_output: 37 }"),
    Case(
        "Lstm",
        "clipped",
        {"x": (3, 2, 4)},
        "lstm_param { num_output: 3 clipping_threshold: 0.125 }",
        differentiable=False,
    ),
    Case("CtcLoss", "padded", SCORES | {"label": (3, 3)}, "ctc_loss_param { time_step: 5 }", values={"label": ROWS}),
    Case("WarpCTCLoss", "padded", SCORES | {"label": (3, 3, 1, 1)}, values={"label": ROWS}),
    Case(
        "WarpCTCLoss",
        "counted",
        SCORES | {"steps": (3,), "lengths": (3,), "label": (2, 3)},
        "ctc_loss_param { blank_index: -1 }",
        values={"steps": given([6, 3, 1]), "lengths": given([1, 2, 0]), "label": given([[0, 2, -1], [-1, 2, -1]])},
    ),
    forward_only("CTCGreedyDecoder", "whole", {"x": (7, 3, 3)}, "", x=distinct),
    forward_only(
        "CTCGreedyDecoder", "marked", {"x": (3, 2, 4), "marks": (3, 2)}, "", "y cost", x=distinct, marks=MARKS
    ),
]
