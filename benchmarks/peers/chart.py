"""Draws results as bars. Its colours read on a light page and on a dark one, so it has no background."""

from html import escape
from statistics import geometric_mean

from peers.rows import OURS
from peers.tables import number, rates

CHARTED = {
    f"{bits} bits: {title}": (quant + suffix, figure)
    for title, suffix, figure in (
        ("prefill", "", "prefill"),
        ("decode, 1 request", "", "decode"),
        ("decode, 16 requests", "-16", "decode"),
    )
    for bits, quant in ((8, "int8"), (4, "int4"))
}
COLUMNS, PANEL_WIDTH, PANEL_HEIGHT, TOP = 2, 420, 172, 34
LABEL_WIDTH, BAR_WIDTH, BAR_HEIGHT, LINE = 98, 196, 15, 22
INK, GREY, GREEN = "#747c86", "#9aa4af", "#238f43"


def text(x, y, words, **attributes):
    extra = "".join(f' {name.replace("_", "-")}="{value}"' for name, value in attributes.items())
    return f'<text x="{x:.0f}" y="{y}"{extra}>{escape(words)}</text>'


def panel(title, result, figure):
    found = rates(result, figure)
    peer = max(found.keys() - {OURS}, key=found.get, default=None)
    yield text(0, 16, title, font_size=15, font_weight="bold")
    for place, (name, rate) in enumerate(sorted(found.items(), key=lambda item: -item[1])):
        top, width, label = 28 + place * LINE, BAR_WIDTH * rate / max(found.values()), number(rate)
        style = {"fill": GREEN, "font_weight": "bold"} if name == OURS else {}
        if name == OURS and peer:
            label += f" ({rate / found[peer]:.1f}x)"
        yield text(LABEL_WIDTH - 8, top + 12, name, text_anchor="end", **style)
        box = f'x="{LABEL_WIDTH}" y="{top}" width="{width:.1f}" height="{BAR_HEIGHT}"'
        yield f'<rect {box} rx="2" fill="{style.get("fill", GREY)}"/>'
        yield text(LABEL_WIDTH + width + 6, top + 12, label, **style)


def opening(width, height, title):
    return [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{INK}" role="img">',
        f"<title>{escape(title)}</title>",
        text(4, 16, title),
    ]


def accuracy_chart(rows, model, ours):
    means = {title: geometric_mean(row["kl"].values()) for title, row in rows.items()}
    left, longest = 340, 400
    title = f"KL divergence from {model}, as a geometric mean over the kinds of text. Less is better."
    lines = opening(COLUMNS * PANEL_WIDTH, TOP + len(rows) * LINE, title)
    for place, (name, kl) in enumerate(sorted(means.items(), key=lambda item: item[1])):
        top, width = TOP + place * LINE, longest * kl / max(means.values())
        style = {"fill": GREEN, "font_weight": "bold"} if name == ours else {}
        box = f'x="{left}" y="{top}" width="{width:.1f}" height="{BAR_HEIGHT}"'
        lines += [
            text(left - 8, top + 12, f"{name}: {rows[name]['bits']:.2f} bits", text_anchor="end", **style),
            f'<rect {box} rx="2" fill="{style.get("fill", GREY)}"/>',
            text(left + width + 6, top + 12, f"{kl:.3f}", **style),
        ]
    return "\n".join([*lines, "</svg>", ""])


def chart(results):
    panels = {title: (results[key], figure) for title, (key, figure) in CHARTED.items() if key in results}
    threads = " or ".join(sorted({str(result["threads"]) for result, _ in panels.values()}))
    title = f"Tokens a second on SmolLM2-360M, {threads} CPU threads."
    lines = opening(COLUMNS * PANEL_WIDTH, TOP + -(-len(panels) // COLUMNS) * PANEL_HEIGHT - 14, title)
    for place, (heading, (result, figure)) in enumerate(panels.items()):
        x, y = 4 + place % COLUMNS * PANEL_WIDTH, TOP + place // COLUMNS * PANEL_HEIGHT
        lines += [f'<g transform="translate({x} {y})">', *panel(heading, result, figure), "</g>"]
    return "\n".join([*lines, "</svg>", ""])
