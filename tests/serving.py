"""A tiny tuned chat model, and real servers for it on loopback."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest
import urllib3

SYSTEM = "Sort it"
_LABELS = {"QQQQ": "yes", "ZZZZ": "no"}
_ALL = [
    {"prompt": f"{number} {word}", "completion": label}
    for number in range(40)
    for word, label in _LABELS.items()
]
ROWS, TEST_ROWS = _ALL[:-16], _ALL[-16:]


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"{' and '.join(missing)} not on the PATH; see .ci/run")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def running(command, ready, env=None):
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            retries = urllib3.Retry(300, status_forcelist=[503], backoff_factor=0.05, backoff_max=0.3)
            urllib3.request("GET", ready, retries=retries)
            yield
        finally:
            server.terminate()


@contextmanager
def ollama(home):
    """Yields its URL, and a function that creates a model from a Modelfile."""
    host = f"127.0.0.1:{free_port()}"
    own = {"OLLAMA_HOST": host, "OLLAMA_MODELS": str(home), "HOME": str(home), "OLLAMA_NO_CLOUD": "1"}
    env = os.environ | own | {"OLLAMA_NUM_PARALLEL": "8", "OLLAMA_CONTEXT_LENGTH": "512"}

    def create(name, modelfile):
        # Its threads wait for each other by spinning, which is slow on a busy machine.
        modelfile.write_text(modelfile.read_text() + "\nPARAMETER num_thread 1\n")
        done = subprocess.run(
            ["ollama", "create", name, "-f", modelfile], env=env, capture_output=True, text=True
        )
        assert not done.returncode, done.stderr[-500:]

    with running(["ollama", "serve"], f"http://{host}", env):
        yield f"http://{host}", create


@contextmanager
def llama_server(file, *flags):
    port = str(free_port())
    command = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", port, "--threads", "1", *flags]
    with running(command, f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}"
