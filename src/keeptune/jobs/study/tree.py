"""The tree of stages. A stage's key is a hash of all that decides its weights, so arms that agree up to a
point share the stages up to there, and a stored stage is never trained again."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from keeptune.errors import InputError
from keeptune.jobs.study.grid import Arm, stage_methods
from keeptune.jobs.study.material import Material
from keeptune.jobs.study.mixture import Draw
from keeptune.jobs.study.schema import Portion, StagePlan
from keeptune.seeds import keyed_seed, short_hash
from keeptune.train.method import Method


@dataclass(frozen=True, eq=False)
class Node:
    parent: "Node | None"  # the last stage before it that trains
    number: int
    seed: int
    stage: StagePlan
    draws: list[Draw]
    batch_size: int
    settings: dict[str, Any]

    @cached_property
    def key(self) -> str:
        return short_hash(self.settings)

    @property
    def blocks(self) -> int:
        """An epoch's."""
        return sum(draw.count for draw in self.draws)

    @property
    def steps(self) -> int:
        return self.stage.epochs * -(-self.blocks // self.batch_size)

    @property
    def stage_seed(self) -> int:
        """It is the same in every arm, so that a later stage reads the same batches in each."""
        return keyed_seed(self.seed, "stage", self.number)


def grow(arm: Arm, seed: int, material: Material) -> list[Node]:
    """One node a stage. A stage with no tokens has no draws, and is nobody's parent."""
    nodes: list[Node] = []
    parent = None
    for number, stage in enumerate(arm.stages, 1):
        draws = _draws(stage, material, f"stages[{number}]")
        if not (draws or parent):
            raise InputError(f"stages[{number}].data in {material.name} comes to no tokens. Give it some.")
        batch_size = stage.batch_size or material.plan.batch_size
        methods = stage_methods(stage)
        settings: dict[str, Any] = stage.model_dump(
            mode="json", exclude={"name", "data"}, exclude_defaults=True
        ) | {
            "after": parent.key if parent else material.identity,
            "number": number,
            "seed": seed,
            "batch_size": batch_size,
            "data": [[material.identity_of(one.name), one.first, one.last, one.count] for one in draws],
            "methods": {method.name: _without_paths(method) for method in methods},
            "files": [material.method_file(path)[0] for one in methods for path in one.files().values()],
        }
        settings |= {role: digest for one in methods for role, digest in one.fingerprints().items()}
        if stage.stop:
            settings["stop"] |= {"probe": material.validation_key(stage.stop.probe)}
        nodes.append(Node(parent, number, seed, stage, draws, batch_size, settings))
        parent = nodes[-1] if draws else parent
    return nodes


def _without_paths(method: Method) -> dict[str, Any]:
    """A file counts by its content, wherever it lies."""
    paths = list(method.files().values())
    return {name: one for name, one in method.settings.model_dump(mode="json").items() if one not in paths}


def _draws(stage: StagePlan, material: Material, table: str) -> list[Draw]:
    stride = material.plan.max_length - 1
    ranges = [_range(portion, material) for portion in stage.data]
    counts = [
        0
        if portion.share is not None
        else len(blocks)
        if portion.tokens is None
        else -(-portion.tokens // stride)
        for portion, blocks in zip(stage.data, ranges, strict=True)
    ]
    total = sum(counts) / (1 - sum(portion.share or 0 for portion in stage.data))
    draws = []
    for place, (portion, blocks, count) in enumerate(zip(stage.data, ranges, counts, strict=True), 1):
        count = count if portion.share is None else round(portion.share * total)
        if count and not blocks:
            raise InputError(
                f"{table}.data[{place}] in {material.name} asks for tokens of an empty part of "
                f"{portion.name}. Move from and to apart, or give more data."
            )
        if count > len(blocks):
            material.warnings.add(
                f"The stage {stage.name} asks for {count * stride:,} tokens of a part of {portion.name} "
                f"that has {len(blocks) * stride:,}, so it repeats them."
            )
        if not blocks and portion.start < portion.end:
            material.warnings.add(
                f"The stage {stage.name} takes less than a block of {portion.name}, and so none."
            )
        if count:
            draws.append(Draw(portion.name, blocks.start, blocks.stop, count))
    return draws


def _range(portion: Portion, material: Material) -> range:
    """Both ends round alike, so `to = x` and `from = x` part a set with no gap and no overlap."""
    stride, blocks = material.plan.max_length - 1, material.blocks_in(portion)
    if portion.size:
        if portion.size // stride > blocks:
            material.warnings.add(
                f"{portion.name} has {blocks * stride:,} tokens to train on, fewer than the size of "
                f"{portion.size:,}, so all of them are used."
            )
        blocks = min(blocks, portion.size // stride)
    return range(round(portion.start * blocks), round(portion.end * blocks))
