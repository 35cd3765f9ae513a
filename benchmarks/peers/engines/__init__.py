"""One module for each engine, imported only in that engine's environment. Each has:

convert(model, folder)          makes the engine's files for a model, once
Engine(model, folder, threads, **settings)
    .version
    .run(job) -> times, tokens  for each request, the seconds from the start to each token, and the tokens
"""

import time


class Recorder:
    def __init__(self, job):
        self.times = [[] for _ in job.prompts]
        self.tokens = [[] for _ in job.prompts]
        self.started = time.perf_counter()

    def note(self, request, token):
        self.times[request].append(time.perf_counter() - self.started)
        self.tokens[request].append(int(token))

    def result(self):
        return self.times, self.tokens
