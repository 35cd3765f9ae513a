"""transformers, in a bare loop around the model's forward pass. It has no 8-bit format of its own for a CPU."""

import torch
import transformers

from peers.engines import Recorder


class Engine:
    version = transformers.__version__

    def __init__(self, model, folder, threads, dtype):
        torch.set_num_threads(threads)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model.source, dtype=getattr(torch, dtype))

    @torch.inference_mode()
    def run(self, job):
        tokens, cache = torch.tensor(job.prompts), None
        recorder = Recorder(job)
        if job.shared:
            cache = self.model(tokens[:1, : job.shared], logits_to_keep=1).past_key_values
            cache.batch_repeat_interleave(len(tokens))
            tokens = tokens[:, job.shared :]
        for _ in range(job.reply):
            output = self.model(tokens, past_key_values=cache, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values
            for request, [token] in enumerate(tokens.tolist()):
                recorder.note(request, token)
        return recorder.result()
