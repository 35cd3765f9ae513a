"""Stands in for the tensorrtllm backend, with its tensors. It says a script, then its last token again and again.

The script is the prompt after the first token. Each request's inputs and its end go to calls.jsonl.
"""

import json
import threading
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton

LAST = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
FAILING_SEED = 13


class TritonPythonModel:
    def initialize(self, args):
        self.stops = {}
        self.calls = (Path(args["model_repository"]).parent / "calls.jsonl").open("a", buffering=1)

    def execute(self, requests):
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy()[0].tolist() for tensor in request.inputs()}
            sender = request.get_response_sender()
            if inputs.get("stop"):
                self.stops[request.request_id()].set()
                sender.send(triton.InferenceResponse([]), flags=LAST)
            elif inputs.get("seed") == FAILING_SEED:
                sender.send(triton.InferenceResponse(error=triton.TritonError("out of luck")), flags=LAST)
            else:
                stop = self.stops[request.request_id()] = threading.Event()
                threading.Thread(target=self.reply, args=(inputs, sender, stop)).start()

    def reply(self, inputs, sender, stop):
        script, (ends, _) = inputs["input_ids"][1:], inputs["stop_words_list"]
        for count in range(inputs["request_output_len"]):
            token = script[min(count, len(script) - 1)]
            outputs = {"output_ids": [[[token]]], "sequence_length": [[1]]}
            sender.send(triton.InferenceResponse([triton.Tensor(name, np.int32(x)) for name, x in outputs.items()]))
            if token in ends or stop.wait(0.01):
                break
        self.calls.write(json.dumps({"inputs": inputs, "was_stopped": stop.is_set()}) + "\n")
        sender.send(flags=LAST)
