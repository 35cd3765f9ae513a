"""llama.cpp through its C interface, driven as its own batched benchmark drives it."""

import ctypes
import json
from pathlib import Path

import llama_cpp as api
import numpy as np

from peers.engines import Recorder
from peers.rows import GGUF_TYPES

BATCH = 2048  # llama.cpp's default, which it splits into passes of 512


def convert(model, folder):
    """By llama.cpp's own converter and quantizer. The head has 8 bits beside 4-bit layers, as trtkit's has."""
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    source, whole = Path(model.source), folder / "BF16.gguf"
    config = ModelBase.load_hparams(source, False)
    if config["model_type"] == "nemotron_h":  # transformers' defaults would make it an expert model
        config = json.loads((source / "config.json").read_text())
    converter = get_model_class(get_model_architecture(config, ModelType.TEXT))
    converter.no_mtp = True

    def no_vocabulary(self):  # prompts are token ids
        self.gguf_writer.add_tokenizer_model("none")
        self.gguf_writer.add_vocab_size(config["vocab_size"])

    converter.set_vocab = no_vocabulary
    converter(source, gguf.LlamaFileType.MOSTLY_BF16, whole, hparams=config).write()
    if model.quant not in GGUF_TYPES:
        return
    for name in GGUF_TYPES[model.quant]:
        if "_K" in name and config["hidden_size"] % 256:
            continue
        params = api.llama_model_quantize_default_params()
        params.ftype, params.pure = gguf.LlamaFileType[f"MOSTLY_{name}"], True
        params.output_tensor_type = params.token_embedding_type = gguf.GGMLQuantizationType.Q8_0
        if status := api.llama_model_quantize(bytes(whole), bytes(folder / f"{name}.gguf"), ctypes.byref(params)):
            raise RuntimeError(f"llama_model_quantize returned {status}")
    whole.unlink()


class Engine:
    version = f"as in llama-cpp-python {api.__version__}"

    def __init__(self, model, folder, threads, file, flash_attention, unified=False):
        api.llama_backend_init()
        self.model = api.llama_model_load_from_file(bytes(folder / file), api.llama_model_default_params())
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))
        self.batch = api.llama_batch_init(BATCH, 0, 1)
        self.threads, self.flash_attention, self.unified = threads, flash_attention, unified
        self.context = self.shape = None

    def run(self, job):
        self._make_room(job)
        memory, pick = api.llama_get_memory(self.context), self._picker(job)
        api.llama_memory_clear(memory, False)
        recorder, requests = Recorder(job), range(len(job.prompts))

        def feed(entries):
            for start in range(0, len(entries), BATCH):
                part = entries[start : start + BATCH]
                self._decode(part)
                for row, (request, _, _, draws) in enumerate(part):
                    if draws:
                        recorder.note(request, pick(row))

        if job.shared:
            feed([(0, position, token, False) for position, token in enumerate(job.prompts[0][: job.shared])])
            for request in requests[1:]:
                api.llama_memory_seq_cp(memory, 0, request, -1, -1)
        feed(
            [
                (request, position, prompt[position], position == len(prompt) - 1)
                for request, prompt in enumerate(job.prompts)
                for position in range(job.shared, len(prompt))
            ]
        )
        for step in range(job.reply - 1):
            feed([(i, len(job.prompts[i]) + step, recorder.tokens[i][-1], True) for i in requests])
        return recorder.result()

    def _make_room(self, job):
        """A context that just fits, kept for the next round so that its pages are warm."""
        requests, length = len(job.prompts), len(job.prompts[0]) + job.reply
        shape = (requests, -(-length // 256) * 256)
        if shape == self.shape:
            return
        if self.context:
            api.llama_free(self.context)
        params = api.llama_context_default_params()
        params.n_seq_max, params.n_ctx, params.n_batch = requests, requests * shape[1], BATCH
        params.n_threads = params.n_threads_batch = self.threads
        params.flash_attn_type, params.kv_unified = int(self.flash_attention), self.unified or bool(job.shared)
        self.context, self.shape = api.llama_init_from_model(self.model, params), shape

    def _decode(self, entries):
        batch = self.batch
        for row, (request, position, token, draws) in enumerate(entries):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, draws
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, request
        batch.n_tokens = len(entries)
        if status := api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")

    def _picker(self, job):
        if not job.temperature:  # faster than its greedy sampler, which first copies every logit into a list
            return lambda row: np.ctypeslib.as_array(
                api.llama_get_logits_ith(self.context, row), (self.vocab_size,)
            ).argmax()
        chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_temp(job.temperature))
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_top_p(job.top_p, 1))
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_dist(0))
        return lambda row: api.llama_sampler_sample(chain, self.context, row)
