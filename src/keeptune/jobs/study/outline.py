"""Trying out each kind of stage that is left: it shows what a method refuses, and gives the estimate."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from keeptune import processes
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.encode import document
from keeptune.jobs.study.material import Material
from keeptune.jobs.study.training import prepared
from keeptune.jobs.study.tree import Node
from keeptune.seeds import short_hash
from keeptune.train.method import Stage

_SCORING_COST = 0.3  # of a scored token, in trained tokens
_READINGS_OF_A_PROBE = 3  # in a stage: its test rows, its validation rows, and the trace


def seconds_for(nodes: Sequence[Node], material: Material) -> float:
    """At most, where a stage may stop early."""
    if not nodes:
        return 0.0
    plan, base = material.plan, material.origin.load(material.placement, 0)
    block = document([index % material.origin.vocabulary for index in range(plan.max_length)])
    paces: dict[bool, float] = {}  # seconds a token, with LoRA and without
    overheads: dict[str, float] = {}
    seconds = 0.0
    for node in nodes:
        settings = node.stage
        kind = short_hash(
            [node.settings["methods"], node.settings["files"], settings.lora, node.steps, node.batch_size]
        )
        if kind not in overheads:
            batch = collate([block] * node.batch_size)
            try:
                model, stage, methods = prepared(node, base, material, partial(_same, batch))
            except InputError as error:
                raise InputError(f"stages[{node.number}] in {material.name}: {error}") from None
            overheads[kind] = sum(method.overhead() for method in methods)
            if bool(settings.lora) not in paces:
                paces[bool(settings.lora)] = _pace(model, stage, batch)
        readings = _READINGS_OF_A_PROBE * len(plan.data) + (settings.epochs if settings.stop else 0)
        tokens = settings.epochs * node.blocks * plan.max_length + node.steps * overheads[kind]
        seconds += paces[bool(settings.lora)] * (tokens + _SCORING_COST * readings * plan.probe_tokens)
    return seconds


def _same(batch: Batch, _step: int) -> Batch:
    return batch


def _pace(model: Any, stage: Stage, batch: Batch) -> float:
    part, times = stage.objective.split(batch)[0], list[float]()
    while len(times) < 2 or (sum(times) < 1 and len(times) < 5):  # the first pass is slow
        started = time.monotonic()
        loss = stage.objective.predict(model, part).losses.mean()
        loss.backward()
        loss.item()  # waits for a GPU
        times.append(processes.gathered(time.monotonic() - started)[0])  # all must make as many passes
    return min(times) / part.targets.numel() / processes.count()
