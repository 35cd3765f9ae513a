import json

import ctranslate2

from peers.engines import Recorder


def convert(model, folder):
    ctranslate2.converters.TransformersConverter(model.source).convert(str(folder), quantization="int8", force=True)


class Engine:
    version = ctranslate2.__version__

    def __init__(self, model, folder, threads):
        self.generator = ctranslate2.Generator(str(folder), compute_type="int8", intra_threads=threads)
        self.vocabulary = json.loads((folder / "vocabulary.json").read_text())

    def run(self, job):
        prompts = [[self.vocabulary[token] for token in prompt] for prompt in job.prompts]
        recorder = Recorder(job)
        self.generator.generate_batch(
            [prompt[job.shared :] for prompt in prompts],
            static_prompt=prompts[0][: job.shared] or None,
            cache_static_prompt=False,
            include_prompt_in_result=False,  # or it would take the prompt a token at a time
            max_length=job.reply,
            end_token=[],
            callback=lambda step: recorder.note(step.batch_id, step.token_id),
        )
        return recorder.result()
