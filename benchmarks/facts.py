"""Teaching facts to SmolLM2-135M: the scorer, LAMA-CKL, updating facts, and small periods.

    python benchmarks/facts.py DATA_FOLDER [--only TEXT]

The sets are built from lama/ for this model.
"""

import json
import time
from pathlib import Path

from common import SMOL, Results, parser, read, scratch

import keeptune

FOLDER = scratch("facts")
SCORER = FOLDER / "scorer"
RATES = [3e-4, 1e-3]
PAPERS = "plain", "train-attention", "oracle", "k-adapter", "mix-review", "recadam", "rho-1"
STACKS = tuple(
    f"train-attention+{other}"
    for other in ("link", "link+anchor", "anchor", "mix-review", "recadam", "k-adapter")
)
IN_PERIODS = "plain", "mix-review", "recadam", "rho-1", "train-attention"
FACTS_A_PERIOD = 64


def sets(data: Path, update: bool = False) -> Path:
    """The pool lacks the easy relations, so known facts also come from the official files."""
    names = ["lama_ckl_not_to_forget", "lama_ckl_not_to_forget_schematic", *([] if update else ["trex_pool"])]
    sizes = {"size": 32, "validation_size": 0, "update": True} if update else {}
    out = FOLDER / ("updates" if update else "sets")
    keeptune.facts.build(SMOL, [data / "lama" / f"{name}.jsonl.gz" for name in names], out, **sizes)
    return out


def scorer(data: Path) -> dict:
    """Every fourth invariant relation is kept from it. FewRel's are unseen too, and from another corpus."""
    facts = [json.loads(line) for line in (sets(data) / "scorer.jsonl").read_text().splitlines()]
    relations = {fact["relation"] for fact in facts}
    held = sorted({fact["relation"] for fact in facts if not fact["time_variant"]})[::4]
    started = time.monotonic()
    trained = keeptune.facts.meta_train(SMOL, [one for one in facts if one["relation"] not in held], SCORER)
    figures = trained.model_dump(include={"steps", "best_step", "untouched", "even", "weighted"})
    figures["seconds"] = round(time.monotonic() - started)
    unseen = {
        "t-rex": [row for row in read(data, "lama", "trex_pool") if row["relation"] in held],
        "fewrel": [row for row in read(data, "lama", "fewrel_val") if row["relation"] not in relations],
    }
    for name, rows in unseen.items():
        shown = keeptune.facts.show(SCORER, rows[:: len(rows) // 200], limit=len(rows))
        figures[name] = {
            "relations": len({row["relation"] for row in rows}),
            "documents": len(shown.texts),
            "auroc": shown.auroc,
            "capitals_auroc": shown.capitals_auroc,
        }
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


def run(data: Path, part: str, method: str = "") -> dict:
    if part == "scorer":
        return scorer(data)
    out = FOLDER / f"{part}-{method}"
    options = {"method": method, "scorer": SCORER if "train-attention" in method else None}
    if "link" in method:  # flatter weights give the scorer's second and third choices a chance
        options["config"] = {"methods": {"train-attention": {"sharpness": 0.5}}}
    if part == "periods":
        result = keeptune.facts.periods(SMOL, periods(data), out, **options)
        return result.model_dump(include={"untrained"}) | result.arms[0].model_dump(include={"lr", "periods"})
    update = part == "update"
    result = keeptune.facts.run(SMOL, sets(data, update), out, lr=RATES[-1] if update else RATES, **options)
    return result.model_dump(include={"guess"}) | result.arms[0].model_dump(exclude={"curve", "method"})


def main() -> None:
    arguments, results = parser(__doc__).parse_args(), Results("facts")
    results.complete([{"part": "scorer"}], arguments, run)
    arms = {
        "lama": PAPERS + STACKS,
        "update": ("train-attention", "train-attention+anchor"),
        "periods": IN_PERIODS,
    }
    cases = [{"part": part, "method": method} for part, methods in arms.items() for method in methods]
    results.complete(cases, arguments, run)


if __name__ == "__main__":
    main()
