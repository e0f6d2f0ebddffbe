"""`keeptune export`: a tuned model in the form that a server loads."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from keeptune import progress
from keeptune.errors import InputError, KeeptuneError, listed
from keeptune.inputs.encode import Encoder
from keeptune.inputs.system_prompt import default_system, with_default_system
from keeptune.jobs.export.gguf import UNQUANTIZED, Converter
from keeptune.jobs.export.modelfile import modelfile
from keeptune.jobs.export.weights import write_rounded
from keeptune.models import files, k_adapter
from keeptune.models.export import save_model, stop_at
from keeptune.models.extras import PROCESSOR_TEMPLATE
from keeptune.models.placement import choose_placement
from keeptune.models.portable import copy_processor_template, editing, make_portable
from keeptune.models.source import ModelSource
from keeptune.reporting.card import exported_card, model_card
from keeptune.runs.atomic import replacing
from keeptune.runs.checksums import CONTENTS_FILE, record_contents
from keeptune.runs.folder import RunFolder, hashed
from keeptune.runs.records import Record
from keeptune.setup.origin import run_of, starting_model
from keeptune.setup.run import guarded
from keeptune.setup.serving import generation_settings
from keeptune.setup.sharing import CARD, names_in, renewed_card, shared_files

_TARGETS = "hf", "ollama", "gguf"
_DTYPES = "float32", "bfloat16", "float16"
_GGUF = "model.gguf"
_LEAST_KEPT = 0.9  # of the update


class ExportResult(Record):
    to: str
    folder: str
    precision: str  # a dtype, or a type of GGUF
    size: int  # bytes
    update_kept: float | None  # the share that rounding left; None with no base to compare, or if quantised
    system: str | None  # the template's default
    warnings: list[str]


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    to: str = "hf",
    dtype: str | None = None,
    quantize: str | None = None,
    system: str | None = None,
    trust_remote_code: bool = False,
) -> ExportResult:
    """Write the model of `run` to the new folder `out`. The arguments are the command's flags."""
    with guarded():
        converter = _converter(to, dtype, quantize)
        source, warnings = ModelSource(run, trust_remote_code), progress.Warnings()
        folder = Path(out).expanduser().resolve()
        _require_exportable(source, to, folder)
        made_by = run_of(source)
        tokenizer = _tokenizer(source, made_by, system)
        base = _base_of(source, made_by, warnings)
        # Both converters make float16 of whatever they are given, and it rounds less than bfloat16.
        own = base.stored_dtype if base and base.stored_dtype in _DTYPES else source.stored_dtype
        dtype = dtype or (own if to == "hf" else "float16")

        folder.parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder) as partial, TemporaryDirectory(dir=partial.parent) as temporary:
            scratch = Path(temporary)
            whole = _merged(source, made_by, scratch / "merged") if source.adapter else source
            staged = scratch / "staged" if converter else partial
            left = _stage(whole, tokenizer, base, dtype, staged)
            if left is not None and left < _LEAST_KEPT:
                cure = "--dtype float32" if to == "hf" else "--to hf --dtype float32"
                warnings.add(f"Rounding to {dtype} loses {1 - left:.0%} of the update. {cure} keeps it all.")
            start = _prepare_for_converters(staged, tokenizer) if to != "hf" else ""
            precision = converter.quantize if converter else dtype
            if converter:
                partial.mkdir()
                converter.convert(staged, partial / _GGUF, scratch)
            if to == "ollama":
                length = made_by.manifest().settings.get("max_length", 0) if made_by else 0
                weights, settings = f"./{_GGUF}" if converter else ".", generation_settings(whole)
                text = modelfile(weights, Encoder(tokenizer), settings, length, start, warnings)
                (partial / "Modelfile").write_text(text, encoding="utf-8", newline="\n")
            if (staged / CARD).is_file():
                card = (staged / CARD).read_text(encoding="utf-8")
                card = exported_card(card, precision, default_system(tokenizer))
                (partial / CARD).write_text(card, encoding="utf-8")
            record_contents(partial)
        return ExportResult(
            to=to,
            folder=os.fspath(out),
            precision=precision,
            size=sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()),
            update_kept=left if precision in (dtype, UNQUANTIZED) else None,
            system=default_system(tokenizer),
            warnings=warnings,
        )


def _converter(to: str, dtype: str | None, quantize: str | None) -> Converter | None:
    """None where the weights stay in safetensors, which `ollama create` converts by itself."""
    for flag, value, known in ("--to", to, _TARGETS), ("--dtype", dtype, _DTYPES):
        if value is not None and value not in known:
            raise InputError(f"{flag} cannot be {value!r}. Give {listed(known, None, 'or')}.")
    if to == "hf" and quantize:
        raise InputError("--quantize makes a GGUF file. Give --to gguf or --to ollama with it.")
    return Converter.find((quantize or UNQUANTIZED).lower()) if quantize or to == "gguf" else None


def _require_exportable(source: ModelSource, to: str, folder: Path) -> None:
    home = Path(source.address)
    if not home.is_dir():
        raise InputError(
            f"{source.name} is no folder. Download it with `hf download {source.name} --local-dir DIR`."
        )
    if folder.is_relative_to(home) or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise InputError(f"{folder} is in use. Choose a new or empty --out, outside the model's folder.")
    if k_adapter.stored_files(source.address):
        raise InputError(f"{source.name} has K-Adapter's blocks, which no server knows. Use keeptune.load.")
    if source.stored_dtype not in _DTYPES:
        raise InputError(
            f"The weights of {source.name} are {source.stored_dtype}. Serve it as it is, or tune the model "
            "that it was quantised from."
        )
    if source.labels and to != "hf":
        raise InputError(
            f"{source.name} is a classifier, and --to {to} is for language models. Give --to hf."
        )
    _ = source.digest  # which refuses damaged weights, and an adapter on another base


def _tokenizer(source: ModelSource, run: RunFolder | None, system: str | None) -> Any:
    """With a template that renders a conversation as training did."""
    tokenizer, saved = source.tokenizer, run.result().export if run else None
    if not tokenizer.chat_template and saved and saved.prompt_separator is not None:
        endings = {"system": "\n\n", "user": saved.prompt_separator, "assistant": tokenizer.eos_token or ""}
        tokenizer.chat_template = (
            "{{ bos_token }}" * bool(Encoder(tokenizer).prefix)
            + f"{{% set endings = {json.dumps(endings, ensure_ascii=False)} %}}"
            + "{% for message in messages %}{{ message['content'] + endings[message['role']] }}{% endfor %}"
        )
    if system and not tokenizer.chat_template:
        raise InputError(f"{source.name} has no chat template to put a system prompt in. Leave out --system.")
    if system is None and run and tokenizer.chat_template:
        system = run.manifest().settings.get("system")
        if system and system == hashed(system):
            raise InputError(
                f"{source.name} was trained with a system prompt, which --no-text did not store. Give it "
                'with --system, or give --system "" if every request will carry it.'
            )
    tokenizer = with_default_system(tokenizer, system)
    if system:
        Encoder(tokenizer, system)  # refuses a template that has no system turn
    return tokenizer


def _base_of(source: ModelSource, run: RunFolder | None, warnings: progress.Warnings) -> ModelSource | None:
    if not run:
        return source.base
    try:
        base = starting_model(source, run)
    except KeeptuneError:
        warnings.add(
            f"The base, {run.result().base}, cannot be opened or has changed. So its precision is not known, "
            "and what rounding loses cannot be measured."
        )
        return None
    # An earlier stage is stored in the precision of training, and not in that of the model it began with.
    with suppress(KeeptuneError):
        while earlier := run_of(base):
            base = starting_model(base, earlier)
    return base


def _merged(source: ModelSource, run: RunFolder | None, folder: Path) -> ModelSource:
    source.require_processor()
    progress.note("Merging the adapter into its base.")
    model = source.load(choose_placement("cpu"), torch.float32, merge=True)
    if not source.labels:
        stop_at(model, Encoder(source.tokenizer).end_of_turn)
    save_model(model, source.tokenizer, folder, None, None)
    if run and source.base and (saved := (result := run.result()).export):
        merged = {"base": source.base.address, "export": saved.model_copy(update={"form": "merged"})}
        own = [name for name, probe in result.probes.items() if not probe.builtin]
        (folder / CARD).write_text(model_card(result.model_copy(update=merged), own), encoding="utf-8")
    return ModelSource(folder, source.trust_remote_code)


def _stage(
    whole: ModelSource, tokenizer: Any, base: ModelSource | None, dtype: str, folder: Path
) -> float | None:
    """Copy every file of the model, with its weights rounded. Returns the share of the update left."""
    home = Path(whole.location)
    present, weights = {*names_in(home)}, {file.name for file in files.weight_files(whole.location, "model")}
    has_code = whole.trust_remote_code or hasattr(whole.config, "auto_map")
    own_code = (file.name for file in home.glob("*.py") if has_code)
    names = present & {*shared_files(home), *tokenizer.vocab_files_names.values(), *own_code}
    if stray := sorted(present - names - weights):
        progress.note(f"Left out, as no part of the model: {listed(stray)}.")
    for name in names - weights - {CONTENTS_FILE, PROCESSOR_TEMPLATE}:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(home / name, folder / name)
    if PROCESSOR_TEMPLATE in names:
        copy_processor_template(home / PROCESSOR_TEMPLATE, folder, tokenizer)
    if card := renewed_card(home):
        (folder / CARD).write_text(card, encoding="utf-8")
    with editing(folder / "tokenizer_config.json") as settings:
        settings.pop("chat_template", None)
        tokenizer.save_chat_templates(folder, settings, None, save_jinja_files=True)
    make_portable(folder, tokenizer)
    while base and base.adapter:
        base = base.base
    start = files.weight_files(base.location, "model") if base else []
    return write_rounded(home, folder, dtype, start)


def _prepare_for_converters(folder: Path, tokenizer: Any) -> str:
    """Returns the start token that the server will add, which a template must not write again."""
    encoder = Encoder(tokenizer)
    start = encoder.decode(encoder.prefix)
    with editing(folder / "tokenizer_config.json") as settings:
        if encoder.template:
            settings["chat_template"] = tokenizer.get_chat_template()  # Ollama reads it from here alone
            # Training took the template's text as it was, with a start token or without.
            start = start if encoder.question("?").startswith(start) else ""
            settings["add_bos_token"] = bool(start)
    return start
