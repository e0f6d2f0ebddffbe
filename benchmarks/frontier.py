"""Every method at two settings on music, then the finalists on the other domains.

    python benchmarks/frontier.py DATA_FOLDER [--only TEXT]

The field runs on the "train" split of common.py, and the finalists are chosen there:
the other method and the stack that forget least with 98% of plain's learning. Only they, the default and
plain meet the test rows. The cost is the whole run's processor time, which for the first run on a domain also
holds measuring the base model, unless the cache has that.
"""

from pathlib import Path

from common import DOMAINS, SMOL, TRAINING, Results, markdown, parser, standard_run

from keeptune.jobs.sweep.frontier import Point, frontier_chart
from keeptune.methods import find_method

PLOT = Path(__file__).parent.parent / "docs" / "frontier.svg"
RATE, STEPS = TRAINING["lr"], TRAINING["steps"]
_LEARNING = 0.98
METHODS = "anchor replay mix-review ewc l2-sp recadam rho-1 flow eaft weight-averaging lines osf".split()  # noqa: SIM905


def case(method: str, settings: dict, lr: float = RATE, steps: int = STEPS) -> dict:
    return {
        "split": "train",
        "domain": "music",
        "method": method,
        "settings": settings,
        "lr": lr,
        "steps": steps,
    }


def field() -> list[dict]:
    """Each method's first setting comes before any method's second."""
    return [
        *(case("plain", {}, lr) for lr in (RATE, 1e-4, 3e-5)),
        *(case(name, find_method(name).sweep[place]) for place in range(2) for name in METHODS),
        case("anchor", {"every": 2}),
        case("osf", {"frozen": 0.8}, 1e-4),  # it diverges at the others' rate
        # Of the runs that forget as little as the default, EWC learns most. Here it gets the default's time.
        *(case("ewc", {"strength": strength}, steps=62) for strength in (10000.0, 5000.0)),
        case("anchor+ewc", {"strength": 1000.0}),
        case("anchor+ewc", {"strength": 3000.0, "anchor.trim": 0.0}),
    ]


def run(data: Path, split: str, domain: str, method: str, settings: dict, lr: float, steps: int) -> dict:
    stack = method.split("+")
    tables: dict[str, dict] = {name: {} for name in stack}
    for key, value in settings.items():
        owner, _, name = key.rpartition(".")  # a setting that names no method is the last one's
        tables[owner or stack[-1]][name] = value
    return standard_run(
        data, SMOL, domain, split, method=stack, lr=lr, steps=steps, config={"methods": tables}
    )


def point(found: dict) -> Point:
    (learned, low, high), (forgot, *interval) = (
        found["change_low_high"][name] for name in ("learn", "general")
    )
    varied = found["settings"] | ({} if found["lr"] == RATE else {"rate": found["lr"]})
    varied |= {} if found["steps"] == STEPS else {"steps": found["steps"]}
    label = ", ".join([found["method"], *(f"{key} {value:g}" for key, value in varied.items())])
    return Point(
        label, found["method"], -learned, (-high, -low), forgot, tuple(interval), found["cpu_seconds"]
    )


def finalists(results: Results) -> list[dict]:
    (plain,) = results.having(**case("plain", {}))
    learners = [
        found
        for found in results.having(split="train")
        if point(found).learning >= _LEARNING * point(plain).learning
    ]
    learners.sort(key=lambda found: point(found).forgetting)
    rival = next(found for found in learners if "anchor" not in found["method"])
    stack = next(found for found in learners if "+" in found["method"])
    return [
        case(found["method"], found["settings"], found["lr"], found["steps"])
        | {"split": "test", "domain": domain}
        for domain in DOMAINS[1:]
        for found in (stack, rival, case("anchor", {}), plain)
    ]


def main() -> None:
    arguments = parser(__doc__).parse_args()
    results = Results("frontier")
    results.complete(field(), arguments, run)
    if all(results.having(**one) for one in field()):
        results.complete(finalists(results), arguments, run)
    if points := [point(found) for found in results.having(split="train")]:
        frontier_chart(points, chosen="anchor", file=PLOT)
    rows = [
        [
            found["split"],
            found["domain"],
            one.label,
            f"{one.learning:.3f}",
            f"{one.forgetting:.3f}",
            f"{one.seconds}",
        ]
        for found, one in zip(results, map(point, results), strict=True)
    ]
    print(markdown(["Split", "Data", "Method", "Learned", "Forgot", "CPU seconds"], rows))


if __name__ == "__main__":
    main()
