"""Turns the results into Markdown."""

from statistics import median

from peers.rows import MOST_ROUNDS, OURS, PEERS, ROWS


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


def ratio(result, figure):
    if not (peer := fastest_peer(result, figure)):
        return ""
    ours, theirs = rounds_of(result, OURS, figure), rounds_of(result, peer, figure)
    each = [own / other for own, other in zip(ours, theirs, strict=False)]
    found = rates(result, figure)
    return f"**{found[OURS] / found[peer]:.2f}x** ({min(each):.2f} to {max(each):.2f})"


def number(rate):
    return "" if rate is None else f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"


def asides(result, figure):
    for entry in result["entries"]:
        if entry["aside"]:
            whose = "" if entry["engine"] == OURS else f"{entry['engine']}, "
            yield f"{whose}{entry['aside']}: {number(median(entry[figure]))}"
    if result["bandwidth"] and figure == "decode":
        # Round by round, since other guests of a cloud machine change the bandwidth from one second to the next.
        pairs = zip(rounds_of(result, OURS, figure), result["bandwidth"], strict=True)
        yield f"{median(rate * result['step_bytes'] / bandwidth for rate, bandwidth in pairs):.0%} of bandwidth"


def table(results):
    engines = [name for name in (OURS, *PEERS) if any(rounds_of(x, name, "decode") for x in results.values())]
    heads = ["Tokens a second", "", *engines, "Over the fastest peer (rounds)", "Also"]
    lines = [heads, ["---"] * len(heads)]
    for key, result in results.items():
        for figure in ROWS[key].figures:
            cells = [number(rates(result, figure).get(name)) for name in engines]
            lines.append([ROWS[key].title, figure, *cells, ratio(result, figure), "; ".join(asides(result, figure))])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
