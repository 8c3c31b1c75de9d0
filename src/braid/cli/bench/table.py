"""A benchmark's report as Markdown."""

from statistics import median
from typing import Any

from braid.cli.bench.profile import profile_rows


def _spread(values: list[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def table(report: dict[str, Any], peers: list[str]) -> str:
    bandwidths = report["read_bytes_per_second"]
    rows = [["work", "tokens/s", "of bandwidth", *(title for name in peers for title in (name, "ratio"))]]
    for result in report["results"]:
        ours, size = result["tokens_per_second"], result["bytes_per_token"]
        share = (
            f"{median(size * speed / limit for speed, limit in zip(ours, bandwidths, strict=True)):.0%}" if size else ""
        )
        rows.append([result["work"], _spread(ours, 1), share])
        for theirs in map(result["peers"].get, peers):
            ratios = [a / b for a, b in zip(ours, theirs or ours, strict=True)]
            rows[-1] += [f"{median(theirs):.1f}", _spread(ratios, 2)] if theirs else ["", ""]
    if any(result["tokens_per_step"] for result in report["results"]):
        for row, cell in zip(
            rows, ["tokens a step", *(f"{each['tokens_per_step'] or 1:.2f}" for each in report["results"])], strict=True
        ):
            row.insert(2, cell)
    heading = f"{report['model']}, {report['instruction_set']}, {report['num_threads']} threads. "
    heading += f"Memory reads at {_spread([each / 1e9 for each in bandwidths], 1)} GB/s. "
    heading += f"Median and range of {len(bandwidths)} rounds."
    profiles = [
        f"{each['work']}\n\n{_markdown(profile_rows(each['profile']))}" for each in report["results"] if each["profile"]
    ]
    return "\n\n".join([heading, _markdown(rows), *report["failures"], *profiles])


def _markdown(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in lines)
