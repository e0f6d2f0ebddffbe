"""Whether a budget of 2% holds on text that the run never saw, for `tune` and for `repair`.

    python benchmarks/budget.py DATA_FOLDER [--only TEXT]

Neither command gets a keep file or a test row. `repair` starts from the standard benchmark's plain run.
`check` then measures the result by the protocol in common.py. Shares are of results/standard.json.
"""

import math
import shutil
import time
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


def run(data: Path, command: str, domain: str) -> dict:
    folder, rows = scratch("budget", command, domain), training_rows(data, domain)
    if command == "repair":
        keeptune.tune(SMOL, rows, folder / "plain", method="plain", probe_tokens=0, **TRAINING)
    started = time.monotonic()
    if command == "repair":
        options = {key: value for key, value in TRAINING.items() if key not in ("steps", "lr")}
        own = keeptune.repair(SMOL, folder / "plain", rows, folder / "run", budget="2%", **options)
    else:
        own = keeptune.tune(SMOL, rows, folder / "run", budget="2%", **TRAINING)
    seconds = round(time.monotonic() - started)
    checked = keeptune.check(SMOL, folder / "run", max_length=LENGTH, **probes(data, SMOL, domain))
    shutil.rmtree(folder)
    return {
        "change_low_high": changes(checked),
        "own_verdict": own.budget.outcome,
        "steering": own.steering.model_dump(),
        "edits": [edit.model_dump() for edit in own.repair.edits] if own.repair else [],
        "seconds": seconds,
    }


def rows(results: Results) -> Iterator[list[str]]:
    for found in results:
        (plain,) = Results("standard").having(model=SMOL, domain=found["domain"], seed=0, method="plain")
        own, usual = found["change_low_high"], plain["change_low_high"]
        rise, low, high = (math.expm1(change) for change in own["general"])
        yield [
            f"`{found['command']}`",
            found["domain"],
            f"{own['learn'][0] / usual['learn'][0]:.1%}",
            f"{rise:+.1%} [{low:+.1%}, {high:+.1%}]",
            f"{math.expm1(usual['general'][0]):+.0%}",
            found["own_verdict"],
        ]


def main() -> None:
    arguments = parser(__doc__).parse_args()
    cases = [{"command": command, "domain": domain} for command in ("repair", "tune") for domain in DOMAINS]
    results = Results("budget")
    results.complete(cases, arguments, run)
    headings = [
        "Command",
        "Data",
        "Share of plain's learning",
        "Perplexity on general",
        "Plain's",
        "Its own verdict",
    ]
    print(markdown(headings, rows(results)))


if __name__ == "__main__":
    main()
