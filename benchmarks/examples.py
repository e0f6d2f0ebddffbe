"""Example forgetting on MNIST, CIFAR-10 and 20 Newsgroups, at 20 epochs, and in a language model.

    python benchmarks/examples.py DATA_FOLDER [--only TEXT]

The parts "overhead" and "saving" compare times, and need an idle machine and one worker.
"""

import csv
import io
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from common import LENGTH, PRECISION, SMOL, Results, fixed_rows, parser, read, scratch
from matplotlib.figure import Figure
from PIL import Image

import keeptune
from keeptune.jobs.examples.records import PruneResult, RankResult
from keeptune.jobs.examples.vision import image_model
from keeptune.jobs.facts.evaluation import auroc
from keeptune.reporting.charts import INK, WIDTH, Drawing, Look, styled

FOLDER = scratch("examples")
CHART = Path(__file__).parent.parent / "docs" / "removal.svg"
EPOCHS, SKIP = 20, "skip-unforgettable"
REMOVALS = {"mnist": ("70%", "90%", "97%"), "cifar10": ("20%", "50%", "80%")}
# Left alone, `rank` would give a small part of MNIST another optimiser than the whole.
RETRAININGS = {"mnist": {"seeds": 3, "config": {"recipe": "mnist"}}, "cifar10": {"seeds": 1}}
LANGUAGE = {"model": SMOL, "epochs": 4, "lr": 3e-4, "max_length": LENGTH + 1}
LANGUAGE_ROWS = 96
OPTIONS = {
    "mnist": {},
    "permuted-mnist": {"config": {"permute": True}},
    "cifar10": {"config": {"augment": True, "precision": PRECISION}},
    "20newsgroups": {"model": "words"},
}
TEN_MILLION = """
import resource, torch, keeptune
tracker, logits, labels = keeptune.ForgettingTracker(10**7), torch.randn(1000, 10), torch.arange(1000) % 10
for ids in torch.arange(10**7).split(1000):
    tracker.update(ids, logits, labels)
tracker.state_dict()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
"""


def arrays(data: Path, name: str) -> dict[str, np.ndarray]:
    if "mnist" in name:
        return dict(np.load(data / "mnist" / "mnist.npz"))
    stored, found = dict(np.load(data / "cifar10" / "cifar10-jpegbytes.npz")), {}
    for split in "train", "test":
        files = np.split(stored[f"jpeg_{split}"], stored[f"offsets_{split}"][1:-1])
        found[f"x_{split}"] = np.stack([Image.open(io.BytesIO(one.tobytes())) for one in files])
        found[f"y_{split}"] = stored[f"y_{split}"]
    return found


def with_noise(labels: np.ndarray) -> np.ndarray:
    """A tenth move to another class."""
    draws, (names, classes) = np.random.default_rng(0), np.unique(labels, return_inverse=True)
    moved = draws.permutation(len(labels))[: len(labels) // 10]
    classes[moved] = (classes[moved] + draws.integers(1, len(names), len(moved))) % len(names)
    return names[classes]


def source(data: Path, name: str, noisy: bool = False) -> tuple[dict, np.ndarray]:
    """As arguments of `rank`, and which labels were changed."""
    if name == "20newsgroups":
        rows = read(data, name, "train")
        true = np.array([row["label"] for row in rows])
        labels = with_noise(true) if noisy else true
        rows = [{"text": row["text"], "label": str(label)} for row, label in zip(rows, labels, strict=True)]
        return {"data": rows, "eval": read(data, name, "test")}, labels != true
    found, path = arrays(data, name), FOLDER / f"{name}-{noisy}.npz"
    labels = with_noise(found["y_train"]) if noisy else found["y_train"]
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        np.savez(path, **found | {"y_train": labels})
    return {"data": path}, labels != found["y_train"]


def rank(given: dict, name: str, folder: str, **options: object) -> RankResult:
    return keeptune.examples.rank(
        **given, out=FOLDER / folder, **{"epochs": EPOCHS} | OPTIONS[name] | options
    )


def prune(ranking: Path, path: Path, share: str) -> PruneResult:
    path.unlink(missing_ok=True)
    return keeptune.examples.prune(ranking, path, remove=share)


def overhead() -> dict:
    """The tracker's own time, within a plain PyTorch loop on the network for MNIST."""
    model, tracker = image_model("cnn", (28, 28, 1), 10), keeptune.ForgettingTracker(60_000)
    optimizer, shares = torch.optim.SGD(model.parameters(), 0.01, 0.5), []
    images, labels = torch.randn(60_000, 1, 28, 28), torch.arange(60_000) % 10
    for _ in range(3):
        started, own = time.perf_counter(), 0.0
        for ids in torch.randperm(60_000).split(64):
            logits, targets, before = model(images[ids]), labels[ids], time.perf_counter()
            tracker.update(ids, logits, targets)
            own += time.perf_counter() - before
            torch.nn.functional.cross_entropy(logits, targets).backward()
            optimizer.step()
            optimizer.zero_grad()
        shares.append(own / (time.perf_counter() - started - own))
    peak = subprocess.run([sys.executable, "-c", TEN_MILLION], capture_output=True, check=True).stdout
    return {"share": round(statistics.median(shares), 4), "peak_mb_for_ten_million": int(peak)}


def run(data: Path, part: str, name: str, remove: str = "", method: str = "") -> dict:
    if part == "overhead":
        return overhead()
    if part == "language":
        return language(data, name)
    if part == "held-out":
        return held_out(data, name, method)
    given, changed = source(data, name, noisy=part == "noise")
    if part == "noise":
        rank(given, name, f"{name}-noise")
        rows = list(csv.DictReader((FOLDER / f"{name}-noise" / "examples.csv").open(encoding="utf-8")))
        changed = changed[[int(row["row"]) for row in rows]]
        columns = "suspicion", "forgetting_score"
        return {one: round(auroc([float(row[one]) for row in rows], changed), 4) for one in columns}
    if part == "saving":
        runs = {one: rank(given, name, f"{name}-timed-{one}", method=one).runs[0] for one in ("plain", SKIP)}
        return {method: one.model_dump(include={"seconds", "trained"}) for method, one in runs.items()}
    if part == "skipping":
        return {"test": [one.test for one in rank(given, name, f"{name}-{SKIP}", method=SKIP, seeds=5).runs]}
    result, ranking = rank(given, name, name, seeds=5), FOLDER / name
    if part == "unforgettable":
        return {"by_seeds": result.unforgettable, "test": [one.test for one in result.runs]}
    if part == "alternation":
        return keeptune.examples.alternate(ranking, FOLDER / f"{name}-halves").model_dump(
            include={"experiments"}
        )
    if part == "equal-steps":
        return equal_steps(ranking, name, remove)
    return removal(ranking, given["data"], name, remove)


def held_out(data: Path, name: str, method: str) -> dict:
    """The last sixth of the training rows stands in for the test set, to judge a form of skipping on."""
    found, path, parts = arrays(data, name), FOLDER / f"{name}-held-out-{method}.npz", {}
    for axis in "xy":
        whole = found[f"{axis}_train"]
        parts[f"{axis}_train"], parts[f"{axis}_test"] = np.split(whole, [len(whole) * 5 // 6])
    FOLDER.mkdir(parents=True, exist_ok=True)
    np.savez(path, **parts)
    return {
        "held_out": [one.test for one in rank({"data": path}, name, path.stem, method=method, seeds=3).runs]
    }


def equal_steps(ranking: Path, name: str, share: str) -> dict:
    """Fewer rows also mean fewer steps. This gives them back, to tell the two apart."""
    path = FOLDER / f"{name}-equal-steps.npz"
    pruned = prune(ranking, path, share)
    epochs = EPOCHS * pruned.rows // (pruned.rows - pruned.removed)
    runs = rank({"data": path}, name, path.stem, epochs=epochs, **RETRAININGS[name]).runs
    return {"epochs": epochs, "pruned": [one.test for one in runs]}


def removal(ranking: Path, whole: Path, name: str, share: str) -> dict:
    """`rank` does the retraining, since it resumes, and `--verify` would train on all rows for each share."""
    paths = {kind: FOLDER / f"{name}-{kind}-{share}.npz" for kind in ("pruned", "random")}
    pruned, found = prune(ranking, paths["pruned"], share), dict(np.load(whole))
    kept = np.random.default_rng(0).permutation(pruned.rows)[pruned.removed :]
    np.savez(paths["random"], **found | {key: found[key][kept] for key in ("x_train", "y_train")})
    return pruned.model_dump(include={"forgettable_removed"}) | {
        kind: [one.test for one in rank({"data": path}, name, path.stem, **RETRAININGS[name]).runs]
        for kind, path in paths.items()
    }


def language(data: Path, name: str) -> dict:
    """Which tokens and rows are forgotten, and the test loss with half of the rows."""
    rows, tests = (fixed_rows(read(data, name, split), LANGUAGE_ROWS, SMOL) for split in ("train", "test"))
    home = FOLDER / name
    home.mkdir(parents=True, exist_ok=True)

    def trained(kind: str) -> RankResult:
        options = LANGUAGE | {"eval": tests, "config": {"precision": PRECISION}}
        return keeptune.examples.rank(home / f"{kind}.jsonl", home / kind, **options)

    for kind, own in ("all", rows), ("random", rows[::2]), ("other-random", rows[1::2]):
        (home / f"{kind}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    result = trained("all")
    prune(home / "all", home / "pruned.jsonl", "50%")
    tokens = keeptune.ForgettingTracker.load(home / "all" / "seeds" / "0.safetensors").scores()
    table = list(csv.DictReader((home / "all" / "examples.csv").open(encoding="utf-8")))
    columns = {
        key: [float(row[key]) for row in table] for key in ("forgetting_events", "tokens", "confidence")
    }
    return {
        "token_shares": {key: round(tokens[key].mean(), 4) for key in ("unforgettable", "never_learned")},
        "most_forgotten": [one.model_dump() for one in result.tokens[:8]],
        "unforgettable_rows": result.unforgettable[0],
        "row_events_against": {
            key: round(statistics.correlation(columns["forgetting_events"], columns[key]), 2)
            for key in ("tokens", "confidence")
        },
        "runs": {
            kind: trained(kind).runs[0].model_dump(include={"trained", "test"})
            for kind in ("all", "pruned", "random", "other-random")
        },
    }


def draw(results: Results) -> None:
    legend = [("by forgetting", Look.number(0)), ("at random", Look.number(1))]
    with styled(CHART.stem):
        figure = Figure(figsize=(WIDTH, 3.2), layout="constrained")
        for axes, name in zip(figure.subplots(1, len(REMOVALS)), REMOVALS, strict=True):
            (whole,) = results.having(part="unforgettable", name=name)
            points = [results.having(part="removal", name=name, remove=share)[0] for share in REMOVALS[name]]
            shares = [0, *(int(share.removesuffix("%")) for share in REMOVALS[name])]
            for kind, (_, look) in zip(("pruned", "random"), legend, strict=True):
                scores = [
                    100 * statistics.fmean(one) for one in (whole["test"], *(one[kind] for one in points))
                ]
                axes.plot(shares, scores, color=look.colour, marker=look.marker)
            axes.axvline(100 * whole["by_seeds"][-1], color=INK, linestyle="--", linewidth=1)
            axes.set_title(name, color=INK, size=9, weight="bold", loc="left")
            axes.set(xlabel="rows removed, %", ylabel="test accuracy, %")
    caption = "The unforgettable rows run out at the dashed line."
    CHART.write_text(Drawing(CHART.stem, "Removing rows", caption, figure, legend).file(), encoding="utf-8")


def main() -> None:
    cases = [
        {"part": "overhead", "name": "mnist"},
        *({"part": "noise", "name": name} for name in ("mnist", "20newsgroups", "cifar10")),
        *({"part": "unforgettable", "name": name} for name in OPTIONS),
        *({"part": "held-out", "name": "mnist", "method": method} for method in ("plain", SKIP)),
        *(
            {"part": one, "name": name}
            for name in ("mnist", "20newsgroups")
            for one in ("skipping", "saving")
        ),
        {"part": "alternation", "name": "cifar10"},
        *({"part": "removal", "name": name, "remove": one} for name in REMOVALS for one in REMOVALS[name]),
        {"part": "equal-steps", "name": "mnist", "remove": "70%"},
        *({"part": "language", "name": name} for name in ("music", "math")),
    ]
    results = Results("examples")
    results.complete(cases, parser(__doc__).parse_args(), run)
    ranked = all(results.having(part="unforgettable", name=name) for name in REMOVALS)
    if ranked and all(results.having(**case) for case in cases if case["part"] == "removal"):
        draw(results)


if __name__ == "__main__":
    main()
