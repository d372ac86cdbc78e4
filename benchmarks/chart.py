"""Draw the float32 softmax rows of a results file from softmax.py.

python benchmarks/chart.py benchmarks/results/h100.tsv docs/softmax.png
"""

import csv
import sys

import matplotlib.pyplot as plt
from shapes import SHAPES

STYLES = {
    "caffelite": {"color": "#c2410c", "marker": "o", "s": 90},
    "compiled": {"color": "#2563eb", "marker": "D", "s": 22},
    "eager": {"color": "#6b7280", "marker": "x", "s": 28},
    "cuDNN": {"color": "#15803d", "marker": "^", "s": 28},
}
NAMES = {"compiled": "torch.compile", "eager": "PyTorch eager"}


def main(results, picture):
    with open(results, newline="") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["precision"] == "fp32"]
    times = {(row["job"], row["shape"], row["contender"]): float(row["microseconds"]) for row in rows}
    labels = [" x ".join(f"{size:,}" for size in shape if size > 1) for shape in SHAPES.values()]
    figure, panels = plt.subplots(1, 2, figsize=(10, 4.8), sharey=True, layout="constrained")
    for panel, job in zip(panels, ["softmax forward", "softmax backward"]):
        for who, style in STYLES.items():
            shares = [times[job, shape, "at copy speed"] / times[job, shape, who] for shape in SHAPES]
            panel.scatter(shares, labels, label=NAMES.get(who, who), **style)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=f"{job.capitalize()}, float32", xlabel="share of a copy kernel's bandwidth", xlim=(0, 1.08))
        panel.grid(axis="y", color="#e5e7eb")
        panel.set_axisbelow(True)
    panels[0].invert_yaxis()
    figure.legend(
        *panels[0].get_legend_handles_labels(),
        loc="outside upper center",
        ncols=4,
        title=rows[0]["machine"],
        frameon=False,
    )
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
