"""Times trtkit on the CPU beside llama.cpp, ik_llama.cpp, OpenVINO GenAI, CTranslate2 and transformers.

    python benchmarks/cpu.py FOLDER --rows targets --ik-llama PATH/llama-batched-bench --chart docs/images/speed.svg
    python benchmarks/cpu.py FOLDER --rows wide --rounds 3

The peers and their models are set up in FOLDER, which needs CMake and a C++ compiler, and reused from there. Each row
that is timed replaces its earlier figures in FOLDER/results.json. With --rounds 0, nothing is timed.
"""

import argparse
import json
import math
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from statistics import median

from peers.chart import chart
from peers.install import Installation, Model
from peers.rows import MOST_ROUNDS, OURS, PEERS, ROWS, TARGETS, WIDE, Row
from peers.tables import table
from peers.worker import Worker

from trtkit.bench.bandwidth import cpu_read_bandwidth
from trtkit.bench.benchmark import step_bytes
from trtkit.kernels.cpu import default_threads
from trtkit.measure.speed import summarize
from trtkit.progress import counted
from trtkit.storage.engine_folder import EngineFolder

HOPELESS = 0.7  # a setting is dropped once its best round is below this share of what another reaches in the median


@dataclass
class Entry:
    """An engine with one choice of settings, in one row."""

    row: Row
    model: Model
    installation: Installation
    result: dict

    @property
    def worker_key(self):
        return repr((self.installation.name, self.model, self.row.threads, self.result["settings"]))


def entries_of(row, folder, peers, ik_llama):
    choices = [(row, name, None, None) for name in (OURS, *row.peers)]
    choices += [(replace(row, **aside.change), aside.engine, [aside.settings], aside.title) for aside in row.asides]
    for own_row, name, given, aside in choices:
        if name not in (OURS, *peers):
            continue
        model = Model.made(folder, own_row.model, own_row.quant, own_row.layers)
        installation = Installation(folder, name)
        installation.prepare(model)
        for settings in given or row.settings_of(name, installation.files_of(model), ik_llama):
            result = {"engine": name, "settings": settings, "aside": aside, "prefill": [], "decode": [], "agreed": []}
            yield Entry(own_row, model, installation, result)


def measure(row, entries, workers, rounds):
    """Yields the result so far after each round, so that an interruption loses little."""
    for key in workers.keys() - {entry.worker_key for entry in entries}:
        workers.pop(key).close()
    for entry in entries:
        if entry.worker_key not in workers:
            workers[entry.worker_key] = Worker(entry.installation, entry.model, row.threads, entry.result["settings"])
        entry.result["version"] = workers[entry.worker_key].version

    stored = EngineFolder(entries[0].model.engine)
    bandwidths = []
    for number in counted(range(rounds), row.title, rounds):
        job, ours = row.job(stored.folder, stored.spec.vocab_size, number), None
        for entry in [entry for entry in entries if not is_done(entry, entries)]:
            own_job = job if entry.row == row else entry.row.job(stored.folder, stored.spec.vocab_size, number)
            times, tokens = workers[entry.worker_key].ask(own_job)
            speed, ours = summarize(times, len(own_job["prompts"][0])), ours or tokens
            entry.result["prefill"].append(round(speed.prefill_tokens_per_s, 1))
            entry.result["decode"].append(round(speed.decode_tokens_per_s, 1))
            # How long the first reply follows trtkit's, which shows that the peer runs the same model.
            entry.result["agreed"].append(len(list(takewhile(bool, map(int.__eq__, ours[0], tokens[0])))))
            if entry is entries[0] and row.requests == 1 and row.prompt and "decode" in row.figures:
                bandwidths.append(round(cpu_read_bandwidth(row.threads)))
        yield {
            "threads": row.threads,
            "step_bytes": round(step_bytes(stored.spec, stored.weights, row.requests, row.prompt + row.reply // 2)),
            "bandwidth": bandwidths,
            "entries": [entry.result for entry in entries],
        }


def is_done(entry, entries):
    own = entry.result
    if len(own["prefill"]) == MOST_ROUNDS.get(own["engine"]):
        return True
    rivals = [other.result for other in entries if other.installation.name == entry.installation.name]
    rivals = [rival for rival in rivals if not rival["aside"]]
    return not own["aside"] and all(
        max(own[figure], default=math.inf) < HOPELESS * max(median(rival[figure] or [0]) for rival in rivals)
        for figure in entry.row.figures
    )


def main():
    groups = {"targets": TARGETS, "wide": WIDE} | {key: [key] for key in ROWS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", nargs="+", choices=groups, default=["targets"], metavar="ROW", help=" ".join(groups))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument(
        "--ik-llama", type=Path, help="ik_llama.cpp's llama-batched-bench, without which it is left out"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the target rows in")
    options = parser.parse_args()

    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / "results.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    rows = {key: ROWS[key] for group in options.rows for key in groups[group]}
    rows = {key: replace(row, threads=row.threads or options.threads) for key, row in rows.items()}
    peers = [peer for peer in options.peers if options.ik_llama or peer != "ik_llama.cpp"]
    entries = {key: list(entries_of(row, folder, peers, options.ik_llama)) for key, row in rows.items()}

    workers = {}
    try:
        for key, row in rows.items() if options.rounds > 0 else ():
            for result in measure(row, entries[key], workers, options.rounds):
                results[key] = result
                file.write_text(json.dumps(results, indent=1))
    finally:
        for worker in workers.values():
            worker.close()
    print(table({key: results[key] for key in rows if key in results}))
    if options.chart:
        options.chart.write_text(chart(results))


if __name__ == "__main__":
    main()
