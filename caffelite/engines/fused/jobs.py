"""The jobs of the softmax family, and what a traversal must be told to run one."""

from typing import NamedTuple

from ... import ops
from ...devices.formats import Element
from ...devices.launch import template


class Job(NamedTuple):
    """A job of jobs.cuh, with what the choice of a traversal depends on."""

    name: str
    element: Element
    inputs: int
    writes: bool = True  # otherwise it adds up a loss
    sums: int = 2  # the fields of its summary
    labelled: bool = False
    apart: bool = True  # its output is none of its inputs
    clusters: bool = True  # false once the GPU has said that it cannot place them

    @property
    def words(self) -> int:
        """The registers that one value takes."""
        return max(1, self.element.size // 4)

    @property
    def values_per_thread(self) -> int:
        """How many values of each input fit half of a thread's registers."""
        return 32 // self.inputs // self.words

    @property
    def narrow(self) -> bool:
        return self.element.size < 4

    @property
    def value_bytes(self) -> int:
        """Of one value from every input."""
        return self.inputs * self.element.size


class Regime(NamedTuple):
    kernel: str
    threads: int
    sizes: tuple[int, ...]  # the template's arguments after the job, and after the block size if `shared` is 0
    blocks: int
    alignment: int = 1  # this and the rest are as in Arguments
    parts: int = 1
    tiles: int = 1
    span: int = 0
    prefetch: int = 0
    strips: int = 1
    width: int = 0
    halo: int = 0
    lanes: int = 0
    step: int = 0
    rows: int = 0
    slots: int = 0
    pitch: int = 0
    reciprocal: int = 0
    shared: int = 0  # bytes of dynamic shared memory


def softmax_job(element: Element, log: bool) -> Job:
    return Job(template("SoftmaxForward", element, log), element, inputs=1)


def gradient_job(element: Element, log: bool) -> Job:
    return Job(template("SoftmaxBackward", element, log), element, inputs=2, sums=1)


def loss_job(element: Element, targets: ops.Labels | str, from_logits: bool, result: str) -> Job:
    kind = targets.upper() if isinstance(targets, str) else "SMOOTHED_LABELS" if targets.smoothing else "LABELS"
    labelled, writes = isinstance(targets, ops.Labels), result != "LOSS"
    if from_logits and result != "RECALLED_GRADIENT":  # as CrossEntropy::Found
        sums = 2 if kind == "LABELS" or result == "TARGET_GRADIENT" else 3 if writes else 4
    else:
        sums = int(not writes and kind != "LABELS")
    name = template("CrossEntropy", element, kind, from_logits, result)
    return Job(name, element, 1 if labelled else 2, writes, sums, labelled)
