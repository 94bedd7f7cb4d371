"""A real vLLM server on loopback and on the CPU. It runs in the environment that `make test-vllm` builds."""

import contextlib
import sys
import uuid

import openai
import psutil

from blockmark_stream.vllm import ACCOUNT_HEADER
from dev.deployment import BLOCKMARK, Api, Service
from dev.local_kafka import free_port, wait_until
from dev.vllm_on_cpu import ENVIRONMENT

_ON_CPU = ["--dtype", "float32", "--enforce-eager", '-cc.custom_ops=["none"]', "--block-size", 32]
_SIZES = ["--max-model-len", 256, "--max-num-seqs", 16, "--max-num-batched-tokens", 256]
PLAIN_VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]


class LocalVllm(Api, contextlib.AbstractContextManager):
    """`marking` has the options of `blockmark vllm`. With None, it is vLLM alone. `options` are vLLM's."""

    def __init__(self, folder, model, marking, *options, cache_bytes=250_000_000, env=None):
        self.host, self._headers = f"127.0.0.1:{free_port()}", {}
        program = PLAIN_VLLM if marking is None else [BLOCKMARK, "vllm", *marking, "--"]
        place = ["--host", "127.0.0.1", "--port", self.host.split(":")[1], "--kv-cache-memory-bytes", cache_bytes]
        log = folder / f"vllm-{uuid.uuid4().hex[:8]}.log"
        self.service = Service([*program, model, *place, *_ON_CPU, *_SIZES, *options], log, ENVIRONMENT | (env or {}))

    def __enter__(self):
        try:
            self.service.wait_for("Application startup complete", seconds=600)
            wait_until(self._answers, "vLLM's port")
        except BaseException:
            self.__exit__()
            raise
        return self

    def _answers(self):
        with contextlib.suppress(ConnectionError):
            return self.call("GET", "/health")[0] == 200

    def __exit__(self, *_):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self.service.process.pid).children(recursive=True):
                process.kill()
        self.service.kill()

    def client(self, account=None, **headers):
        """An unmodified OpenAI client, with the header that a gateway would set."""
        headers |= {ACCOUNT_HEADER: account} if account else {}
        url = f"http://{self.host}/v1"
        return openai.OpenAI(base_url=url, api_key="none", default_headers=headers, max_retries=0, timeout=900)
