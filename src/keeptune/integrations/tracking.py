"""The tracker of forgetting events inside transformers' Trainer."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from keeptune.errors import InputError
from keeptune.measure.tracker import ForgettingTracker

_ID, _FILE = "example_id", "forgetting.safetensors"
_EARLY_STEPS = 1, 10


class TrackerCallback(TrainerCallback):
    """For a classifier. Its `tracker` has the counts, by each row's position in the training set.

    The Trainer hands no ids to its model, so a row is known by its tokens and label, and copies of a row
    count as the first. For images, or text that changes between epochs, give the rows an `example_id`
    column with that position, and set remove_unused_columns=False.
    """

    def __init__(self) -> None:
        self.tracker = ForgettingTracker()
        self._hooks: list[Any] = []
        self._keys: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.on_train_end(args, state, control)
        self._rows, self._keys = given["train_dataloader"].dataset, None
        if args.n_gpu > 1 or not hasattr(self._rows, "__len__"):
            raise InputError("TrackerCallback needs a training set with a length, and one device a process.")
        shared = args.world_size > 1
        self.tracker = ForgettingTracker(len(self._rows), distributed=shared)
        if state.global_step:
            path = _stored(args, state)
            if not path.is_file():
                raise InputError(f"{path} is missing, so the counts cannot be resumed. Train from the start.")
            self.tracker = ForgettingTracker.load(path, distributed=shared)
        model = given["model"]
        self._hooks = [
            model.register_forward_pre_hook(self._take_ids, with_kwargs=True),
            model.register_forward_hook(self._observe, with_kwargs=True),
        ]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in _EARLY_STEPS:
            self.tracker.state_dict()  # it raises for ids out of range, before much training is lost

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.tracker.state_dict()  # every process must take part
        if args.should_save:
            self.tracker.save(_stored(args, state))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self.tracker.state_dict()

    def _take_ids(self, _: Any, arguments: Any, options: dict[str, Any]) -> Any:
        self._ids = options.get(_ID)
        return arguments, {name: value for name, value in options.items() if name != _ID}

    def _observe(self, model: Any, _: Any, options: dict[str, Any], output: Any) -> None:
        if not model.training:
            return
        labels = options.get("labels")
        if labels is None or labels.ndim != 1:
            raise InputError(
                "TrackerCallback needs a classifier that is given one label a row, so no label smoothing. "
                "For a language model, use `keeptune examples rank`."
            )
        self.tracker.update(
            self._found(options) if self._ids is None else self._ids, output["logits"], labels
        )

    def _found(self, options: dict[str, Any]) -> Tensor:
        """A row that is not in the training set gets -1, which the tracker reports."""
        if "input_ids" not in options:
            raise InputError(f"These rows have no tokens to be known by. Give them an {_ID} column.")
        ids = options["input_ids"]
        if self._keys is None:
            keys = torch.cat([_key_of_row(self._rows[place]) for place in range(len(self._rows))])
            self._keys = keys.to(ids.device).sort(stable=True)
        keys = _keys(ids, options.get("attention_mask", torch.ones_like(ids)), options["labels"])
        places = torch.searchsorted(self._keys.values, keys).clamp(max=len(self._rows) - 1)
        return torch.where(self._keys.values[places] == keys, self._keys.indices[places], -1)


def _key_of_row(row: Any) -> Tensor:
    if "input_ids" not in row:
        raise InputError(f"The rows are tokenised only as they are batched. Give them an {_ID} column.")
    ids = torch.as_tensor(row["input_ids"])[None]
    mask = torch.as_tensor(row["attention_mask"])[None] if "attention_mask" in row else torch.ones_like(ids)
    return _keys(ids, mask, torch.as_tensor(row["labels" if "labels" in row else "label"])[None])


def _keys(ids: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
    """[rows]: a 64-bit hash that padding does not change. Its products are meant to overflow."""
    mixed = ((mask.cumsum(1) << 24) + ids) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ (mixed >> 29)) * 0x369DEA0F31A53F85
    return ((mixed ^ (mixed >> 32)) * mask).sum(1) + labels


def _stored(args: Any, state: Any) -> Path:
    return Path(args.output_dir) / f"checkpoint-{state.global_step}" / _FILE
