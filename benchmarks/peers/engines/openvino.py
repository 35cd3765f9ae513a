"""OpenVINO GenAI, through its continuous batching or through its pipeline with plain attention."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai

from peers.engines import Recorder


def convert(model, folder):
    export = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino", "--model", model.source]
    weights = ["--weight-format", "int8"]
    if model.quant == "int4":  # groups of 64 divide every width
        weights = ["--weight-format", "int4", "--sym", "--ratio", "1", "--group-size", "64"]
    subprocess.run([*export, "--task", "text-generation-with-past", *weights, folder], check=True)


class Engine:
    version = genai.__version__.partition("-")[0]

    def __init__(self, model, folder, threads, paged=True, prefix_cache=False, **properties):
        properties["INFERENCE_NUM_THREADS"] = threads
        self.paged, self.speculates, self.next_id = paged, "prompt_lookup" in properties, 0
        if paged:
            scheduler = genai.SchedulerConfig()
            scheduler.cache_size, scheduler.max_num_batched_tokens = 1, 512
            scheduler.enable_prefix_caching = prefix_cache
            self.pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
        else:
            self.pipeline = genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND="SDPA", **properties)

    def run(self, job):
        config = genai.GenerationConfig(max_new_tokens=job.reply, ignore_eos=True)
        if self.speculates:
            config.num_assistant_tokens, config.max_ngram_size = 5, 3
        return self._run_paged(job, config) if self.paged else self._run_plain(job, config)

    def _run_paged(self, job, config):
        recorder, handles = Recorder(job), []

        def step():
            self.pipeline.step()
            for request, handle in enumerate(handles):
                while handle.can_read():
                    for output in handle.read().values():
                        for token in output.generated_ids:
                            recorder.note(request, token)

        for prompt in job.prompts:
            self.next_id += 1
            handles.append(self.pipeline.add_request(self.next_id, ov.Tensor(np.array([prompt])), config))
            while job.shared and not recorder.tokens[0]:  # the others then find the prefix in its cache
                step()
        while self.pipeline.has_non_finished_requests():
            step()
        return recorder.result()

    def _run_plain(self, job, config):
        """It streams only a single request, so the times are its own."""
        prompts = np.array(job.prompts)
        result = self.pipeline.generate(
            genai.TokenizedInputs(ov.Tensor(prompts), ov.Tensor(np.ones_like(prompts))), config
        )
        stamps = np.array(result.perf_metrics.raw_metrics.m_new_token_times)
        times = (stamps - stamps[0] + result.perf_metrics.get_ttft().mean) / 1000
        return [times.tolist()] * len(prompts), result.tokens
