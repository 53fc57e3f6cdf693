"""The results as a table, and as a chart."""

import html
import math
import statistics
from typing import Any

import attrs

from benchmarks.cases import OURS
from benchmarks.work import Sample

HEAD = (
    "| Work | Server | Per second | Spread | Ratio | p50 ms | p99 ms | CPU µs | MiB |\n"
    "|---|---|--:|--:|--:|--:|--:|--:|--:|"
)


def summarize(title: str, samples: dict[str, list[Sample]], baseline: str) -> list[dict[str, Any]]:
    """A row for each contender: medians, half the range of its rates, and its ratio."""
    rows = []
    for name, taken in samples.items():
        fields = attrs.fields_dict(Sample)
        row = {field: statistics.median(getattr(one, field) for one in taken) for field in fields}
        rates = [one.per_second for one in taken]
        row["spread"] = (max(rates) - min(rates)) / 2 / row["per_second"]
        rows.append({"work": title, "server": name, **row, "rates": rates})
    base = next((row["per_second"] for row in rows if row["server"] == baseline), math.nan)
    return [{**row, "ratio": row["per_second"] / base, "baseline": baseline} for row in rows]


def table(rows: list[dict[str, Any]]) -> str:
    lines = []
    for row in rows:
        cells = [
            row["work"] if row is rows[0] else "",
            row["server"],
            _number(row["per_second"]),
            f"±{row['spread']:.0%}",
            "" if math.isnan(row["ratio"]) else f"{row['ratio']:.2f}×",
            *(_number(row[field]) for field in ("p50_ms", "p99_ms", "cpu_us", "rss_mib")),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _number(value: float) -> str:
    return "" if math.isnan(value) else f"{value:,.{0 if value >= 10 else 2}f}"


def chart(rows: list[dict[str, Any]]) -> str:
    """An SVG with a bar for each of mcpipe's ratios, and a line at the baseline."""
    ours = [row for row in rows if row["server"] == OURS and not math.isnan(row["ratio"])]
    left, width, step = 290, 400, 26
    scale, height = width / max([1, *(row["ratio"] for row in ours)]), 60 + step * len(ours)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="860" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="24" font-weight="bold">mcpipe\'s rate as a multiple of its peer\'s '
        "(the line is 1×)</text>",
    ]
    for index, row in enumerate(ours):
        y, end = 42 + step * index, left + row["ratio"] * scale
        title = html.escape(row["work"])
        parts += [
            f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{title}</text>',
            f'<rect x="{left}" y="{y}" width="{end - left:.1f}" height="19" fill="#2b6cb0"/>',
            f'<text x="{end + 6:.1f}" y="{y + 14}">{row["ratio"]:.1f}× {row["baseline"]}</text>',
        ]
    line = f'<path d="M{left + scale:.1f} 38V{height - 16}" stroke="#c05621" stroke-width="1.5"/>'
    return "\n".join([*parts, line, "</svg>\n"])
