"""What survives later training: the built-in studies, and the plans in plans/.

    python benchmarks/resistance.py DATA_FOLDER [--only TEXT]

The studies share a folder, and with it their pretraining, so they take one worker.
"""

import random
import shutil
from pathlib import Path

from common import Results, markdown, parser, read, scratch

import keeptune
from keeptune.jobs.study.analysis import facets, matches, predictors
from keeptune.jobs.study.charts import save_charts
from keeptune.jobs.study.records import ArmRun, StudyResult

PLANS, DOCS = Path(__file__).parent / "plans", Path(__file__).parent.parent / "docs"
FOLDER = scratch("resistance")
FACTS = 400
# By name: the plan, its domain and any data for stage 3, and what else `study` is given.
STUDIES = {
    "quick": ("quick", ["music"], {}),
    "recipes": (PLANS / "recipes.toml", ["music"], {}),
    "then instructions": (PLANS / "later.toml", ["music", "chat"], {}),
    "then math": (PLANS / "later.toml", ["music", "math"], {}),
    "facts": (PLANS / "facts.toml", ["facts"], {}),
    "recall": (PLANS / "facts.toml", ["facts"], {"values": {"later_tokens": 20_000}}),
    "rates on music": (PLANS / "rates.toml", ["music"], {}),
    "rates on math": (PLANS / "rates.toml", ["math"], {}),
    "durable on music": (PLANS / "durable.toml", ["music"], {}),
    "durable on math": (PLANS / "durable-math.toml", ["math"], {}),
    "adapters": (PLANS / "adapters.toml", ["music"], {}),
    "smiles": ("quick", ["smiles"], {}),
    "data-matched": ("data-matched", ["music"], {"values": {"size": 150_000}}),
    "compute-matched": ("compute-matched", ["music"], {}),
    "sizes": ("data-matched", ["music"], {"values": {"mix": [0, 1]}, "seeds": 1}),
}
CHARTS = {"recipes": "frontier", "data-matched": "mixture", "compute-matched": "mixture"}


def training_file(data: Path, name: str) -> Path:
    return data / ("chat/dolly-alpaca.train.jsonl.gz" if name == "chat" else f"{name}/train.jsonl.gz")


def facts(data: Path) -> dict[str, list[dict]]:
    """Statements that end with their object, and the same facts as cloze rows."""
    ending = " [Y] ."
    usable = {
        row["subject"]: row for row in read(data, "lama", "trex_pool") if row["template"].endswith(ending)
    }
    asked = [
        {
            "context": row["template"].removesuffix(ending).replace("[X]", subject),
            "continuation": row["object"],
        }
        for subject, row in random.Random(0).sample(sorted(usable.items()), FACTS)
    ]
    told = [{"text": f"{row['context']} {row['continuation']}."} for row in asked]
    return {"domain": told, "recall": asked[::2], "choosing": asked[1::2]}


def figures(run: ArmRun) -> dict:
    taught, last = run.taught.probes[run.retained], run.stages[-1].probes
    retained, later = last[run.retained], last[run.later]
    found = {
        "learned": taught.loss,
        "retained": retained.loss,
        "later": later.loss,
        "retained_validation": last["choosing"].loss if "choosing" in last else retained.validation_loss,
        "later_validation": later.validation_loss,
        "learned_accuracy": taught.accuracy,
        "retained_accuracy": retained.accuracy,
    }
    return {
        "method": run.method,
        **{name: run.values.get(name) for name in ("mix", "size", "lr")},
        "seed": run.seed,
        "seen": sum(stage.tokens.get("domain", 0) for stage in run.stages),
        **{name: round(value, 4) for name, value in found.items() if value is not None},
    }


def diagnostics(result: StudyResult) -> dict:
    (facet,) = facets(result)
    return {
        "rank_correlations": {
            one.name: round(one.correlation.rho, 2) for one in predictors(facet) if one.correlation
        },
        "relora_and_lora": {
            f"{one.name}, {one.quality}": [round(one.relora.value, 4), round(one.lora.value, 4)]
            for match in matches(facet)
            for one in match.contrasts
            if one.difference.known
        },
    }


def run(data: Path, study: str) -> dict:
    plan, names, options = STUDIES[study]
    files = {"general": training_file(data, "general")}
    if names == ["facts"]:
        files |= facts(data)
    else:
        files |= {
            role: training_file(data, name) for role, name in zip(("domain", "later"), names, strict=False)
        }
    result = keeptune.study(plan, FOLDER, data=files, **options)
    if study in CHARTS:
        save_charts(result, charts := scratch("charts"))
        shutil.copy(charts / f"{CHARTS[study]}.svg", DOCS / f"{study}.svg")
    return {"runs": [figures(one) for one in result.runs]} | diagnostics(result)


def main() -> None:
    results = Results("resistance")
    results.complete([{"study": name} for name in STUDIES], parser(__doc__).parse_args(), run)
    columns = "method", "mix", "size", "lr", "seed", "seen", "learned", "retained", "later"
    rows = [
        [found["study"], *(str(one[name]) for name in columns)] for found in results for one in found["runs"]
    ]
    print(markdown(["Study", *(name.title() for name in columns)], rows))


if __name__ == "__main__":
    main()
