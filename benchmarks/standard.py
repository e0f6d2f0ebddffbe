"""What the default learns and forgets, against plain fine-tuning, by the protocol in common.py.

    python benchmarks/standard.py DATA_FOLDER [--only TEXT]

Plain training also runs at half its rate, and half of that, until it is past its best and learns less
than the default, or forgets nothing. What it forgets where it learns just as much is read off between the
last two rates. Where it learns most at its highest rate, that is doubled too.
"""

import math
import statistics
from collections.abc import Iterator
from pathlib import Path

from common import GPT2, INSTRUCT, SMOL, TRAINING, Results, markdown, parser, standard_run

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
        arms = [results.having(model=model, domain=domain, method=method, lr=None) for method in METHODS]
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


def figures(run: dict) -> tuple[float, float]:
    """What it learned, and what it forgot."""
    return -run["change_low_high"]["learn"][0], run["change_low_high"]["general"][0]


def ladder(results: Results, **case) -> list[tuple[float, float, float]]:
    """Plain training's rate, learning and forgetting, from the highest rate down."""
    runs = results.having(**case, method="plain")
    return sorted(((run.get("lr", TRAINING["lr"]), *figures(run)) for run in runs), reverse=True)


def next_rate(results: Results, **case) -> float | None:
    tried, default = ladder(results, **case), results.having(**case, method="anchor")
    if not (tried and default):
        return None
    rate, learned, forgot = tried[-1]
    past = len(tried) > 1 and learned < min(figures(default[0])[0], tried[-2][1])
    if not past and forgot > 0:
        return rate / 2
    return 2 * tried[0][0] if max(tried, key=lambda one: one[1]) == tried[0] else None


def at_equal_learning(results: Results, **case) -> list[str]:
    learned, forgot = figures(results.having(**case, method="anchor")[0])
    tried = ladder(results, **case)
    enough = [place for place, (_, gain, _) in enumerate(tried) if gain >= learned]
    if enough and enough[-1] == len(tried) - 1:
        plain = tried[-1]
    elif enough:
        high, low = tried[enough[-1] : enough[-1] + 2]
        along = (high[1] - learned) / (high[1] - low[1])
        # Forgetting goes with a power of the rate.
        rate, lost = (high[at] * math.pow(max(low[at], 1e-6) / high[at], along) for at in (0, 2))
        plain = rate, learned, lost
    else:
        plain = max(tried, key=lambda one: one[1])
    cells = f"{plain[0]:.1e}", f"{plain[1]:.3f}, {learned:.3f}", f"{plain[2]:.3f}, {forgot:.3f}"
    return [Path(case["model"]).name, case["domain"], *cells, f"{forgot / plain[2]:.0%}" * (plain[2] > 0)]


def main() -> None:
    arguments = parser(__doc__).parse_args()
    cases = [
        {"model": model, "domain": domain, "seed": seed, "method": method}
        for model, domain, seed in CASES
        for method in METHODS
    ]
    results = Results("standard")
    results.complete(cases, arguments, standard_run)
    matched = []
    for case in ({"model": model, "domain": domain, "seed": 0} for model, domain, seed in CASES if not seed):
        asked = None
        while (rate := next_rate(results, **case)) not in (None, asked):  # --only may pass it over
            results.complete([case | {"method": "plain", "lr": (asked := rate)}], arguments, standard_run)
        if rate is None and results.having(**case, method="anchor") and ladder(results, **case):
            matched.append(at_equal_learning(results, **case))
    print(markdown(HEADINGS, rows(results)), end="\n\n")
    print(markdown([*HEADINGS[:2], "Plain's rate", HEADINGS[3], *HEADINGS[5:7]], matched))


if __name__ == "__main__":
    main()
