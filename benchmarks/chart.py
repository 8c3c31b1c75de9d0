"""Draws docs/speed.svg from the table in docs/performance.md. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"

ratios: dict[str, dict[str, float]] = {}  # to the best peer, by model and work
works: list[str] = []
for work, model, rest in re.findall(
    r"^\| ?([^|`]*?) \| `(\w+)` \| \d+ \|(.*)", (DOCS / "performance.md").read_text(), re.M
):
    works += [work] * bool(work)
    ratios.setdefault(model, {})[works[-1]] = min(map(float, re.findall(r"([\d.]+) \(", rest)))

plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "braid", "font.size": 9}
figure, axes = plt.subplots(figsize=(9.5, 3), layout="constrained")
for number, (model, own) in enumerate(ratios.items()):
    places = [works.index(work) + 0.2 * number - 0.3 for work in own]
    axes.bar_label(axes.bar(places, own.values(), 0.19, label=model), fmt="%.1f", fontsize=7)
axes.axhline(1, color="black", linewidth=0.8)
axes.set(xticks=range(len(works)), xticklabels=works, ylabel="Times the best peer's speed", ylim=(0, 3.7))
axes.legend(ncols=len(ratios), frameon=False)
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
