"""Plots the matrix's results for large inputs.

python benchmarks/matrix/plot.py benchmarks/results/matrix.csv docs/matrix.png
"""

import csv
import statistics
import sys

import matplotlib.pyplot as plt

STYLES = {
    "async for": {"marker": "o", "color": "#0072B2"},
    "for": {"marker": "x", "color": "#D55E00"},
    "collect": {"marker": "|", "color": "#009E73"},
    "await": {"marker": "s", "color": "#555555"},
}


def main(csv_path, image_path):
    with open(csv_path, newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["peer"] and row["elements"] != "10"]
    cases = {}
    for row in rows:
        if row["kind"] != "arrays" and cases.get(row["case"], [row])[0]["kind"] == row["kind"]:
            cases.setdefault(row["case"], []).append(row)

    def get_ratios(case):
        return [float(row["ratio to peer"]) for row in cases[case]]

    order = sorted(cases, key=lambda case: statistics.median(get_ratios(case)))
    figure, axes = plt.subplots(figsize=(8, 0.19 * len(order) + 1.2), layout="constrained")
    for interface, style in STYLES.items():
        points = [
            (float(row["ratio to peer"]), y)
            for y, case in enumerate(order)
            for row in cases[case]
            if row["interface"] == interface
        ]
        axes.scatter(*zip(*points, strict=True), s=22, label=interface, zorder=2, **style)
    labels = [f"{case} ({cases[case][0]['peer']})" for case in order]
    axes.set_yticks(range(len(order)), labels, fontsize=7.5)
    axes.set(xscale="log", ylim=(-1, len(order)), xlabel="times as fast as the best peer")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=1)
    axes.axvline(2, color="black", linewidth=0.6, linestyle=":")
    axes.grid(color="#e8e8e8", zorder=0)
    axes.legend(loc="lower right")
    figure.savefig(image_path, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
