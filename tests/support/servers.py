"""Starts trtkit's servers on loopback, and talks to them."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

HOST = "127.0.0.1"
TRTKIT = (sys.executable, "-m", "trtkit")


@dataclass
class Server:
    process: subprocess.Popen
    ports: dict
    log: Path

    @contextmanager
    def opened(self, path, body=None, headers=None, port="http", method=None):
        """Yields the connection once the request is sent. Leaving the block disconnects."""
        with closing(HTTPConnection(HOST, self.ports[port], timeout=300)) as connection:
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
            yield connection

    def ask(self, path, body=None, **options):
        """The status and the text."""
        with self.opened(path, body, **options) as connection, connection.getresponse() as response:
            return response.status, response.read().decode()

    def metric(self, name, **options):
        _, text = self.ask("/metrics", port="metrics", **options)
        [value] = (s.value for family in text_string_to_metric_families(text) for s in family.samples if s.name == name)
        return value

    def wait_for(self, **metrics):
        wait_until(lambda: all(self.metric(f"trtkit_{name}") == value for name, value in metrics.items()))


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def events(text):
    lines = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def free_ports(*names):
    with ExitStack() as stack:
        return {name: stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for name in names}


@contextmanager
def started(words, ports, ready_path, env=None):
    with tempfile.NamedTemporaryFile(prefix="trtkit-server-") as log:
        process = subprocess.Popen(list(map(str, words)), stdout=log, stderr=log, env=env)
        server = Server(process, ports, Path(log.name))

        def is_ready():
            assert process.poll() is None, server.log.read_text()[-4000:]
            with suppress(ConnectionError):
                for port in ports.values():  # Triton opens them one after another
                    socket.create_connection((HOST, port)).close()
                return server.ask(ready_path)[0] == 200

        try:
            wait_until(is_ready, 300)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(40)
            finally:
                process.kill()


def openai_server(model, *options):
    port = free_ports("http")["http"]
    return started([*TRTKIT, "serve", model, "--port", port, *options], {"http": port, "metrics": port}, "/health")


def triton_server(repository):
    ports = free_ports("http", "grpc", "metrics")
    flags = [f"--{name}-port={port}" for name, port in ports.items()]
    return started([*TRTKIT, "triton", repository, *flags], ports, "/v2/health/ready")
