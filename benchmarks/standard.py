"""What the default learns and forgets, against plain fine-tuning, by the protocol in common.py.

python benchmarks/standard.py DATA_FOLDER [--only TEXT]
"""

import statistics
from collections.abc import Iterator
from pathlib import Path

from common import GPT2, INSTRUCT, SMOL, Results, markdown, parser, standard_run

CASES = [
    *[(SMOL, "music", seed) for seed in range(3)],
    (SMOL, "math", 0),
    (SMOL, "smiles", 0),
    (INSTRUCT, "chat", 0),
    (GPT2, "music", 0),
]
METHODS = "plain", "anchor"
HEADINGS = [
    *("Model", "Data", "Seeds"),
    *(
        "Learned: plain, default",
        "Share",
        "Forgot: plain, default",
        "Share",
        "Built-in prose: plain, default",
    ),
]


def rows(results: Results) -> Iterator[list[str]]:
    for model, domain in dict.fromkeys(case[:2] for case in CASES):
        arms = [results.having(model=model, domain=domain, method=method) for method in METHODS]
        seeds = set.intersection(*({run["seed"] for run in arm} for arm in arms))
        if not seeds:
            continue
        cells = [Path(model).name, domain, str(len(seeds))]
        for probe, sign in ("learn", -1), ("general", 1), ("builtin/prose", 1):
            plain, default = (
                sign
                * statistics.mean(run["change_low_high"][probe][0] for run in arm if run["seed"] in seeds)
                for arm in arms
            )
            cells += [f"{plain:.3f}, {default:.3f}", f"{default / plain:.1%}"]
        yield cells[:-1]


def main() -> None:
    arguments = parser(__doc__).parse_args()
    cases = [
        {"model": model, "domain": domain, "seed": seed, "method": method}
        for model, domain, seed in CASES
        for method in METHODS
    ]
    results = Results("standard")
    results.complete(cases, arguments, standard_run)
    print(markdown(HEADINGS, rows(results)))


if __name__ == "__main__":
    main()
