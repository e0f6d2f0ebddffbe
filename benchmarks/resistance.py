"""What survives later training: the built-in studies on music, and the plans in plans/.

    python benchmarks/resistance.py DATA_FOLDER [--only TEXT]

The studies share a folder, and with it their pretraining, so they take one worker.
"""

from pathlib import Path

from common import Results, markdown, parser, scratch

import keeptune
from keeptune.reporting.study import save_charts

HERE = Path(__file__).parent
FOLDER = scratch("resistance")
ONE_SIZE = {"size": 150_000}
# By name: the plan, its domain, and what else `study` is given.
STUDIES = {
    "quick": ("quick", "music", {}),
    "data-matched": ("data-matched", "music", {"values": ONE_SIZE}),
    "compute-matched": ("compute-matched", "music", {}),
    "adapters": (HERE / "plans" / "adapters.toml", "music", {}),
    "sizes": ("data-matched", "music", {"values": {"mix": [0, 1]}, "seeds": 1}),
    "math": ("quick", "math", {}),
    "smiles": ("quick", "smiles", {}),
}


def run(data: Path, study: str) -> dict:
    plan, domain, options = STUDIES[study]
    files = {"general": data / "general" / "train.jsonl.gz", "domain": data / domain / "train.jsonl.gz"}
    result = keeptune.study(plan, FOLDER, data=files, **options)
    save_charts(result, FOLDER.with_name(f"{FOLDER.name}-charts") / study)
    runs = [
        {
            "values": {name: one.values[name] for name in ("mix", "size", "lr")},
            "method": one.method,
            "seed": one.seed,
            "seen": sum(stage.tokens.get("domain", 0) for stage in one.stages),
            "learned": round(one.taught.probes[one.retained].loss, 4),
            "retained": round(one.stages[-1].probes[one.retained].loss, 4),
            "validation": round(one.stages[-1].probes[one.retained].validation_loss, 4),
            "later": round(one.stages[-1].probes[one.later].loss, 4),
        }
        for one in result.runs
    ]
    return {"runs": runs}


def main() -> None:
    results = Results("resistance")
    results.complete([{"study": name} for name in STUDIES], parser(__doc__).parse_args(), run)
    columns = "method", "seed", "seen", "learned", "retained", "later"
    rows = [
        [found["study"], *map(str, one["values"].values()), *(str(one[name]) for name in columns)]
        for found in results
        for one in found["runs"]
    ]
    print(markdown(["Study", "Mix", "Size", "Rate", *(name.title() for name in columns)], rows))


if __name__ == "__main__":
    main()
