"""Every method at two settings on music, then the finalists on the other domains.

    python benchmarks/frontier.py DATA_FOLDER [--only TEXT]

The field runs on the "train" split of common.py, and the finalists are chosen there:
the two runs of other methods that forget least among those with 95% of plain's learning. Only they meet
the test rows, where standard.py has the default. The cost is the whole run's processor time, which for the
first run also holds measuring the base model, unless the cache has that.
"""

from pathlib import Path

from common import DOMAINS, SMOL, TRAINING, Results, markdown, parser, standard_run

from keeptune.methods import find_method
from keeptune.reporting.frontier import Point, frontier_chart

PLOT = Path(__file__).parent.parent / "docs" / "frontier.svg"
RATE = TRAINING["lr"]
METHODS = "anchor replay mix-review ewc l2-sp recadam rho-1 flow eaft weight-averaging lines osf".split()  # noqa: SIM905


def case(method: str, settings: dict, lr: float = RATE) -> dict:
    return {"split": "train", "domain": "music", "method": method, "settings": settings, "lr": lr}


def field() -> list[dict]:
    """Each method's first setting comes before any method's second."""
    return [
        *(case("plain", {}, lr) for lr in (RATE, 1e-4, 3e-5)),
        *(case(name, find_method(name).sweep[place]) for place in range(2) for name in METHODS),
        case("osf", {"frozen": 0.8}, 1e-4),  # it diverges at the others' rate
        case("anchor+ewc", {"strength": 1000.0}),
    ]


def run(data: Path, split: str, domain: str, method: str, settings: dict, lr: float) -> dict:
    config = {"methods": {method.split("+")[-1]: settings}}  # in a stack, the settings are the last one's
    return standard_run(data, SMOL, domain, split, method=method.split("+"), lr=lr, config=config)


def point(found: dict) -> Point:
    (learned, low, high), (forgot, *interval) = (
        found["change_low_high"][name] for name in ("learn", "general")
    )
    varied = found["settings"] | ({} if found["lr"] == RATE else {"rate": found["lr"]})
    label = ", ".join([found["method"], *(f"{key} {value:g}" for key, value in varied.items())])
    return Point(
        label, found["method"], -learned, (-high, -low), forgot, tuple(interval), found["cpu_seconds"]
    )


def finalists(results: Results) -> list[dict]:
    (plain,) = results.having(**case("plain", {}))
    rivals = [
        found
        for found in results.having(split="train")
        if "anchor" not in found["method"] and point(found).learning >= 0.95 * point(plain).learning
    ]
    best = sorted(rivals, key=lambda found: point(found).forgetting)[:2]
    return [
        case(found["method"], found["settings"], found["lr"]) | {"split": "test", "domain": domain}
        for domain in DOMAINS[1:]
        for found in best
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
