from importlib.metadata import version

from peers.engines import Recorder
from trtkit import LLM, SamplingParams


class Engine:
    version = version("trtkit")

    def __init__(self, model, folder, threads, prompt_lookup=False, **settings):
        self.llm = LLM(model.engine, device="cpu", threads=threads, prompt_lookup=prompt_lookup, **settings)

    def run(self, job):
        params = SamplingParams(max_tokens=job.reply, temperature=job.temperature, top_p=job.top_p, ignore_eos=True)
        recorder = Recorder(job)
        for piece in self.llm.generate(job.prompts, params, stream=True):
            for token in piece.outputs[0].token_ids:
                recorder.note(piece.index, token)
        return recorder.result()
