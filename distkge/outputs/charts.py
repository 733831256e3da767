"""Tables and small SVG charts for the report. Every piece of text passes through `escape`."""

import math
from collections.abc import Sequence
from html import escape

WIDTH, HEIGHT, LEFT, BOTTOM, EDGE = 440, 220, 52, 34, 12
COLOURS = ("#3b78c4", "#e8833a", "#3fa45b", "#d1495b", "#8e6bbf", "#8c6d4f", "#e37fc0", "#2bb3c0")


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def cell(value: object, tag: str, numeric: bool) -> str:
        text = (
            f"{value:.3f}"
            if isinstance(value, float)
            else f"{value:,}"
            if type(value) is int
            else str(value)
        )
        return f"<{tag}{' class=n' * numeric}>{escape(text)}</{tag}>"

    numeric = [all(isinstance(row[i], int | float) for row in rows) for i in range(len(header))]
    lines = [("th", header), *(("td", row) for row in rows)]
    body = (
        "".join(cell(v, tag, n) for v, n in zip(row, numeric, strict=True)) for tag, row in lines
    )
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in body) + "</table>"


def figure(title: str, drawing: str, width: int = WIDTH, height: int = HEIGHT) -> str:
    return (
        f'<figure style="width:{width}px"><figcaption>{escape(title)}</figcaption>'
        f'<svg viewBox="0 0 {width} {height}" role="img">{drawing}</svg></figure>'
    )


def curve(title: str, points: Sequence[tuple[int, float]]) -> str:
    """A value by epoch."""
    xs, ys = (_ticks(min(values), max(values)) for values in zip(*points, strict=True))
    xs = [x for x in xs if x == int(x)] if len(points) > 1 else [points[0][0] - 1, points[0][0] + 1]

    def x_of(x: float) -> float:
        return round(LEFT + (x - xs[0]) / (xs[-1] - xs[0]) * (WIDTH - LEFT - EDGE), 1)

    def y_of(y: float) -> float:
        return round(EDGE + (ys[-1] - y) / (ys[-1] - ys[0]) * (HEIGHT - BOTTOM - EDGE), 1)

    parts = [f'<path class=grid d="M{LEFT} {y_of(y)}H{WIDTH - EDGE}"/>' for y in ys]
    parts += [_label(f"{y:.4g}", LEFT - 6, y_of(y) + 4, "end") for y in ys]
    parts += [_label(f"{x:g}", x_of(x), HEIGHT - BOTTOM + 16) for x in xs]
    parts.append(_label("epoch", (WIDTH + LEFT) / 2, HEIGHT - 3))
    parts.append(f'<polyline points="{" ".join(f"{x_of(x)},{y_of(y)}" for x, y in points)}"/>')
    if len(points) <= 60:
        parts += [f'<circle cx="{x_of(x)}" cy="{y_of(y)}" r="2.5"/>' for x, y in points]
    return figure(title, "".join(parts))


def bars(title: str, seconds: dict[str, float]) -> str:
    parts, most = [], max(seconds.values()) or 1
    for row, (name, value) in enumerate(seconds.items()):
        y, length = 6 + 26 * row, round(value / most * (WIDTH - 170), 1)
        parts.append(f'<rect x="90" y="{y}" width="{length}" height="18"/>')
        parts += [
            _label(name, 84, y + 13, "end"),
            _label(f"{value:,.1f} s", 96 + length, y + 13, "start"),
        ]
    return figure(title, "".join(parts), height=26 * len(seconds) + 8)


def intervals(title: str, rows: Sequence[tuple[str, float, float, float]]) -> str:
    """For each name: a score from 0 to 1, its margin of error, and a baseline's score."""
    left, width, bottom = 330, 520, 20 * len(rows) + 4

    def x_of(value: float) -> float:
        return round(left + width * min(1, max(0, value)), 1)

    parts = [f'<path class=grid d="M{x_of(x / 4)} 0V{bottom}"/>' for x in range(5)]
    parts += [_label(f"{x / 4:g}", x_of(x / 4), bottom + 14) for x in range(5)]
    for row, (name, value, margin, baseline) in enumerate(rows):
        y = 12 + 20 * row
        parts += [
            _label(name if len(name) < 54 else "…" + name[-52:], left - 10, y + 4, "end"),
            f'<polyline points="{x_of(value - margin)},{y} {x_of(value + margin)},{y}"/>',
            f'<circle cx="{x_of(value)}" cy="{y}" r="3.5"/>',
            f'<circle cx="{x_of(baseline)}" cy="{y}" r="3" fill="none" stroke="#888"/>',
        ]
    return figure(title, "".join(parts), left + width + 20, bottom + 20)


def scatter(title: str, groups: dict[str, list[list[float]]]) -> str:
    """Points with coordinates from 0 to 1, in a colour for each group."""
    side, parts = 520, []
    for row, ((name, points), colour) in enumerate(zip(groups.items(), COLOURS, strict=False)):
        dots = (
            f'<circle cx="{8 + x * side:.0f}" cy="{8 + y * side:.0f}" r="2.2"/>' for x, y in points
        )
        key = f'<circle cx="{side + 34}" cy="{14 + 20 * row}" r="5"/>'
        parts.append(f'<g fill="{colour}" fill-opacity=".6">{"".join(dots)}{key}</g>')
        parts.append(_label(name[:36], side + 46, 18 + 20 * row, "start"))
    return figure(title, "".join(parts), side + 280, side + 16)


def angles(title: str, counts: Sequence[int]) -> str:
    """A histogram from -π to π."""
    step, most = 200 / len(counts), max(counts)
    parts = [
        f'<rect x="{8 + i * step:.1f}" y="{74 - 70 * count / most:.1f}" width="{step - 1:.1f}"'
        f' height="{70 * count / most:.1f}"/>'
        for i, count in enumerate(counts)
    ]
    parts += [_label(text, x, 90) for text, x in (("−π", 10), ("0", 108), ("π", 206))]
    return figure(title, "".join(parts), 216, 96)


def _label(text: str, x: float, y: float, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that span the range."""
    if high - low < 1e-9 * max(1, abs(low)):
        low, high = low - 0.5, high + 0.5
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * k for k in (1, 2, 5, 10) if (high - low) / (unit * k) <= 5)
    return [round(i * step, 12) for i in range(math.floor(low / step), math.ceil(high / step) + 1)]
