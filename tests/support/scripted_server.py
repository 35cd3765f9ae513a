"""The OpenAI server in a thread, on a model that writes what a test tells it to."""

import socket
import threading
import time
from contextlib import closing, contextmanager

import numpy as np
import uvicorn

from support.servers import HOST, Server, wait_until
from trtkit.errors import TrtkitError
from trtkit.model.limits import Limits
from trtkit.runtime.engine import Engine
from trtkit.runtime.kv_cache.config import PoolConfig
from trtkit.runtime.sampling import reduce_logits
from trtkit.runtime.shared import SharedEngine
from trtkit.serve.openai.app import ApiSettings, make_app
from trtkit.serve.service import Service


class ScriptedModel:
    """Where a mask rules out the script's token, it ends the reply if it may."""

    overlaps = False

    def __init__(self, tokenizer):
        self.pools, self.tokenizer, self.end = [PoolConfig(1024)], tokenizer, min(tokenizer.end_token_ids)
        self.service, self.in_lockstep = None, False
        self.write("")

    def write(self, text, then_fails=False):
        self.script, self.fails = self.tokenizer.encode(text, add_special_tokens=False), then_fails

    def submit(self, chunks):
        self._wait_for_readers()
        logits = np.zeros((sum(chunk.num_logit_rows for chunk in chunks), self.tokenizer.size), np.float32)
        logits[:, self.end] = 50
        for row, sampling in enumerate(sampling for chunk in chunks for sampling in chunk.samples):
            self.prompt = self.tokenizer.decode(sampling.history[: sampling.prompt_length])
            if (position := len(sampling.history) - sampling.prompt_length) < len(self.script):
                logits[row, self.script[position]] = 100
            elif self.fails:
                raise TrtkitError("The script has run out.")
        output = reduce_logits(logits, chunks)
        return lambda: output

    def close(self):
        pass

    def _wait_for_readers(self):
        """With `in_lockstep`, each token of a stream is sent before the next is made."""
        while self.in_lockstep and any(call.streams and call.backlog for call in self.service._calls):
            time.sleep(0)


@contextmanager
def scripted_server(tokenizer):
    """Yields the server and its model."""
    model = ScriptedModel(tokenizer)
    engine = Engine(model, Limits(4, 8192, 8192), vocab_size=tokenizer.size, end_tokens=[model.end])
    with socket.create_server((HOST, 0)) as listener, closing(Service(SharedEngine(engine), tokenizer)) as service:
        model.service = service
        app = make_app(service, ApiSettings("scripted", (), 2**22, share_prefixes=False, log_requests=False))
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", loop="asyncio"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield Server(None, {"http": listener.getsockname()[1]}, None), model
        finally:
            server.should_exit = True
            thread.join()
