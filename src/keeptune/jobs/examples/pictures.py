"""Images as a subject."""

import base64
import io
import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch
from keeptune.jobs.examples import vision
from keeptune.jobs.examples.images.reading import Images, holds_images, read_images
from keeptune.jobs.examples.subject import ExampleSettings, Subject, model_digest
from keeptune.seeds import keyed_seed
from keeptune.train.loop import Optimisation

# The first two are the recipes of Toneva et al.
_MNIST = Optimisation(0.01, 0.0, 0.0, 0.0, "none", momentum=0.5)
_CIFAR = Optimisation(0.1, 0.0, 5e-4, 0.0, "steps", momentum=0.9, nesterov=True)
_RECIPES = {"mnist": _MNIST, "cifar10": _CIFAR}
_FROM_SCRATCH, _PRETRAINED = Optimisation(2e-3, weight_decay=0.01), Optimisation(1e-4)
_ROWS_FOR_MOMENTS, _THUMBNAIL = 5000, 64
_FEWEST_ROWS_FOR_SGD = 20_000
_SCALES_APART = 10


class Pictures(Subject):
    kind = "images"

    def __init__(
        self, source: Any, test: Any, settings: ExampleSettings, warnings: progress.Warnings
    ) -> None:
        super().__init__(settings)
        settings.refuse("images", "max_length", "columns", "encoding")
        self.model_name = settings.model or vision.SMALL
        self._own = own = self.model_name in (vision.SMALL, vision.RESNET)
        self._side, mean, spread = (None, [], []) if own else vision.hub_input(self.model_name)
        self.images = images = read_images(source, settings.side or self._side)
        if settings.side and not images.files:
            raise InputError(
                "side scales the images of class folders, and arrays are taken as they are. Remove it."
            )
        held = images.test if test is None else _test_images(test, images)
        self.name, self.digest = images.name, images.digest()
        if held:
            self.inputs["test data"] = held.digest()
        if not own:
            self.inputs["model"] = model_digest(self.model_name)
        self.positions = np.arange(len(images.labels))
        self.places = [os.fspath(file) for file in images.files] or [f"row {row}" for row in self.positions]
        for note in images.notes + (held.notes if held else []):
            warnings.add(note)
        self.set_labels(images.labels.tolist(), held.labels.tolist() if held else [], warnings)
        self._shape = images.pixels.shape[1:]
        if held and held.pixels.shape[1:] != self._shape:
            raise InputError(
                f"{held.name} has images of {held.pixels.shape[1:]}, not {self._shape}. Make them alike."
            )
        if held:
            _require_one_scale(images, held)
        if own and min(self._shape[:2]) < vision.SMALLEST_SIDE:
            raise InputError(
                f"{self.name} has images under {vision.SMALLEST_SIDE} pixels a side. Scale them up."
            )
        self._pixels = np.concatenate([images.pixels, held.pixels]) if held else images.pixels
        sample = images.pixels[:: -(-len(self) // _ROWS_FOR_MOMENTS)]
        self._range = (
            (0.0, 255.0) if images.pixels.dtype == np.uint8 else (float(sample.min()), float(sample.max()))
        )
        if own:
            moments = sample.mean((0, 1, 2), np.float64), sample.std((0, 1, 2), np.float64) + 1e-6
        else:
            low, width = self._range[0], self._range[1] - self._range[0]
            moments = low + width * np.array(mean), width * np.array(spread)
        self._mean, self._spread = (torch.tensor(one, dtype=torch.float32)[:, None, None] for one in moments)
        # The paper's plain descent needs as many steps as MNIST gives it.
        papers = self.model_name == vision.SMALL and self._shape[2] == 1 and len(self) >= _FEWEST_ROWS_FOR_SGD
        usual = _MNIST if papers else _FROM_SCRATCH if own else _PRETRAINED
        usual = _RECIPES[settings.recipe] if settings.recipe else usual
        self.optimisation = replace(usual, lr=settings.lr or usual.lr)
        self.objective = vision.WholeBatch(self.placement)
        self.epochs, self.batch_size = settings.epochs or (20 if own else 5), settings.batch_size or 64

    def new_model(self) -> nn.Module:
        return vision.image_model(self.model_name, self._shape, len(self.classes))

    def batch(self, units: list[int], seed: int, step: int | None = None) -> Batch:
        pixels = torch.from_numpy(self._pixels[units].astype(np.float32)).permute(0, 3, 1, 2)
        images = (
            pixels - self._mean
        ) / self._spread  # a grey image gains the channels that a hub model wants
        if self.settings.permute:
            generator = torch.Generator().manual_seed(keyed_seed(seed, "pixels"))
            images = images.flatten(2)[..., torch.randperm(images[0, 0].numel(), generator=generator)].view(
                images.shape
            )
        if self.settings.augment and step is not None:
            images = vision.augmented(images, torch.Generator().manual_seed(step))
        if self._side and images.shape[2:] != (self._side, self._side):
            images = functional.interpolate(images, self._side, mode="bilinear", antialias=True)
        # In this layout a CPU pools ten times as fast, which halves the colour network's step.
        images = images.clone(memory_format=torch.channels_last) if self._own else images
        return Batch(
            {"pixel_values": images}, self.targets[units], torch.ones(len(units)), torch.tensor(units)
        )

    def exhibit(self, row: int) -> dict[str, str]:
        low, high = self._range
        scaled = (
            (255 * (self._pixels[row].astype(np.float32) - low) / (high - low or 1))
            .clip(0, 255)
            .astype(np.uint8)
        )
        image, stored = Image.fromarray(scaled[..., 0] if scaled.shape[2] == 1 else scaled), io.BytesIO()
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
        image.save(stored, "PNG")
        return {"png": base64.b64encode(stored.getvalue()).decode()}


def _require_one_scale(train: Images, test: Images) -> None:
    ours, theirs = (float(one.pixels.max()) - float(one.pixels.min()) for one in (train, test))
    if max(ours, theirs) > _SCALES_APART * min(ours, theirs) > 0:
        raise InputError(
            f"The pixels of {train.name} span {ours:g}, and those of {test.name} span {theirs:g}. "
            "Give both on one scale, such as 0 to 255."
        )


def _test_images(source: Any, train: Images) -> Images:
    if not holds_images(source):
        raise InputError(f"--eval {source} holds no images, and {train.name} does. Give data of one kind.")
    held = read_images(source, train.pixels.shape[1])
    held = held.test or held
    # A folder is read as grey if all of its images happen to be.
    grey = held.pixels.shape[3] < train.pixels.shape[3]
    return replace(held, pixels=held.pixels.repeat(3, 3)) if grey else held
