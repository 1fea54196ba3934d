"""Turn the rows that race.py wrote into the tables and the chart of docs/performance.md."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

Rows = list[dict[str, Any]]

MARKERS = {("first", "fwd"): "o", ("first", "train"): "s", ("last", "fwd"): "^", ("last", "train"): "D"}


def grouped(rows: Rows, *keys: str) -> dict[tuple[str, ...], Rows]:
    groups: dict[tuple[str, ...], Rows] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return groups


def print_table(header: list[str], lines: list[list[str]]) -> None:
    print("", *("| " + " | ".join(line) + " |" for line in (header, ["---"] * len(header), *lines)), sep="\n")


def print_tables(rows: Rows) -> None:
    speedups = {group: [row["speedup"] for row in some] for (group,), some in grouped(rows, "group").items()}
    print_table(
        ["Group", "Geometric mean", "Worst row"],
        [[group, f"{statistics.geometric_mean(each):.2f}x", f"{min(each):.2f}x"] for group, each in speedups.items()],
    )
    print_table(
        ["Group", "Layer", *(f"{channels}, {mode}" for channels, mode in MARKERS)],
        [
            [*layer, *(f"{row['speedup']:.2f}x, {row['share_of_limit']:.0%}" for row in some)]
            for layer, some in grouped(rows, "group", "name").items()
        ],
    )


def draw(rows: Rows, path: Path) -> None:
    groups = list(grouped(rows, "group"))
    figure, axes = plt.subplots(figsize=(8, 1.2 + 0.4 * len(groups)), layout="constrained")
    for number, (key, some) in enumerate(grouped(rows, "channels", "pass").items()):
        heights = [groups.index((row["group"],)) + 0.16 * (number - 1.5) for row in some]
        label = f"channels {key[0]}, {'training' if key[1] == 'train' else 'forward'}"
        axes.scatter([row["speedup"] for row in some], heights, 16, marker=MARKERS[key], alpha=0.8, label=label)
    ticks = [1, 2, 5, 10, 20, 50]
    axes.set(
        xscale="log", xlabel="Speed-up over the faster of PyTorch and ONNX Runtime", ylim=(len(groups) - 0.5, -0.5)
    )
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(groups)), [group for (group,) in groups])
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(axis="x", alpha=0.25)
    figure.legend(fontsize=8, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--chart", type=Path, help="also draw the rows into this picture")
    options = parser.parse_args()
    rows = json.loads(options.rows.read_text())
    print_tables(rows)
    if options.chart:
        draw(rows, options.chart)


if __name__ == "__main__":
    main()
