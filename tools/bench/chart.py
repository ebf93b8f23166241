"""Draws docs/benchmark.svg from a table of step times, as peers/compare.py prints it. It needs matplotlib.

python tools/bench/chart.py [FILE]    # by default, the first such table in docs/performance.md
"""

import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[2] / "docs"
COLOURS = {"eager": "#8a97a8", "compiled": "#d9541e"}
# As in `12.5 (2.31x)`.
SPEED_UP = re.compile(r"\(([\d.]+)x\)")


def speed_ups(page: str) -> dict[str, dict[str, float]]:
    """For each workload, the speed-up of each of our modes over the fastest peer."""
    for block in page.split("\n\n"):
        table = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in block.splitlines() if "|" in line]
        if not (table and SPEED_UP.search(block)):
            continue
        modes = {column: name.lower() for column, name in enumerate(table[0]) if name.lower() in COLOURS}
        if modes:
            return {
                row[0]: {mode: float(found[1]) for at, mode in modes.items() if (found := SPEED_UP.search(row[at]))}
                for row in table[2:]
            }
    sys.exit("there is no table with speed-ups in a column named `eager` or `compiled`")


def main() -> None:
    workloads = speed_ups(Path(sys.argv[1] if len(sys.argv) > 1 else DOCS / "performance.md").read_text())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif", "font.size": 8})
    figure, panel = plt.subplots(figsize=(11, 3.2), layout="constrained")
    for shift, (mode, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
        ratios = {at + shift: modes[mode] for at, modes in enumerate(workloads.values()) if mode in modes}
        # Bars start at the peer's speed, so one that loses points down.
        heights = [ratio - 1 for ratio in ratios.values()]
        bars = panel.bar([*ratios], heights, width=0.4, bottom=1, color=colour, label=mode)
        panel.bar_label(bars, [f"{ratio:.{1 if ratio < 10 else 0}f}" for ratio in ratios.values()], padding=2)
    panel.axhline(1, color="black", linewidth=0.8)
    panel.set_yscale("log")
    panel.margins(x=0.01, y=0.1)
    panel.set_xticks(range(len(workloads)), [name.replace("-", "\n").replace(":", "\n") for name in workloads])
    panel.tick_params(which="both", length=0, labelleft=False)
    panel.spines[:].set_visible(False)
    panel.legend(frameon=False)
    figure.suptitle("Sintered's training steps: speed-up over the fastest of PyTorch and JAX (log scale)")
    figure.savefig(DOCS / "benchmark.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
