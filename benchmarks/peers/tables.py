"""Turns the results into Markdown."""

from statistics import median

from peers.rows import MOST_ROUNDS, OURS, PEERS, TARGETS, WIDE


def rounds_of(result, engine, figure):
    """Of the engine's best setting among those that ran to the end, or none if it was left out."""
    own = [entry[figure] for entry in result["entries"] if entry["engine"] == engine and not entry["aside"]]
    return max(own, key=lambda rounds: (len(rounds), median(rounds)), default=[])


def rates(result, figure):
    """By engine. With few rounds the best counts, since the first is slow and would weigh on a median."""
    found = {name: rounds for name in (OURS, *PEERS) if (rounds := rounds_of(result, name, figure))}
    return {name: max(rounds) if name in MOST_ROUNDS else median(rounds) for name, rounds in found.items()}


def fastest_peer(result, figure):
    found = rates(result, figure)
    return max(found.keys() - {OURS}, key=found.get, default=None)


def ratio(result, figure, spread=False):
    if not (peer := fastest_peer(result, figure)):
        return ""
    ours, theirs = rounds_of(result, OURS, figure), rounds_of(result, peer, figure)
    each = [own / other for own, other in zip(ours, theirs, strict=False)]
    found = rates(result, figure)
    return f"**{found[OURS] / found[peer]:.2f}x**" + (f" ({min(each):.2f} to {max(each):.2f})" if spread else "")


def number(rate):
    return "" if rate is None else f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"


def asides(row, result):
    for entry in result["entries"]:
        if entry["aside"]:
            figures = " and ".join(number(median(entry[figure])) for figure in row.figures)
            yield f"{entry['engine']}, {entry['aside']}: {figures}"
    if result["bandwidth"]:
        read, bandwidth = rates(result, "decode")[OURS] * result["step_bytes"], median(result["bandwidth"])
        yield f"trtkit reads {read / 1e9:.1f} GB/s, {read / bandwidth:.0%} of the measured {bandwidth / 1e9:.1f}"


def target_line(row, result):
    [figure] = row.figures
    cells = [number(rates(result, figure).get(name)) for name in (OURS, *PEERS)]
    return [row.title, *cells, ratio(result, figure, spread=True), "; ".join(asides(row, result))]


def wide_line(row, result):
    cells = [row.title]
    for figure in ("prefill", "decode"):
        pair = " / ".join(map(number, rates(result, figure).values()))
        cells += [pair, ratio(result, figure)] if figure in row.figures else ["", ""]
    return [*cells, "; ".join(asides(row, result))]


def tables(results):
    texts = []
    for rows, line, heads in (
        (TARGETS, target_line, ["Tokens a second", OURS, *PEERS, "Over the fastest peer (rounds)", "Also"]),
        (WIDE, wide_line, ["Tokens a second, trtkit / llama.cpp", "Prefill", "", "Decode", "", "Also"]),
    ):
        if lines := [line(row, results[key]) for key, row in rows.items() if key in results]:
            texts.append("\n".join(f"| {' | '.join(cells)} |" for cells in [heads, ["---"] * len(heads), *lines]))
    return "\n\n".join(texts)
