"""Example forgetting on MNIST, CIFAR-10 and 20 Newsgroups, at 20 epochs.

    python benchmarks/examples.py DATA_FOLDER [--only TEXT]

The parts "overhead" and "skipping" compare times, and need an idle machine and one worker.
"""

import csv
import io
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from common import Results, parser, read, scratch
from PIL import Image

import keeptune
from keeptune.measure.knowledge import auroc
from keeptune.models.vision import image_model

FOLDER = scratch("examples")
EPOCHS = 20
OPTIONS = {
    "mnist": {},
    "permuted-mnist": {"config": {"permute": True}},
    "cifar10": {"config": {"augment": True}},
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


def rank(given: dict, name: str, folder: str, **options: object) -> object:
    return keeptune.examples.rank(**given, out=FOLDER / folder, epochs=EPOCHS, **OPTIONS[name], **options)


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


def run(data: Path, part: str, name: str, remove: str = "") -> dict:
    if part == "overhead":
        return overhead()
    given, changed = source(data, name, noisy=part == "noise")
    if part == "noise":
        rank(given, name, f"{name}-noise")
        rows = list(csv.DictReader((FOLDER / f"{name}-noise" / "examples.csv").open(encoding="utf-8")))
        changed = changed[[int(row["row"]) for row in rows]]
        columns = "suspicion", "forgetting_score"
        return {one: round(auroc([float(row[one]) for row in rows], changed), 4) for one in columns}
    if part == "skipping":
        methods = "plain", "skip-unforgettable"
        runs = {one: rank(given, name, f"{name}-{one}", method=one, seeds=3).runs for one in methods}
        return {method: [one.model_dump(exclude={"format"}) for one in own] for method, own in runs.items()}
    result, ranking = rank(given, name, name, seeds=5), FOLDER / name
    if part == "unforgettable":
        return {"by_seeds": result.unforgettable, "test": [one.test for one in result.runs]}
    if part == "alternation":
        return keeptune.examples.alternate(ranking, FOLDER / f"{name}-halves").model_dump(
            include={"experiments"}
        )
    (out := FOLDER / f"{name}-less-{remove}.npz").unlink(missing_ok=True)
    pruned = keeptune.examples.prune(ranking, out, remove=remove, verify=True)
    return pruned.model_dump(include={"removed", "forgettable_removed", "verification"})


def main() -> None:
    cases = [
        {"part": "overhead", "name": "mnist"},
        *({"part": "noise", "name": name} for name in ("mnist", "20newsgroups", "cifar10")),
        *({"part": "skipping", "name": name} for name in ("mnist", "20newsgroups")),
        *({"part": "unforgettable", "name": name} for name in ("mnist", "permuted-mnist", "cifar10")),
        {"part": "alternation", "name": "cifar10"},
        *({"part": "removal", "name": "mnist", "remove": share} for share in ("70%", "90%", "97%")),
        *({"part": "removal", "name": "cifar10", "remove": share} for share in ("10%", "30%", "60%")),
    ]
    Results("examples").complete(cases, parser(__doc__).parse_args(), run)


if __name__ == "__main__":
    main()
