"""How much learning a budget of 2% leaves, and whether it holds on text that the run never saw.

    python benchmarks/budget.py DATA_FOLDER [--only TEXT]

Each case trains plainly, tunes with the budget, and repairs the plain run, all at one rate and
by the protocol in common.py. Neither command gets a keep file or a test row.
"""

import math
import shutil
from collections.abc import Iterator
from pathlib import Path

from common import (
    DOMAINS,
    LENGTH,
    SMOL,
    TRAINING,
    Results,
    changes,
    markdown,
    parser,
    probes,
    scratch,
    training_rows,
)

import keeptune

CASES = [
    # GPT-2 knows such text well, and at the usual rate 40 plain steps learn nothing to keep a share of.
    {"model": "openai-community/gpt2", "domain": "biomed", "lr": 3e-5},
    *({"model": SMOL, "domain": domain, "lr": TRAINING["lr"]} for domain in DOMAINS),
]
DISTILLING = 60  # steps: the default for a file of only as many rows as the plain run reads
HEADINGS = [
    "Model",
    "Data",
    "Command",
    "Share of plain's learning",
    "Perplexity on general",
    "Built-in set",
    "Its own verdict",
]


def run(data: Path, model: str, domain: str, lr: float) -> dict:
    folder, rows = scratch("budget", model, domain, lr), training_rows(data, domain)
    options = TRAINING | {"lr": lr, "text": False}
    made = {
        "plain": keeptune.tune(model, rows, folder / "plain", method="plain", probe_tokens=0, **options),
        "tune": keeptune.tune(model, rows, folder / "tune", budget="2%", **options),
        "repair": keeptune.repair(
            model, folder / "plain", rows, folder / "repair", budget="2%", **options | {"steps": DISTILLING}
        ),
    }
    figures = {}
    for command, own in made.items():
        checked = keeptune.check(model, folder / command, max_length=LENGTH, **probes(data, model, domain))
        figures[command] = {
            "steps": own.training.steps,
            "change_low_high": changes(checked),
            "own_verdict": own.budget and own.budget.outcome,
            "steering": own.steering and own.steering.model_dump(),
            "edits": [edit.model_dump() for edit in own.repair.edits] if own.repair else [],
        }
    shutil.rmtree(folder)
    return figures


def rows(results: Results) -> Iterator[list[str]]:
    for found in results:
        for command in "plain", "tune", "repair":
            own = found[command]["change_low_high"]
            rise, low, high = (math.expm1(change) for change in own["general"])
            yield [
                Path(found["model"]).name,
                found["domain"],
                f"`{command}`",
                f"{own['learn'][0] / found['plain']['change_low_high']['learn'][0]:.1%}",
                f"{rise:+.1%} [{low:+.1%}, {high:+.1%}]",
                f"{math.expm1(own['builtin'][0]):+.1%}",
                found[command]["own_verdict"] or "",
            ]


def main() -> None:
    arguments = parser(__doc__).parse_args()
    results = Results("budget")
    results.complete(CASES, arguments, run)
    print(markdown(HEADINGS, rows(results)))


if __name__ == "__main__":
    main()
