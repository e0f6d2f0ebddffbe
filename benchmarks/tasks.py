"""Tasks in sequence on all-MiniLM-L6-v2, with at most 150 rows a task, of at most 64 tokens.

    python benchmarks/tasks.py DATA_FOLDER [--only TEXT]

The "dev" parts read no test file. They are for choosing the rates, widths and strengths at which the
other parts run. The part "step" needs an idle machine. "ctr" has its default, measured gates in the part
"orders", and the paper's form in all others.
"""

import json
import random
import shutil
import time
from dataclasses import asdict
from itertools import product
from pathlib import Path
from statistics import fmean
from unittest import mock

import torch
from common import PRECISION, Results, markdown, parser, scratch

import keeptune
from keeptune.jobs.tasks import plugin
from keeptune.jobs.tasks.data import Task, in_orders, open_tasks, read_labelled, subsample
from keeptune.jobs.tasks.methods import make_method
from keeptune.jobs.tasks.network import load_encoder
from keeptune.jobs.tasks.run import figures as sequence_figures
from keeptune.jobs.tasks.trainer import DEFAULT_MODEL, TaskSettings, TaskTrainer, new_model
from keeptune.progress import Warnings
from keeptune.runs.atomic import write_text

LIMITS = {"rows": 150, "test_rows": 200, "max_length": 64}
MAIN = "ctr", "ctr-strict", "b-cl", "hat", "naive", "separate", "joint"
OTHERS = "l2", "ewc", "replay", "der++", "a-gem", "owm", "ucl", "cat"
TESTS = {
    "asc": (*MAIN, "chained"),
    "dsc-small": MAIN + OTHERS,
    "20newsgroups": MAIN,
    "mixed": ("ctr",),
}
# The order changes nothing for separate adapters, so their three runs differ by seed.
THRICE = {"ctr": "orders", "chained": "orders", "separate": "seeds"}
DEV_TASKS = {"asc": 8, "dsc-small": 3}  # and twice as many in "dev-long"
_NARROW = [(64, 3e-4), (64, 1e-3), (64, 3e-3)]
_ADAPTERS = {  # widths and rates
    "separate": [*_NARROW, (256, 1e-3), (1000, 2.5e-4)],
    "chained": [*_NARROW, (256, 5e-4), (256, 1e-3), (1000, 2.5e-4), (1000, 5e-4)],
    "merged": _NARROW,
    "joint": [(64, 1e-3)],
}


def ctr_with(shared_rate: float, **settings: object) -> dict:
    return {"methods": {"ctr": settings | {"shared_rate": shared_rate}}}


DEV = [
    *(("asc", method, {"width": width, "lr": lr}) for method, own in _ADAPTERS.items() for width, lr in own),
    *(("asc", "ctr", {"width": 1000, "lr": lr} | ctr_with(1)) for lr in (5e-4, 1e-3, 2e-3)),
    ("asc", "ctr", {"width": 1000, "lr": 1e-3} | ctr_with(1, norms=False)),
    *(("asc", "ctr", ctr_with(rate)) for rate in (0.2, 0.05)),
    *(
        ("dsc-small", method, {"methods": {method: {setting: value}}})
        for method, setting, values in (
            ("l2", "strength", (0.01, 0.1, 1)),
            ("ewc", "strength", (10, 100, 1000)),
            ("owm", "alpha", (0.1, 1, 10)),
            ("ucl", "strength", (0.01, 0.1, 1)),
        )
        for value in values
    ),
]
DIAGNOSES = [ctr_with(0.05, routing="transfer"), ctr_with(1, routing="transfer") | {"capsule_size": 24}]
# HAT's first order is in the part "test".
ORDERS = [
    *product(("mixed", "20newsgroups"), ("ctr", "merged"), [0]),
    *product(("asc", "dsc-small"), ("ctr", "merged"), range(3)),
    *((protocol, "hat", order) for order in (1, 2) for protocol in ("asc", "dsc-small")),
]
# One order cannot tell these apart, so each gets two more.
FINALISTS = [
    *(("chained", *one) for one in ((64, 1e-3), (256, 5e-4), (1000, 2.5e-4))),
    *(("merged", *one) for one in ((64, 1e-3), (1000, 2.5e-4))),
]
# Where the dev parts prefer something to a method's defaults.
CHOSEN = {
    "separate": {"lr": 3e-3},
    "chained": {"width": 256},
    "l2": {"methods": {"l2": {"strength": 0.1}}},
    "owm": {"methods": {"owm": {"alpha": 1}}},
}


def tasks_of(data: Path, protocol: str, dev: bool = True) -> list[Task]:
    return open_tasks(protocol, data, lambda path: read_labelled(path, {}, None, Warnings()), dev)[0]


def dev_folder(data: Path, protocol: str, count: int) -> Path:
    """Dev files are tiny, so the training rows beyond the cap join them, in the tasks that have most."""
    folder, cap = scratch("tasks", "dev", protocol, count), LIMITS["rows"]
    # SemEval's two have a third label, and are unlike the other 17.
    binary = [task for task in tasks_of(data, protocol) if len(task.labels) == 2]
    for task in sorted(binary, key=lambda task: -len(task.train))[:count]:
        train = subsample(task, None, None).train
        (folder / task.name).mkdir(parents=True, exist_ok=True)
        seen = {row.text for row in train[:cap]}  # ASC has a sentence once for each of its aspects
        held = [row for row in task.test + train[cap:] if row.text not in seen]
        for split, rows in ("train", train[:cap]), ("test", held):
            cells = ({key: value for key, value in asdict(row).items() if value} for row in rows)
            write_text(
                folder / task.name / f"{split}.jsonl", "".join(json.dumps(one) + "\n" for one in cells)
            )
    return folder


def in_order(data: Path, protocol: str, name: str, order: int, config: dict) -> dict:
    """One order of `tasks run`. Only `ctr` changes old tasks, so the others are scored less often."""
    given = [subsample(one, LIMITS["rows"], LIMITS["test_rows"]) for one in tasks_of(data, protocol, False)]
    tasks, settings, started = in_orders(given, order + 1)[-1], TaskSettings(**config), time.process_time()
    (method, mode), (encoder, tokenizer) = make_method(name, {}, None), load_encoder(DEFAULT_MODEL)
    model = new_model(encoder, method, mode, settings)
    trainer, draws_on = TaskTrainer(model, tokenizer, method, LIMITS["max_length"], settings), []
    matrix: list[list[float | None]] = [[None] * len(tasks) for _ in tasks]
    for stage, task in enumerate(tasks):
        draws_on.append([round(share, 2) for share in trainer.learn([task]).draws_on.values()])
        first = 0 if name == "ctr" or task is tasks[-1] else stage
        final = [trainer.score(one) for one in tasks[first : stage + 1]]
        matrix[stage][first : stage + 1] = [one.macro_f1 for one in final]
    found = sequence_figures(matrix)
    return {
        **{key: round(100 * found[key], 2) for key in ("final", "learned", "forgetting")},
        "accuracy": round(100 * fmean(one.accuracy for one in final), 2),
        "tasks_changed": sum(one.macro_f1 != matrix[at][at] for at, one in enumerate(final)),
        "final_by_task": {
            one.name: round(100 * own.macro_f1, 1) for one, own in zip(tasks, final, strict=True)
        },
        "draws_on": draws_on,
        "lr": trainer.lr,
        "cpu_seconds": round(time.process_time() - started),
        "precision": config["precision"],
    }


def step_seconds(data: Path, method: str, config: dict) -> float:
    """Of a step on the last ASC domain. The other 18 come first, each in brief, but for a plain adapter."""
    folder = scratch("tasks", "step", method)
    shutil.rmtree(folder, ignore_errors=True)
    *earlier, last = sorted(one.name for one in (data / "asc").iterdir())
    for name in [*([] if method == "naive" else earlier), last]:
        lines = (data / "asc" / name / "train.jsonl").read_text(encoding="utf-8").splitlines()
        rows = list(map(json.loads, random.Random(0).sample(lines, 112 if name == last else 16)))
        epochs = 5 if name == last else 1
        result = keeptune.tasks.add(
            folder, name, rows, method=method, epochs=epochs, max_length=64, config=config
        )
    assert result.design.width == config["width"]
    return round(result.tasks[-1].seconds / result.tasks[-1].steps, 3)


def diagnosis(data: Path, config: dict) -> dict:
    """What the paper's gates do in the third of three tasks: reviews, newsgroups and reviews again."""
    config = dict(config)
    size, settings = config.pop("capsule_size", 3), TaskSettings(**config)
    tasks = [subsample(task, LIMITS["rows"], None) for task in tasks_of(data, "mixed")[:3]]
    method, mode = make_method("ctr", settings.methods, None)
    encoder, tokenizer = load_encoder(DEFAULT_MODEL)
    with mock.patch.multiple(plugin, _SIZE=size, _VOTES=3 * size):
        model = new_model(encoder, method, mode, settings)
        trainer = TaskTrainer(model, tokenizer, method, LIMITS["max_length"], settings)
        for task in tasks[:2]:
            trainer.learn([task])
        gates = [one.sharing.routers[0].gate for one in model.plugins]
        wishes = []  # each [rows, earlier tasks]: how the loss changes as a gate opens

        def watch(_: object, __: object, logits: torch.Tensor) -> None:
            if logits.requires_grad:
                logits.register_hook(lambda gradient: wishes.append(gradient[:, :2, 0].float()))

        for gate in gates:
            gate.register_forward_hook(watch)
        opened = trainer.learn(tasks[2:]).draws_on
        found = {
            "open": list(opened.values()),
            "gradient_opens": (torch.cat(wishes) < 0).float().mean(0).tolist(),
        }

        def scored() -> float:
            return round(100 * trainer.score(tasks[2]).macro_f1, 2)

        found["macro_f1"] = scored()

        def shut(_: object, __: object, logits: torch.Tensor) -> None:
            logits[:, :2, 0] = -torch.inf

        for gate in gates:
            gate.register_forward_hook(shut)
        found["gates_shut"] = scored()
        for one in model.plugins:
            one.hidden[2].data[one.claimed([0, 1])[0]] = -1
        return found | {"units_off_too": scored()}


def run(
    data: Path, part: str, protocol: str, method: str, settings: dict | None = None, order: int = 0
) -> dict:
    config = {"precision": PRECISION} | (settings or {})
    if part == "step":
        return {"seconds_a_step": {one: step_seconds(data, one, config) for one in (method, "naive")}}
    if part == "diagnosis":
        return diagnosis(data, config)
    if part == "orders":
        return in_order(data, protocol, method, order, config)
    if method == "ctr" and "methods" not in config:
        config["methods"] = {"ctr": {"routing": "transfer"}}
    source, options = protocol, {"data": data}
    if part.startswith("dev"):
        count = DEV_TASKS[protocol] * (2 if part == "dev-long" else 1)
        source, options = dev_folder(data, protocol, count), {"orders": 3 if part == "dev-orders" else 1}
    elif part in ("short", "bert-base"):  # three tasks of 100 rows, for what is too slow to run on all
        options["rows"] = 100
        options["tasks"] = [task.name for task in tasks_of(data, protocol)[:3]]
        options["model"] = "google-bert/bert-base-uncased" if part == "bert-base" else None
    elif (part, protocol) == ("test", "asc") and method in THRICE:
        options[THRICE[method]] = 3
    out = scratch("tasks", part.partition("-orders")[0], protocol, method, settings)
    result = keeptune.tasks.run(source, out, method=method, config=config, **LIMITS | options)
    (standing,), first = result.standings, result.runs[0]
    figures = {
        name: round(100 * one.value, 2)
        for name in ("final", "learned", "forgetting")
        if (one := getattr(standing.macro_f1, name))
    }
    return (
        figures
        | {
            "accuracy": round(100 * standing.accuracy.final.value, 2),
            "final_by_run": [round(100 * fmean(one.macro_f1[-1]), 2) for one in result.runs],
            "lr": first.lr,
            "free": first.free,
            "seconds": round(standing.seconds),
            "precision": config["precision"],
        }
        | (first.model_dump(include={"tasks", "draws_on"}) if protocol == "mixed" else {})
    )


def cases() -> list[dict]:
    every = [
        *(("dev", *case) for case in DEV),
        *(("dev-long", "dsc-small", "ctr", ctr_with(rate)) for rate in (1, 0.2, 0.05)),
        *(("dev-orders", "asc", method, {"width": width, "lr": lr}) for method, width, lr in FINALISTS),
        *(("test", name, method, CHOSEN.get(method)) for name, own in TESTS.items() for method in own),
        *(("test", name, "ctr", ctr_with(1)) for name in ("asc", "dsc-small", "20newsgroups")),
        *(("short", name, method) for name in ("dsc-small", "20newsgroups") for method in ("lamol", "ctr")),
        *(("diagnosis", "mixed", "ctr", settings) for settings in DIAGNOSES),
        ("bert-base", "asc", "ctr"),
        ("step", "asc", "ctr", {"width": 1000, "precision": "fp32"}),
    ]
    every += [("orders", protocol, method, None, order) for protocol, method, order in ORDERS]
    keys = "part", "protocol", "method", "settings", "order"
    return [dict(zip(keys, case, strict=False)) for case in every]


def main() -> None:
    results = Results("tasks")
    results.complete(cases(), parser(__doc__).parse_args(), run)
    keys = "part", "protocol", "method", "settings", "order", "accuracy", "final", "learned", "forgetting"
    rows = [[str(found.get(key, "")) for key in keys] for found in results if "final" in found]
    print(markdown([key.capitalize() for key in keys], rows))


if __name__ == "__main__":
    main()
