"""ik_llama.cpp through its own batched benchmark, on llama.cpp's files, which it repacks as it loads them.

That program repeats one token and samples nothing. So it is only for dense models, where any token costs the same.
"""

import subprocess

import numpy as np


class Engine:
    version = "as given"

    def __init__(self, model, folder, threads, program, file):
        self.command = [program, "-m", folder / file, "-rtr", "-t", threads]

    def run(self, job):
        requests, prompt = len(job.prompts), len(job.prompts[0])
        sizes = ["-npl", requests, "-npp", prompt, "-ntg", job.reply - 1, "-c", requests * (prompt + job.reply) + 256]
        command = map(str, self.command + sizes)
        output = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
        heads, _, figures = (line.split("|") for line in output.splitlines() if line.startswith("|"))
        seconds = dict(zip(map(str.strip, heads), figures, strict=True))
        times = float(seconds["T_PP s"]) + np.linspace(0, float(seconds["T_TG s"]), job.reply)
        return [times.tolist()] * requests, [[]] * requests
