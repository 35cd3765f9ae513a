"""Keeps an engine loaded in a process of its own. Jobs and their results cross as lines of JSON."""

import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace


class Worker:
    """It is stopped between its turns, so that no thread of it spins while another engine is timed."""

    def __init__(self, installation, model, threads, settings):
        variables = {name: value for name, value in settings.items() if name.startswith("CT2_")}
        settings = {name: value for name, value in settings.items() if name not in variables}
        self.log = installation.folder / "worker.log"
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [installation.python, "-m", "peers.worker", installation.module, installation.files_of(model)],
                env=installation.environment() | variables | {"OMP_NUM_THREADS": str(threads)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.version = self.ask({"model": vars(model), "threads": threads, "settings": settings})

    def ask(self, message):
        self.process.send_signal(signal.SIGCONT)
        print(json.dumps(message, default=str), file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            sys.exit(f"An engine failed. The reason is at the end of {self.log}.")
        self.process.send_signal(signal.SIGSTOP)
        return json.loads(answer)

    def close(self):
        self.process.kill()
        self.process.wait()


def serve(module, folder):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the engine prints goes to the log
    opening = json.loads(sys.stdin.readline())
    model = SimpleNamespace(**opening["model"])
    engine = importlib.import_module(module).Engine(model, Path(folder), opening["threads"], **opening["settings"])
    engine.run(SimpleNamespace(prompts=[list(range(100, 132))], reply=3, shared=0, temperature=0, top_p=1))
    print(json.dumps(engine.version), file=answers, flush=True)
    for line in sys.stdin:
        print(json.dumps(engine.run(SimpleNamespace(**json.loads(line)))), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
