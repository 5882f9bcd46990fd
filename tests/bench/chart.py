"""The medians of a run as an SVG bar chart."""

from html import escape

from tests.bench.lab import SERVERS
from tests.bench.report import number

# Stock pycasbin is left out: beside it, every other bar would vanish.
_SHOWN = ("engine-rich", "http-rich", "opa-rich", "files", "opa", "cerbos")
_PEERS = "#d9822b"
_OURS = "#2563c9"
# Only measures in which every server is asked in the same way.
_PANELS = {
    "lone p50": "One check at a time: median wait",
    "batches cpu": "Batches of 100: server CPU for each check",
    "lists cpu": "Tool lists: server CPU for each",
}
_WIDTH, _MARGIN, _BARS_START, _LONGEST_BAR, _ROW = 760, 20, 175, 490, 22


def chart(medians):
    shapes, y = [], 8
    for panel, title in _PANELS.items():
        section, field = panel.split()
        keys = {server: f"{section} {server} {field}" for server in _SHOWN}
        bars = {server: medians[key] for server, key in keys.items() if key in medians}
        if not bars:
            continue
        y += _ROW + 4
        shapes.append(_text(_MARGIN, y, title, 'font-size="15" font-weight="600"'))
        y += 4
        for server, value in bars.items():
            y += _ROW
            length = max(value / max(bars.values()) * _LONGEST_BAR, 1)
            shapes += [
                _text(_BARS_START - 10, y, SERVERS[server], 'text-anchor="end"'),
                f'<rect x="{_BARS_START}" y="{y - 12}" width="{length:.1f}" height="15" rx="2" '
                f'fill="{_OURS if "rolegate" in SERVERS[server] else _PEERS}"/>',
                _text(_BARS_START + length + 7, y, f"{number(value)} µs"),
            ]
        y += 12
    y += _ROW
    shapes.append(
        _text(_MARGIN, y, "Shorter is better. Each panel has its own scale.", 'opacity=".7"')
    )
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + _MARGIN}" '
            f'width="{_WIDTH}" role="img" font-family="system-ui, sans-serif" font-size="13" '
            'fill="#1f2933">',
            "<title>What a decision costs in rolegate and its peers</title>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'
