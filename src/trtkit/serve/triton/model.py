"""The model that Triton Inference Server's Python backend runs. Only that server can import it."""

from __future__ import annotations

import json
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from numpy.typing import NDArray

from trtkit.errors import TrtkitError
from trtkit.llm import LLM
from trtkit.runtime.config import parse_options
from trtkit.runtime.shared import SharedEngine
from trtkit.serve.call import ClientCall
from trtkit.serve.limits import DEFAULT_MAX_BODY_BYTES, DEFAULT_MAX_QUEUE
from trtkit.serve.metrics import SECONDS_BUCKETS, Kind, Metrics
from trtkit.serve.service import Overloaded, Service
from trtkit.serve.triton.backend_engine import BackendEngine
from trtkit.serve.triton.contract import BACKEND_MODEL, ENGINE, VERSION
from trtkit.serve.triton.inputs import Inputs, read_inputs

_LAST = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_POLL_SECONDS = 0.25  # Triton does not announce a cancellation, and each question is a trip to its process
_PYTHON_BACKENDS_OWN = ("EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS")  # parameters that are not for trtkit
_UPDATES = {"counter": "increment", "gauge": "set", "histogram": "observe"}


class TritonPythonModel:
    """`execute` only hands over. The service's thread runs the steps, and a third thread sends what they yield."""

    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        texts = {name: entry["string_value"] for name, entry in parameters.items() if name not in _PYTHON_BACKENDS_OWN}
        options = parse_options(texts, max_queue=int, share_prefixes=bool)
        max_queue = options.pop("max_queue", DEFAULT_MAX_QUEUE)
        self._shares_prefixes = options.pop("share_prefixes", False)
        self._name, folder = args["model_name"], Path(args["model_repository"])
        self._families: list[Any] = []  # a metric must not outlive its family
        self._metric_lock = threading.Lock()
        self._senders: dict[ClientCall, Any] = {}
        self._news: SimpleQueue[ClientCall | None] = SimpleQueue()

        with ExitStack() as stack:
            if (own := folder / args["model_version"] / ENGINE).exists():
                loras = {name: own.parent / path for name, path in options.pop("loras", {}).items()}
                llm = stack.enter_context(LLM(own, loras=loras, **options))
                self._service = Service(llm.shared, llm.tokenizer, max_queue)
            else:
                engine = BackendEngine(folder.parent / BACKEND_MODEL / VERSION / ENGINE, options)
                self._service = Service(stack.enter_context(closing(SharedEngine(engine))), engine.tokenizer, max_queue)
            self._metrics = Metrics(self._service, self._make_metric)
            self._metrics.refresh_gauges()
            self._resources = stack.pop_all()
        self._thread = threading.Thread(target=self._send_all, name="trtkit-sender", daemon=True)
        self._thread.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            tensors = {tensor.name(): tensor.as_numpy().flatten() for tensor in request.inputs()}
            size = sum(map(_size, tensors.values()))
            self._service.threads_for(size).submit(self._take_in, tensors, request.parameters(), size, sender)

    def finalize(self) -> None:
        self._service.close()
        self._service.finish_preparing()
        self._news.put(None)
        self._thread.join()
        self._resources.close()
        del self._metrics

    def _take_in(self, tensors: dict[str, NDArray[Any]], parameters: str, size: int, sender: Any) -> None:
        try:
            if size > DEFAULT_MAX_BODY_BYTES:
                raise TrtkitError(f"The inputs are over this model's limit of {DEFAULT_MAX_BODY_BYTES:,} bytes.")
            inputs = read_inputs(
                {name: values.tolist() for name, values in tensors.items()}, json.loads(parameters or "{}")
            )
            self._submit(inputs, sender)
        except TrtkitError as error:
            self._metrics.count_refusal()
            code = triton.TritonError.UNAVAILABLE if isinstance(error, Overloaded) else triton.TritonError.INVALID_ARG
            _send_error(sender, str(error), code)
        except Exception as error:  # whatever it was, the client must not be left waiting
            _send_error(sender, f"The request failed: {error!r}", triton.TritonError.INTERNAL)

    def _submit(self, inputs: Inputs, sender: Any) -> None:
        # Triton does not say who is calling, so a request that names no salt gets one of its own.
        salt = None if self._shares_prefixes else secrets.token_hex(32)
        if inputs.cache_salt:
            salt = sha256(inputs.cache_salt.encode()).hexdigest()
        call = self._service.prepare([inputs.prompt], inputs.params, inputs.streams, salt)
        self._service.submit(call, partial(self._news.put, call))
        # Only now, since a refusal closes the sender, and the other thread must not ask a closed one about cancelling.
        self._senders[call] = sender
        if call.streams or call.outcome:
            self._news.put(call)  # it may have had news before it had a sender

    def _send_all(self) -> None:
        next_poll = 0.0
        while True:
            with suppress(Empty):
                if (call := self._news.get(timeout=_POLL_SECONDS)) is None:
                    return
                self._send(call)
            # Nothing is asked of an idle Triton: it may be unloading the model, and would then never answer.
            if self._senders and time.monotonic() >= next_poll:
                for call, sender in self._senders.copy().items():
                    if sender.is_cancelled():
                        self._service.cancel(call)
                self._metrics.refresh_gauges()
                next_poll = time.monotonic() + _POLL_SECONDS

    def _send(self, call: ClientCall) -> None:
        if (sender := self._senders.get(call)) is None:
            return  # its last piece went out with an earlier one, or `_submit` will bring it up again
        outcome = call.outcome  # read first: no piece comes after it
        if outcome:
            del self._senders[call]
            self._metrics.count(call)
            if not self._senders:
                self._metrics.refresh_gauges()  # while the open response still keeps the model loaded
        try:
            if outcome == "cancelled":
                _send_error(sender, "The request was cancelled.", triton.TritonError.CANCELLED)
            elif outcome == "refused":
                _send_error(sender, str(call.error), triton.TritonError.INVALID_ARG)
            elif outcome == "failed":
                _send_error(sender, str(call.error), triton.TritonError.INTERNAL)
            else:
                text = "".join(piece.text for piece in call.take())
                if outcome:
                    reason = str(call.finish_reason)
                    sender.send(_response(text_output=text, finish_reason=reason), flags=_LAST)
                elif text:
                    sender.send(_response(text_output=text))
        except triton.TritonModelException as error:  # one client's trouble must not end this thread
            triton.Logger.log_warn(f"A response could not be sent: {error}")
            self._service.cancel(call)

    def _make_metric(self, kind: Kind, name: str, description: str) -> Callable[[float], None]:
        family = triton.MetricFamily(
            name=name, description=description, kind=getattr(triton.MetricFamily, kind.upper())
        )
        self._families.append(family)
        buckets = {"buckets": list(SECONDS_BUCKETS)} if kind == "histogram" else {}
        metric = family.Metric(labels={"model": self._name}, **buckets)

        def update(value: float) -> None:
            with self._metric_lock:  # two updates at once free each other's message, and Triton dies reading it
                getattr(metric, _UPDATES[kind])(value)

        return update


def _size(values: NDArray[Any]) -> int:
    return values.nbytes + (sum(map(len, values)) if values.dtype == object else 0)


def _response(**texts: str) -> Any:
    tensors = [triton.Tensor(name, np.array([text.encode()], object)) for name, text in texts.items()]
    return triton.InferenceResponse(tensors)


def _send_error(sender: Any, message: str, code: Any) -> None:
    sender.send(triton.InferenceResponse(error=triton.TritonError(message, code)), flags=_LAST)
