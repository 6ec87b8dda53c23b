"""Starts `vllm serve`."""

import importlib.util
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import httpx
import psutil

from ctx_engine.request.errors import InputError, get_install_hint
from ctx_engine.vllm import CPU_VARIABLE, ENABLE_VARIABLE

START_TIMEOUT = 1800  # seconds, a model's download and compilation included
LOCAL_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
if os.environ.get("HF_HUB_ETAG_TIMEOUT", "").isdecimal():  # httpcore2 raises OverflowError above 24 days
    LOCAL_ENVIRONMENT["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ["HF_HUB_ETAG_TIMEOUT"]), 2_000_000))
# The last line of a traceback, after vLLM's process and log prefixes; or argparse's error.
_ERROR_LINE = re.compile(r"(?:^|[)\]] )((?:[\w.]*(?:Error|Exception)\b: |[\w. ]+: error: |  Value error, ).*)", re.M)


def build_vllm_command(*arguments: str) -> list[str]:
    if importlib.util.find_spec("vllm") is None:
        raise InputError("vllm", f"not installed; {get_install_hint('vllm')}")
    return [sys.executable, "-m", "vllm.entrypoints.cli.main", *arguments]


def find_free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def list_gpus() -> list[str]:
    """Returns each NVIDIA GPU's name and driver version."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    result = subprocess.run(query, capture_output=True, text=True)
    return result.stdout.splitlines() if result.returncode == 0 else []


@dataclass(frozen=True)
class Server:
    url: str
    log: Path
    process: subprocess.Popen[bytes]

    def wait_until_ready(self) -> Self:
        deadline = time.monotonic() + START_TIMEOUT
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health", trust_env=False).is_success:
                    return self
            time.sleep(0.2)
        # The cause comes first. The log ends with the other processes' reports of that failure.
        text = self.log.read_text(errors="replace")
        errors = "\n".join(list(dict.fromkeys(_ERROR_LINE.findall(text)))[:5]) or text[-3000:]
        with tempfile.NamedTemporaryFile("w", prefix="ctx-engine-", suffix=".log", delete=False) as copy:
            copy.write(text)
        raise InputError("vllm", f"the server did not start; its log is {copy.name}\n{errors}")


@contextmanager
def start_local_server(
    model: str, flags: Sequence[str] = (), *, plugin: bool = True, env: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Yields a private server on the loopback interface, still starting. Without `plugin` it is stock vLLM."""
    port = find_free_port()
    command = build_vllm_command("serve", model, *flags, "--host", "127.0.0.1", "--port", str(port))
    environment = {
        **os.environ,
        **LOCAL_ENVIRONMENT,
        ENABLE_VARIABLE: str(int(plugin)),
        CPU_VARIABLE: "1",
        **(env or {}),
    }
    environment.pop("VLLM_API_KEY", None)
    if "VLLM_PLUGINS" in environment:
        environment["VLLM_PLUGINS"] += ",ctx_engine"
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, stdin=subprocess.DEVNULL)
        try:
            yield Server(f"http://127.0.0.1:{port}", Path(log.name), process)
        finally:
            with suppress(psutil.NoSuchProcess):
                children = psutil.Process(process.pid).children(recursive=True)
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(15)
                for child in psutil.wait_procs(children, timeout=2)[1]:
                    child.kill()
            process.kill()
            process.wait()
