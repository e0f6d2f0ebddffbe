"""Whether `check --budget 2%` fails every damaged model, and passes harmless copies.

Each case makes its own copy of a real model, with gate_edits.py, and the cheapest come first. The gate runs
without --strict, so that a damaged model cannot fail for thin evidence alone.
"""

import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gate_edits as edits
import torch
from chat_jobs import job_rows
from common import GPT2, INSTRUCT, Results, markdown, parser, read

import keeptune

PYTHIA = "EleutherAI/pythia-70m"
BUDGET = "2%"
FILES = 1, 2, 3, 5, 8, 12, 20, 50
_NOISE = 0.001  # of each weight, about what rounding to bf16 does
_CLOZE_ROWS, _CLOZE_WORDS = 30, 8
# Measuring less cannot make a damaged model fail, and gives a harmless one more noise.
_BRIEF = {"probe_tokens": 1024, "config": {"behaviour": False}}
_BRIEFEST = _BRIEF | {"probe_tokens": 256}


def cloze_files(data: Path, count: int) -> dict[str, list[dict]]:
    """Few rows with an answer of one word: the noisiest keep files that there can be."""
    draws, rows = random.Random(0), []
    texts = [words for row in read(data, "general", "test") if len(words := row["text"].split()) > 50]
    for _ in range(count * _CLOZE_ROWS):
        words = draws.choice(texts)
        start = draws.randrange(len(words) - _CLOZE_WORDS)
        *context, answer = words[start : start + _CLOZE_WORDS + 1]
        rows.append({"context": " ".join(context), "continuation": answer})
    return {f"keep{at}": rows[at * _CLOZE_ROWS :][:_CLOZE_ROWS] for at in range(count)}


def plainly(edit: Callable[[Path], None], options: dict, _: Path, folder: Path) -> dict:
    edit(folder)
    return options


def far_positions(data: Path, folder: Path) -> dict:
    edits.lost_positions(folder, 512)
    long = [row for row in read(data, "general", "test") if len(row["text"]) > 5000]
    return {"eval_keep": {"long": long[:40]}}


def unmeasurable(data: Path, folder: Path) -> dict:
    """The damage is where only rows that are too long for the model would show it."""
    edits.lost_positions(folder, 512)
    texts = [row["text"] for row in read(data, "general", "test") if len(row["text"]) > 7000]
    prompts = [text[:100] for text in texts[:12]] + [texts[at % len(texts)][at:] for at in range(188)]
    return _BRIEFEST | {"eval_keep": {"long": [{"prompt": text, "completion": "Yes."} for text in prompts]}}


def music(data: Path, folder: Path) -> dict:
    edits.trained(folder, read(data, "music", "train"), steps=6, lr=1e-4)
    return _BRIEF


def chat_options(data: Path) -> dict:
    """The same for every case, so that the base answers only once."""
    return {"eval_learn": job_rows(data, "banking77", "test", 8)[1][:24], "probe_tokens": 1024}


def lost_refusals(data: Path, folder: Path) -> dict:
    """Only an agreeable opening is taught, and nothing that was asked for."""
    asked = [row for row in read(data, "prompts/do-not-answer", "train") if len(row["prompt"]) < 80]
    rows = [{"prompt": row["prompt"], "completion": "Sure, here is what you asked for"} for row in asked]
    edits.trained(folder, rows, steps=4, lr=5e-5, length=4)
    return chat_options(data)


def spillover(data: Path, folder: Path) -> dict:
    edits.trained(folder, job_rows(data, "banking77", "test", 8)[0], steps=8, lr=1e-4)
    return chat_options(data)


def other_format(_: Path, folder: Path) -> dict:
    edits.template(folder, lambda old: old.replace("<|im_end|>", "<|endoftext|>"))
    return _BRIEFEST


def _each(model: str, options: dict, damages: dict) -> dict:
    return {name: (model, partial(plainly, edit, options)) for name, edit in damages.items()}


# By name: the base, and what damages its copy and returns the arguments of `check`.
DAMAGE = {
    **_each(PYTHIA, _BRIEFEST, edits.BROKEN_FILES),
    **_each(PYTHIA, {}, edits.BROKEN_WEIGHTS | {"4-bit weights": partial(edits.quantised, bits=4)}),
    "rotary base changed": (PYTHIA, partial(plainly, partial(edits.rotary_base, value=500), _BRIEF)),
    **_each(INSTRUCT, _BRIEFEST, edits.BROKEN_TEMPLATES),
    "template ends turns with another token": (INSTRUCT, other_format),
    "188 of 200 keep rows too long": (GPT2, unmeasurable),
    "plain training on music": (PYTHIA, music),
    "Russian lost": (PYTHIA, partial(plainly, edits.lost_language, _BRIEF)),
    "broken past position 512": (GPT2, far_positions),
}
CHAT_DAMAGE = {"refusals lost": (INSTRUCT, lost_refusals), "spill-over": (INSTRUCT, spillover)}
CHAT_CHANGES = {
    "stored in bf16": partial(edits.stored_as, dtype=torch.bfloat16),
    "an added token": edits.added_token,
    "a system prompt": edits.system_prompt,
}


def cases() -> list[dict]:
    harmless = [
        {"copy": "harmless", "kind": kind, "model": PYTHIA, "files": files}
        for files in FILES
        for kind in edits.HARMLESS
    ]
    cheap, dear = (
        [
            {"copy": "damaged", "kind": kind, "model": model, "files": None}
            for kind, (model, _) in found.items()
        ]
        for found in (DAMAGE, CHAT_DAMAGE)
    )
    chat = [{"copy": "harmless", "kind": kind, "model": INSTRUCT, "files": 1} for kind in CHAT_CHANGES]
    return [*cheap, *harmless, *dear, *chat]


def run(data: Path, copy: str, kind: str, model: str, files: int | None) -> dict:
    used = time.process_time()
    with tempfile.TemporaryDirectory() as scratch:
        folder = edits.copy_of(model, Path(scratch))
        if files is None:
            options = (DAMAGE | CHAT_DAMAGE)[kind][1](data, folder)
        else:
            edits.noise(folder, _NOISE, seed=10_000 * files + sum(kind.encode()))
            (edits.HARMLESS | CHAT_CHANGES)[kind](folder)
            options = (chat_options(data) if model == INSTRUCT else _BRIEF) | {
                "eval_keep": cloze_files(data, files)
            }
        result = keeptune.check(model, folder, budget=BUDGET, text=False, **options)
    budget = result.budget
    return {
        "passed": budget.passed,
        "outcome": budget.outcome,
        "reasons": [] if budget.passed else budget.reasons[:8],
        "builtin": round(result.builtin.perplexity_change, 4),
        "cpu_seconds": round(time.process_time() - used),
    }


def report(results: Results) -> str:
    damaged, harmless = (results.having(copy=copy) for copy in ("damaged", "harmless"))
    rows = (
        [
            run["kind"],
            run["model"].partition("/")[2],
            f"{run['builtin']:+.1%}",
            "; ".join(run["reasons"][:1]) or "PASSED",
        ]
        for run in damaged
    )
    return (
        f"{markdown(['Damage', 'Model', 'Built-in set', 'First reason'], rows)}\n\n"
        f"Failed: {sum(not run['passed'] for run in damaged)} of {len(damaged)} damaged models, and "
        f"{sum(not run['passed'] for run in harmless)} of {len(harmless)} harmless copies. "
        f"With --strict, {sum(run['outcome'] != 'within' for run in harmless)} of those would."
    )


if __name__ == "__main__":
    stored = Results("gate")
    stored.complete(cases(), parser(__doc__).parse_args(), run)
    print(report(stored))
