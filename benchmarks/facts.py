"""Teaching facts to SmolLM2-135M: the scorer, LAMA-CKL, updating facts, and small periods.

    python benchmarks/facts.py DATA_FOLDER [--only TEXT]

The sets are built from lama/ for this model.
"""

import json
import shutil
import time
from pathlib import Path
from statistics import fmean

from common import PRECISION, SMOL, Results, parser, read, scratch

import keeptune
from keeptune.jobs.facts.charts import save_curves
from keeptune.jobs.facts.evaluation import peak
from keeptune.jobs.facts.records import FactArm, FactsResult, Reading

FOLDER = scratch("facts")
BACKBONES = SMOL, "openai-community/gpt2"
CHART = Path(__file__).parent.parent / "docs" / "lama-ckl.svg"
RATES = [3e-4, 1e-3]
PAPERS = "plain", "train-attention", "oracle", "k-adapter", "mix-review", "recadam", "rho-1"
_LINK = {"train-attention": {"sharpness": 0.5}, "link": {"links": 16, "strength": 4}}
LINKED = {"method": "train-attention+link", "settings": _LINK}
ANCHORED = {"method": "train-attention+link+anchor", "settings": _LINK | {"anchor": {"strength": 4}}}
# The search sees only the validation facts, and keeps the rate that they chose for Train-Attention alone.
STACKS = [LINKED, ANCHORED, LINKED | {"settings": _LINK | {"link": _LINK["link"] | {"hold": 6}}}]
UPDATES = [
    *({"method": method, "settings": {}} for method in ("train-attention", "train-attention+anchor")),
    LINKED,
    ANCHORED,
]
KEPT = 0.95
IN_PERIODS = "plain", "mix-review", "recadam", "rho-1", "train-attention"
FACTS_A_PERIOD = 64


def sets(data: Path, update: bool = False) -> Path:
    """The pool lacks the easy relations, so known facts also come from the official files."""
    names = ["lama_ckl_not_to_forget", "lama_ckl_not_to_forget_schematic", *([] if update else ["trex_pool"])]
    sizes = {"size": 32, "validation_size": 0, "update": True} if update else {}
    out = FOLDER / ("updates" if update else "sets")
    keeptune.facts.build(SMOL, [data / "lama" / f"{name}.jsonl.gz" for name in names], out, **sizes)
    return out


def scorer_folder(model: str, whole_words: bool) -> Path:
    return scratch("scorer", model, whole_words)


def scorer(data: Path, model: str) -> dict:
    """Every fourth invariant relation is kept from it. FewRel's are unseen too, and from another corpus."""
    facts = [json.loads(line) for line in (sets(data) / "scorer.jsonl").read_text().splitlines()]
    relations = {fact["relation"] for fact in facts}
    held = sorted({fact["relation"] for fact in facts if not fact["time_variant"]})[::4]
    folders = {"auroc": scorer_folder(model, True), "by_token": scorer_folder(model, False)}
    for folder in folders.values():
        shutil.rmtree(folder, ignore_errors=True)  # a resumed run would be timed only in part
    started, rows = time.process_time(), [one for one in facts if one["relation"] not in held]
    trained = keeptune.facts.meta_train(model, rows, folders["auroc"], config={"precision": PRECISION})
    figures = trained.model_dump(include={"steps", "best_step", "untouched", "even", "weighted"})
    figures |= {"cpu_seconds": round(time.process_time() - started), "precision": PRECISION}
    # The setting plays no part in training, so one run gives both scorers.
    shutil.copytree(*folders.values())
    by_token = trained.model_copy(update={"whole_words": False})
    (folders["by_token"] / "result.json").write_text(by_token.model_dump_json())
    unseen = {
        "t-rex": [row for row in read(data, "lama", "trex_pool") if row["relation"] in held],
        "fewrel": [row for row in read(data, "lama", "fewrel_val") if row["relation"] not in relations],
    }
    for name, rows in unseen.items():
        figures[name] = {"relations": len({row["relation"] for row in rows})}
        for kind, folder in folders.items():
            shown = keeptune.facts.show(folder, rows[:: len(rows) // 200], limit=len(rows))
            both = {"scorer": round(shown.auroc, 4), "capitals": round(shown.capitals_auroc, 4)}
            figures[name] |= {"documents": len(shown.texts), kind: both}
    return figures


def periods(data: Path) -> Path:
    """TemporalWiki's own text is not to be had. Here a period's text states its facts of both kinds."""
    folder, pool = FOLDER / "periods", read(data, "lama", "trex_rest")
    folder.mkdir(parents=True, exist_ok=True)
    for period in range(3):
        files = {
            f"probes_{period}_{kind}": [row for row in pool if row["time_variant"] == variant][period::90]
            for kind, variant in (("changed", True), ("unchanged", False))
        }
        files = {name: rows[:FACTS_A_PERIOD] for name, rows in files.items()}
        files[f"text_{period}"] = [{"text": row["document"]} for rows in files.values() for row in rows]
        for name, rows in files.items():
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def run(data: Path, part: str, **case: object) -> dict:
    return scorer(data, **case) if part == "scorer" else taught(data, part, **case) | {"precision": PRECISION}


def taught(
    data: Path, part: str, method: str, settings: dict | None = None, epochs: int | None = None
) -> dict:
    """The scorer weighs each token apart, as in the paper, except in the part "whole words"."""
    out = scratch("facts", part, method, settings, epochs)
    options = {
        "method": method,
        "scorer": scorer_folder(SMOL, part == "whole words") if "train-attention" in method else None,
        "config": {"precision": PRECISION, "methods": settings or {}},
    }
    if part == "periods":
        result = keeptune.facts.periods(SMOL, periods(data), out, **options)
        return result.model_dump(include={"untrained"}) | result.arms[0].model_dump(include={"lr", "periods"})
    folder = sets(data, part == "update") / ("validation" if part == "search" else "")
    result = keeptune.facts.run(
        SMOL, folder, out, lr=RATES if part == "lama" else RATES[-1], epochs=epochs, **options
    )
    (arm,) = result.arms
    return (
        result.model_dump(include={"guess", "sizes"})
        | arm.model_dump(exclude={"curve", "method"})
        | {
            "last": peak(arm.curve, arm.curve[-1].epoch).model_dump(),
            "curve": {
                name: [round(fmean(one.accuracy[name]), 4) for one in arm.curve] for name in result.sizes
            },
        }
    )


def merits(curve: dict[str, list[float]]) -> list[float]:
    """By epoch, from the first: the real gain, less whatever NF Acc falls short of its aim."""
    leads = [
        learned - withheld for learned, withheld in zip(curve["to_learn"], curve["withheld"], strict=True)
    ]
    return [
        lead - leads[0] - max(0, KEPT - kept)
        for lead, kept in zip(leads, curve["not_to_forget"], strict=True)
    ][1:]


def winner(results: Results) -> dict:
    searched = [one for stack in STACKS for one in results.having(part="search", **stack)]
    best = max(searched, key=lambda one: max(merits(one["curve"])))
    by_epoch = merits(best["curve"])
    return {
        "method": best["method"],
        "settings": best["settings"],
        "epochs": by_epoch.index(max(by_epoch)) + 1,
    }


def draw(runs: list[dict]) -> None:
    """The store has only each set's mean, which is all that the chart shows."""
    arms = []
    for one in runs:
        curve = [
            Reading(
                epoch=epoch, accuracy={name: [mean] for name, mean in zip(one["curve"], means, strict=True)}
            )
            for epoch, means in enumerate(zip(*one["curve"].values(), strict=True))
        ]
        arms.append(
            FactArm(curve=curve, **{key: one[key] for key in ("method", "lr", "lora", "seconds", "top")})
        )
    shared = {key: runs[0][key] for key in ("sizes", "guess")}
    save_curves(FactsResult(model=SMOL, sets="", settings={}, arms=arms, **shared), CHART)


def main() -> None:
    arguments, results = parser(__doc__).parse_args(), Results("facts")
    results.complete([{"part": "scorer", "model": model} for model in BACKBONES], arguments, run)
    parts = {
        "lama": [{"method": method} for method in PAPERS],
        "whole words": [{"method": "train-attention"}],
        "search": STACKS,
        "update": UPDATES,
        "periods": [{"method": method} for method in IN_PERIODS],
    }
    results.complete([{"part": part} | arm for part, arms in parts.items() for arm in arms], arguments, run)
    if all(results.having(part="search", **stack) for stack in STACKS):
        best = {"part": "best"} | winner(results)
        results.complete([best], arguments, run)
        draw([*results.having(part="lama"), *results.having(**best)])


if __name__ == "__main__":
    main()
