"""Draws docs/speed.svg from the table in docs/performance.md. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"

BAR_SPACING = 0.2  # between the models of one kind of work, whose groups are 1 apart
BAR_WIDTH = 0.19
FIRST_BAR_OFFSET = -0.3  # which centres a group of four

# | Work | `model` | tokens/s | the other columns. The work is blank where it is that of the row above.
ROW = re.compile(r"^\| ?([^|`]*?) \| `(\w+)` \| \d+ \|(.*)", re.MULTILINE)
RATIO = re.compile(r"([\d.]+) \(")  # a ratio has its range after it, in brackets


def read_table(page: str) -> tuple[list[str], dict[str, dict[str, float]]]:
    """Returns the kinds of work, and the ratios to the best rival's speed by model and work."""
    works: list[str] = []
    ratios: dict[str, dict[str, float]] = {}
    for work, model, other_columns in ROW.findall(page):
        if work:
            works.append(work)
        ratio_to_best = min(float(ratio) for ratio in RATIO.findall(other_columns))
        ratios.setdefault(model, {})[works[-1]] = ratio_to_best
    return works, ratios


def draw(works: list[str], ratios: dict[str, dict[str, float]], path: Path) -> None:
    """Saves a group of bars for each kind of work. The same table always gives the same file."""
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "braid", "font.size": 9}
    figure, axes = plt.subplots(figsize=(9.5, 3), layout="constrained")
    for index, (model, ratios_by_work) in enumerate(ratios.items()):
        places = [works.index(work) + BAR_SPACING * index + FIRST_BAR_OFFSET for work in ratios_by_work]
        bars = axes.bar(places, ratios_by_work.values(), width=BAR_WIDTH, label=model)
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xticks=range(len(works)), xticklabels=works, ylabel="Times the best rival's speed", ylim=(0, 3.7))
    axes.legend(ncols=len(ratios), frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    works, ratios = read_table((DOCS / "performance.md").read_text())
    draw(works, ratios, DOCS / "speed.svg")


if __name__ == "__main__":
    main()
