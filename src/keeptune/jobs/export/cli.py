import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from keeptune.setup import flags, output

if TYPE_CHECKING:
    from keeptune.jobs.export.run import ExportResult
    from keeptune.reporting.report import Report


def export(
    run: Annotated[str, Argument(metavar="RUN", help="A run folder, or the folder of a model or adapter.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    to: Annotated[
        str, Option(metavar="hf|ollama|gguf", help="For transformers and vLLM, for Ollama, or for llama.cpp.")
    ] = "hf",
    dtype: Annotated[
        str | None, Option(metavar="NAME", help="float32, bfloat16 or float16. Default for hf: the base's.")
    ] = None,
    quantize: Annotated[
        str | None, Option(metavar="TYPE", help="For gguf and ollama: f16, q8_0, q4_k_m and others.")
    ] = None,
    system: Annotated[
        str | None, Option(metavar="TEXT", help="The default system prompt. Default: the run's.")
    ] = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    json: flags.Json = False,
) -> None:
    """Write RUN's model as a server loads it, with its chat template, stop tokens and system prompt."""
    output.show(output.call("export", locals()), _report, json, {})


def _report(result: "ExportResult") -> "Report":
    from rich.filesize import decimal

    from keeptune.reporting.blocks import Pairs
    from keeptune.reporting.formats import clipped
    from keeptune.reporting.report import Report

    rows = [("Weights", f"{result.precision}, {decimal(result.size)}")]
    if result.update_kept is not None:
        rows.append(("Update", f"{result.update_kept:.1%} of it is left after rounding"))
    if result.system:
        rows.append(("System", clipped(result.system, 200)))
    folder = Path(result.folder)
    commands = {
        "hf": ["vllm", "serve", str(folder)],
        "ollama": ["ollama", "create", "NAME", "-f", str(folder / "Modelfile")],
        "gguf": ["llama-server", "-m", str(folder / "model.gguf")],
    }
    serve = f"To serve it: {shlex.join(commands[result.to])}"
    return Report("", body=Pairs(rows), paths={"Folder": folder}, postscript=serve)
