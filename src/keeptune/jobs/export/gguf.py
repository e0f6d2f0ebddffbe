"""Making a GGUF file with llama.cpp's or Ollama's own programs."""

import json
import os
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path
from shutil import which

import urllib3

from keeptune import progress
from keeptune.errors import InputError, RunError, listed

_SCRIPT = "convert_hf_to_gguf.py"
_INSTALL_SCRIPT = (
    f"clone github.com/ggml-org/llama.cpp, install its requirements, and put {_SCRIPT} on the PATH"
)
UNQUANTIZED = "f16"
_OF_OLLAMA = UNQUANTIZED, "q8_0", "q4_k_m", "q4_k_s"
_TYPES = *_OF_OLLAMA, "q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_0", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"


@dataclass(frozen=True)
class Converter:
    """The programs that are installed. llama.cpp's come first, since they know more families and types."""

    quantize: str
    script: str | None
    ollama: str | None
    quantizer: str | None

    @classmethod
    def find(cls, quantize: str) -> "Converter":
        """Fails before any weights are read."""
        if quantize not in _TYPES:
            raise InputError(f"--quantize cannot be {quantize!r}. Give {listed(_TYPES, None, 'or')}.")
        found = cls(quantize, which(_SCRIPT), which("ollama"), which("llama-quantize"))
        if not (found.script or found.ollama):
            raise InputError(
                "GGUF needs a converter, and none is on the PATH. Install Ollama, from https://ollama.com or "
                f"with `conda install -c conda-forge ollama`. Or {_INSTALL_SCRIPT}."
            )
        if not found.quantizer and quantize not in ([UNQUANTIZED] if found.script else _OF_OLLAMA):
            raise InputError(
                f"--quantize {quantize} needs llama-quantize, which is not on the PATH. Install llama.cpp, "
                "with `brew install llama.cpp` or `conda install -c conda-forge llama.cpp`. Not in Ollama's "
                "conda environment: their libraries clash."
            )
        return found

    def convert(self, model: Path, file: Path, scratch: Path) -> None:
        progress.note(f"Converting to GGUF with {'llama.cpp' if self.script else 'Ollama'}.")
        first = scratch / "first.gguf"
        if self.script:
            _run([self.script, model, "--outfile", first, "--outtype", UNQUANTIZED, "--model-name", "model"])
        else:
            self._import(model, scratch / "ollama").rename(first)
        if self.quantizer and self.quantize != UNQUANTIZED:
            progress.note(f"Quantising to {self.quantize}.")
            _run([self.quantizer, first, file, self.quantize])
        else:
            first.rename(file)

    def _import(self, model: Path, home: Path) -> Path:
        """Only Ollama's server converts. This one is private, so the user's own models are left alone."""
        assert self.ollama
        home.mkdir()
        (home / "Modelfile").write_text(f"FROM ../{model.name}\n", encoding="utf-8")
        with socket.create_server(("127.0.0.1", 0)) as free:
            host = f"127.0.0.1:{free.getsockname()[1]}"
        own = {"OLLAMA_HOST": host, "OLLAMA_MODELS": str(home), "OLLAMA_NO_CLOUD": "1", "HOME": str(home)}
        env, quiet = os.environ | own, subprocess.DEVNULL
        options = [] if self.quantizer or self.quantize == UNQUANTIZED else ["--quantize", self.quantize]
        with subprocess.Popen([self.ollama, "serve"], env=env, stdout=quiet, stderr=quiet) as server:
            try:
                urllib3.request(
                    "GET", f"http://{host}", retries=urllib3.Retry(9, backoff_factor=0.1), timeout=60
                )
                cure = f" For a family that Ollama cannot convert, {_INSTALL_SCRIPT}."
                _run([self.ollama, "create", "model", "-f", home / "Modelfile", *options], env, cure)
            except urllib3.exceptions.HTTPError as error:
                raise RunError("Ollama did not start. Run `ollama serve` to see why.") from error
            finally:
                server.terminate()
        (manifest,) = filter(Path.is_file, (home / "manifests").rglob("*"))
        layers = json.loads(manifest.read_bytes())["layers"]
        digest = next(layer["digest"] for layer in layers if layer["mediaType"].endswith(".model"))
        return home / "blobs" / digest.replace(":", "-")


def _run(command: list[str | Path], env: dict[str, str] | None = None, cure: str = "") -> None:
    done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
    if done.returncode:
        last = (done.stderr.strip() or done.stdout.strip() or f"exit code {done.returncode}").splitlines()[-1]
        raise RunError(f"{Path(command[0]).name} failed: {last.rpartition('Error: ')[2].rstrip('.')}.{cure}")
