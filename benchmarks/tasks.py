"""Tasks in sequence on all-MiniLM-L6-v2, with at most 150 rows a task, of at most 64 tokens.

    python benchmarks/tasks.py DATA_FOLDER [--only TEXT]

Cases of the split "dev" are for choosing settings, on a few small ASC domains. Only "test" meets test rows.
"""

from pathlib import Path

from common import Results, markdown, parser, scratch

import keeptune

LIMITS = {"rows": 150, "test_rows": 200, "max_length": 64}
SMALL = ["CanonG3", "Nokia6610", "NikonCoolpix4300", "Router", "Speaker", "Computer"]
MAIN = "ctr", "ctr-strict", "b-cl", "hat", "naive", "chained", "separate", "joint"
OTHERS = "l2", "ewc", "replay", "der++", "a-gem", "owm", "ucl", "cat"


def run(data: Path, split: str, protocol: str, method: str) -> dict:
    options = {"dev": True, "tasks": SMALL} if split == "dev" else {}
    if (split, protocol) == ("test", "asc") and method in ("ctr", "separate"):
        # The order changes nothing for separate adapters, so their three runs differ by seed.
        options["orders" if method == "ctr" else "seeds"] = 3
    out = scratch("tasks", split, protocol, method)
    result = keeptune.tasks.run(protocol, out, data=data, method=method, **LIMITS, **options)
    first = result.runs[0].model_dump(
        include={"tasks", "draws_on", "free"} if protocol == "mixed" else {"free"}
    )
    return result.standings[0].model_dump(exclude={"method"}) | first


def main() -> None:
    cases = [
        *(("dev", "asc", method) for method in ("ctr", "chained", "separate", "ctr-strict")),
        *(("test", name, method) for name in ("asc", "dsc-small", "20newsgroups") for method in MAIN),
        *(("test", "dsc-small", method) for method in OTHERS),
        ("test", "mixed", "ctr"),
    ]
    results, keys = Results("tasks"), ("split", "protocol", "method")
    results.complete(
        [dict(zip(keys, case, strict=True)) for case in cases], parser(__doc__).parse_args(), run
    )
    figures = "final", "learned", "forgetting"
    rows = [
        [found[key] for key in keys]
        + [f"{100 * one['value']:.1f}" if (one := found["macro_f1"][name]) else "n/a" for name in figures]
        for found in results
    ]
    print(markdown(["Split", "Protocol", "Method", "Final macro-F1", "Learned", "Forgetting"], rows))


if __name__ == "__main__":
    main()
