"""Forgetting events for each example (Toneva et al., arXiv 1812.05159), and related scores."""

import os
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from keeptune import processes
from keeptune.errors import InputError, first_line
from keeptune.runs.atomic import replacing
from keeptune.runs.checksums import load_tensors, tensors_checksum
from keeptune.runs.records import FORMAT

_COUNTS = "presentations", "forgetting", "learning", "first_learned", "right"
_SUMS = "margin", "margins", "el2n", "confidence", "confidence_squared"
# `update` only copies its arguments. The arithmetic is done for this many calls at once.
_CALLS_AT_ONCE = 64
_MOST_LOGITS_HELD = 1 << 14  # of one call; larger ones are reduced at once

Scores = dict[str, np.ndarray]


class ForgettingTracker:
    """Call `update` with the logits of each training step, from before the weights move.

    An example is seen only in its own batches, so the counts are lower bounds. Ids run from 0. Without `size`
    the tables grow as needed, which waits for the device now and then. With `distributed`, every process
    of torch.distributed keeps the whole record, and all must make the same calls in the same order.
    """

    def __init__(self, size: int | None = None, *, distributed: bool = False) -> None:
        self._size, self._grows, self._distributed = size or 0, size is None, distributed
        # Entry 0 collects ignored labels and entry 1 ids out of range, so no check waits for the device.
        self._tables = {name: torch.zeros(self._size + 2, dtype=torch.int32) for name in _COUNTS}
        self._tables |= {name: torch.zeros(self._size + 2) for name in _SUMS}
        self._pending: list[tuple[Tensor, Tensor, Tensor | None]] = []

    def update(self, ids: Any, logits: Tensor, labels: Any) -> None:
        """`logits` is [examples, classes]. A negative label is ignored; an id may come more than once."""
        ids, labels = torch.as_tensor(ids), torch.as_tensor(labels)
        if logits.ndim != 2 or logits.shape[1] < 2 or not ids.shape == labels.shape == logits.shape[:1]:
            raise InputError(
                "update takes ids [examples], logits [examples, two or more classes] and labels [examples], "
                f"not {list(ids.shape)}, {list(logits.shape)} and {list(labels.shape)}."
            )
        if ids.is_floating_point() or labels.is_floating_point():
            raise InputError("ids and labels must be integers. For soft labels, give labels.argmax(-1).")
        ids, labels = (
            one.to(logits.device, torch.long, non_blocking=not logits.is_cpu, copy=True)
            for one in (ids, labels)
        )
        if self._distributed or logits.numel() > _MOST_LOGITS_HELD:
            self._pending.append((ids, _observe(logits.detach(), labels), None))
        else:
            self._pending.append((ids, logits.detach().clone(), labels))
        if len(self._pending) >= _CALLS_AT_ONCE:
            self._flush()

    def scores(self) -> Scores:
        """A column for each score, with an entry for each id."""
        return self.combine([self])

    @staticmethod
    def combine(runs: Sequence["ForgettingTracker"]) -> Scores:
        """The scores over several runs, such as seeds. Counts add up, and the others are means."""
        return _over_runs([run.state_dict() for run in runs])

    @classmethod
    def merge(cls, shards: Sequence["ForgettingTracker"]) -> "ForgettingTracker":
        """One run's tracker, from those of processes that each saw examples of their own."""
        states = [shard.state_dict() for shard in shards]
        merged = cls(max(len(state["right"]) for state in states))
        for state in states:
            tables = {name: table[2 : 2 + len(state[name])] for name, table in merged._tables.items()}
            if (tables["presentations"].bool() & state["presentations"].bool()).any():
                raise InputError(
                    "These trackers saw some of the same examples, in an unknown order. For seeds use "
                    "combine; for processes that share examples, ForgettingTracker(distributed=True)."
                )
            for name, table in tables.items():
                table += state[name]
        return merged

    def state_dict(self) -> dict[str, Tensor]:
        """On the CPU, these are the tracker's own tables and not copies."""
        self._flush()
        if invalid := int(self._tables["presentations"][1]):
            raise InputError(
                f"{invalid:,} presentations had an id outside 0 to {self._size - 1:,}. Give each example its "
                "position in the data set, and the tracker that size."
            )
        return {name: table[2 : 2 + self._size].cpu() for name, table in self._tables.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._size, self._pending = len(state["right"]), []
        self._tables = {name: torch.nn.functional.pad(state[name], (2, 0)) for name in (*_COUNTS, *_SUMS)}

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(path)) as partial:
            state = self.state_dict()
            header = {"format": str(FORMAT), "grows": str(self._grows), "checksum": tensors_checksum(state)}
            save_file(state, partial, header)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, distributed: bool = False) -> "ForgettingTracker":
        try:
            state, header = load_tensors(Path(path))
            tracker = cls(None if header.get("grows") == "True" else 0, distributed=distributed)
            tracker.load_state_dict(state)
        except (OSError, KeyError, ValueError, SafetensorError) as error:
            raise InputError(
                f"{path} is not a saved tracker, or is damaged ({first_line(error)}). Check the path."
            ) from error
        return tracker

    def _flush(self) -> None:
        calls, self._pending = self._pending, []
        if not calls:
            return  # so one process alone may read what all have flushed
        if self._distributed:
            everyone: list[Any] = [None] * torch.distributed.get_world_size()
            own = [(ids.cpu(), seen.cpu(), None) for ids, seen, _ in calls]
            torch.distributed.all_gather_object(everyone, own)
            calls = [call for turn in zip_longest(*everyone) for call in turn if call is not None]
        raw = [labels for _, _, labels in calls if labels is not None]
        if len(raw) == len(calls) and len({values.shape[1] for _, values, _ in calls}) == 1:
            seen = _observe(torch.cat([values for _, values, _ in calls]), torch.cat(raw))
        else:
            seen = torch.cat(
                [values if labels is None else _observe(values, labels) for _, values, labels in calls]
            )
        if len(seen):
            self._count(torch.cat([ids for ids, _, _ in calls]), seen)

    def _count(self, ids: Tensor, seen: Tensor) -> None:
        tables = self._tables = {name: table.to(seen.device) for name, table in self._tables.items()}
        if self._grows:
            self._size = max(self._size, int(ids.max()) + 1)
            if (lack := self._size + 2 - len(tables["right"])) > 0:
                for name, table in tables.items():
                    tables[name] = torch.nn.functional.pad(table, (0, lack + self._size // 4))
        slots = torch.where((ids >= 0) & (ids < self._size), ids + 2, 1) * seen[:, 0].long()
        # Sorted, an example's presentations stand together and in their order.
        slots, order = slots.sort(stable=True)
        _, right, margin, el2n, confidence = seen[order].unbind(1)
        right, place = right.int(), torch.arange(len(slots), device=slots.device)
        first = (slots != slots.roll(1)) | (place == 0)
        before = torch.where(first, tables["right"][slots], right.roll(1))
        starts = (place * first).cummax(0).values
        earlier_rights = right.cumsum(0) - right
        newly = right.bool() & (earlier_rights == earlier_rights[starts]) & (tables["learning"][slots] == 0)
        added = {
            "first_learned": newly * (tables["presentations"][slots] + place - starts + 1),
            "presentations": torch.ones_like(right),
            "forgetting": before > right,
            "learning": before < right,
            "margins": margin,
            "el2n": el2n,
            "confidence": confidence,
            "confidence_squared": confidence.square(),
        }
        for name, values in added.items():
            tables[name].index_add_(0, slots, values.to(tables[name].dtype))
        latest = slots * first.roll(-1)
        tables["right"][latest], tables["margin"][latest] = right, margin


class PooledTracker(ForgettingTracker):
    """For keeptune's own loop, whose processes make different numbers of calls in a step."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._held: list[tuple[Tensor, Tensor]] | None = [] if processes.count() > 1 else None

    def update(self, ids: Any, logits: Tensor, labels: Any) -> None:
        if self._held is None:
            super().update(ids, logits, labels)
        else:
            self._held.append((ids.cpu(), _observe(logits.detach(), labels).cpu()))

    def pool(self) -> None:
        """Call it after each step, in every process."""
        if self._held is not None:
            self._count(*map(torch.cat, zip(*processes.pooled(self._held), strict=True)))
            self._held = []


def _observe(logits: Tensor, labels: Tensor) -> Tensor:
    """[examples, 5]: counted or not, right or not, the margin, EL2N, and the label's probability."""
    logits, index = logits.float(), labels.clamp(min=0)[:, None]
    margin = logits.gather(1, index)[:, 0] - logits.scatter(1, index, -torch.inf).amax(1)
    probabilities = logits.softmax(1)
    confidence = probabilities.gather(1, index)
    el2n = probabilities.scatter_(1, index, confidence - 1).norm(dim=1)
    return torch.stack([labels >= 0, logits.argmax(1) == labels, margin, el2n, confidence[:, 0]], 1)


def _over_runs(states: Sequence[dict[str, Tensor]]) -> Scores:
    size = max(len(state["right"]) for state in states)

    def each(name: str) -> Any:
        return (np.pad(state[name].numpy(), (0, size - len(state[name]))) for state in states)

    def total(name: str) -> Any:
        return sum(each(name))

    seen, events = total("presentations"), total("forgetting")
    learned, met = (
        sum((one > 0).astype(np.int16) for one in each(name)) for name in ("learning", "presentations")
    )
    # A run that never learned an example counts as all of its presentations, above any real count.
    missed = sum(
        np.where(one, 0, count) for one, count in zip(each("learning"), each("presentations"), strict=True)
    )

    def mean(name: str, over: Any) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.divide(total(name), over, dtype=np.float32)

    confidence = mean("confidence", seen)
    return {
        "presentations": seen,
        "forgetting_events": events,
        "forgetting_score": events + missed,
        "learning_events": total("learning"),
        "first_learned": mean("first_learned", learned),
        "never_learned": learned < met,
        "unforgettable": (learned == len(states)) & (events == 0),
        "margin": mean("margin", met),
        "aum": mean("margins", seen),
        "el2n": mean("el2n", seen),
        "confidence": confidence,
        "variability": np.sqrt(np.maximum(mean("confidence_squared", seen) - confidence**2, 0)),
    }
