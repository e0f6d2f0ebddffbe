"""The standard benchmark: what the default learns and forgets, against plain fine-tuning.

    python benchmarks/standard.py DATA_FOLDER [--only TEXT]

Each run is 40 steps of 4 rows of at most 128 tokens at rate 3e-4. Learning is the loss drop on 64
fixed rows of the domain's test file; forgetting is the loss rise on the first 128 tokens of 96 fixed
documents of general/test. Finished runs are kept in results/standard.json and not repeated.

With --validation, both come from training files and nothing is recorded: choose settings that way.
"""

import argparse
import gzip
import json
import random
import shutil
import statistics
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

import keeptune

RESULTS = Path(__file__).parent / "results" / "standard.json"
SMOL, INSTRUCT, GPT2 = (
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilgpt2",
)
CASES = [
    (SMOL, "smiles", 0),
    (SMOL, "math", 0),
    (INSTRUCT, "chat", 0),
    (GPT2, "music", 0),
    *[(SMOL, "music", seed) for seed in range(3)],
]
METHODS = "plain", "anchor"
LENGTH = 128


def read(data: Path, domain: str, split: str) -> list[dict]:
    name = f"chat/dolly-alpaca.{split}" if domain == "chat" else f"{domain}/{split}"
    with gzip.open(data / f"{name}.jsonl.gz", "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def fixed_rows(rows: list[dict], count: int, model: str) -> list[dict]:
    """Texts are cut to their first tokens. Conversations with no room for an answer are passed over."""
    rows = random.Random(0).sample(rows, 3 * count)
    if "text" not in rows[0]:
        unusable = {row.line for row in keeptune.data(rows, model=model, max_length=LENGTH).skipped}
        return [row for line, row in enumerate(rows, 1) if line not in unusable][:count]
    tokenizer = AutoTokenizer.from_pretrained(model)
    cut = []
    for row in rows[:count]:
        offsets = tokenizer(row["text"], return_offsets_mapping=True, verbose=False)["offset_mapping"]
        cut.append({"text": row["text"][: offsets[LENGTH][0]] if len(offsets) > LENGTH else row["text"]})
    return cut


def run(arguments: argparse.Namespace, model: str, domain: str, seed: int, method: str) -> dict:
    split = "train" if arguments.validation else "test"
    learn = fixed_rows(read(arguments.data, domain, split), 64, model)
    keep = fixed_rows(read(arguments.data, "general", split), 96, model)
    rows = read(arguments.data, domain, "train")
    if arguments.validation:
        held = random.Random(0).sample(rows, 3 * 64)
        rows = [row for row in rows if row not in held]
    # A fixed name, so that a run that was stopped goes on from its checkpoint.
    out = (
        Path(tempfile.gettempdir())
        / "keeptune-standard"
        / f"{Path(model).name}-{domain}-{seed}-{method}-{split}"
    )
    result = keeptune.tune(
        model,
        rows,
        out,
        method=method,
        lora=0,
        steps=40,
        batch_size=4,
        max_length=LENGTH,
        lr=3e-4,
        seed=seed,
        eval_learn={"learn": learn},
        eval_keep={"general": keep},
        probe_tokens=96 * (LENGTH + 1),
        text=False,
        config=arguments.config if method != "plain" else None,
    )
    shutil.rmtree(out)
    probes = result.probes | {"builtin": result.builtin}
    changes = {
        name: [round(value, 4) for value in (probe.change, *probe.change_interval)]
        for name, probe in probes.items()
    }
    return {"model": model, "domain": domain, "seed": seed, "method": method, "change_low_high": changes}


def table(results: list[dict]) -> str:
    lines = [
        "| Model | Data | Seeds | Learned: plain, default | Share "
        "| Forgot: plain, default | Share | Built-in prose: plain, default |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for model, domain in dict.fromkeys(case[:2] for case in CASES):
        runs = [
            [
                run
                for run in results
                if (run["model"], run["domain"], run["method"]) == (model, domain, method)
            ]
            for method in METHODS
        ]
        if not all(runs):
            continue
        cells = [Path(model).name, domain, str(min(map(len, runs)))]
        for probe, sign in ("learn", -1), ("general", 1), ("builtin/prose", 1):
            plain, default = (
                sign * statistics.mean(run["change_low_high"][probe][0] for run in arm) for arm in runs
            )
            cells += [f"{plain:.3f}, {default:.3f}", f"{default / plain:.1%}"]
        lines.append(f"| {' | '.join(cells[:-1])} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder with general/, music/, math/, smiles/ and chat/")
    parser.add_argument("--only", default="", help='runs whose "model domain seed method" holds this text')
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--config", type=Path, help="settings for the protected runs; needs --validation")
    arguments = parser.parse_args()
    if arguments.config and not arguments.validation:
        parser.error("settings are chosen on validation data: add --validation")

    results = json.loads(RESULTS.read_text()) if RESULTS.exists() and not arguments.validation else []
    done = {(run["model"], run["domain"], run["seed"], run["method"]) for run in results}
    for key in [(*case, method) for case in CASES for method in METHODS]:
        if key in done or arguments.only not in " ".join(map(str, key)):
            continue
        results.append(run(arguments, *key))
        print(json.dumps(results[-1]), flush=True)
        if not arguments.validation:
            RESULTS.parent.mkdir(exist_ok=True)
            RESULTS.write_text("[\n" + ",\n".join(map(json.dumps, results)) + "\n]\n")
    print(table(results))


if __name__ == "__main__":
    main()
