"""Experiments on images, and their classifiers: two small networks, ResNet-18, or a model from the hub."""

import base64
import io
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForImageClassification, ResNetConfig, ResNetForImageClassification

from keeptune import progress
from keeptune.errors import InputError, first_line, listed
from keeptune.inputs.batch import Batch
from keeptune.jobs.examples.experiment import ExampleSettings, Experiment, WholeBatch, model_digest
from keeptune.jobs.examples.images import Images, holds_images, read_images
from keeptune.models import files
from keeptune.seeds import keyed_seed
from keeptune.train.loop import Optimisation

_SMALL, _RESNET = "cnn", "resnet18"
_SMALLEST_SIDE = 16
# The first two are the recipes of Toneva et al.
_MNIST = Optimisation(0.01, 0.0, 0.0, 0.0, "none", momentum=0.5)
_CIFAR = Optimisation(0.1, 0.0, 5e-4, 0.0, "steps", momentum=0.9, nesterov=True)
_RECIPES = {"mnist": _MNIST, "cifar10": _CIFAR}
_FROM_SCRATCH, _PRETRAINED = Optimisation(2e-3, weight_decay=0.01), Optimisation(1e-4)
_ROWS_FOR_MOMENTS, _THUMBNAIL = 5000, 64
_FEWEST_ROWS_FOR_SGD = 20_000
_SCALES_APART = 10


class ImageExperiment(Experiment):
    kind = "images"

    def __init__(
        self, source: Any, test: Any, settings: ExampleSettings, warnings: progress.Warnings
    ) -> None:
        super().__init__(settings)
        settings.refuse("images", "max_length", "columns", "encoding")
        self.model_name = settings.model or _SMALL
        self._built_in = built_in = self.model_name in (_SMALL, _RESNET)
        self._side, mean, spread = (None, [], []) if built_in else _hub_input(self.model_name)
        self.images = images = read_images(source, settings.side or self._side)
        if settings.side and not images.files:
            raise InputError(
                "side scales the images of class folders, and arrays are taken as they are. Remove it."
            )
        tests = images.test if test is None else _test_images(test, images)
        self.name, self.digest = images.name, images.digest()
        if tests:
            self.inputs["test data"] = tests.digest()
        if not built_in:
            self.inputs["model"] = model_digest(self.model_name)
        self.positions = np.arange(len(images.labels))
        self.places = [os.fspath(file) for file in images.files] or [f"row {row}" for row in self.positions]
        for note in images.notes + (tests.notes if tests else []):
            warnings.add(note)
        self.set_labels(images.labels.tolist(), tests.labels.tolist() if tests else [], warnings)
        self._shape = images.pixels.shape[1:]
        if tests:
            _require_alike(images, tests)
        if built_in and min(self._shape[:2]) < _SMALLEST_SIDE:
            raise InputError(f"{self.name} has images under {_SMALLEST_SIDE} pixels a side. Scale them up.")
        self._pixels = np.concatenate([images.pixels, tests.pixels]) if tests else images.pixels
        sample = images.pixels[:: -(-len(self) // _ROWS_FOR_MOMENTS)]
        low, high = (0, 255) if images.pixels.dtype == np.uint8 else (sample.min(), sample.max())
        self._low, self._span = float(low), float(high) - float(low)
        if built_in:
            moments = sample.mean((0, 1, 2), np.float64), sample.std((0, 1, 2), np.float64) + 1e-6
        else:
            moments = self._low + self._span * np.array(mean), self._span * np.array(spread)
        self._mean, self._spread = (torch.tensor(one, dtype=torch.float32)[:, None, None] for one in moments)
        # The paper's plain SGD needs as many steps as MNIST gives it.
        as_mnist = self.model_name == _SMALL and self._shape[2] == 1 and len(self) >= _FEWEST_ROWS_FOR_SGD
        recipe = _MNIST if as_mnist else _FROM_SCRATCH if built_in else _PRETRAINED
        recipe = _RECIPES[settings.recipe] if settings.recipe else recipe
        self.optimisation = replace(recipe, lr=settings.lr or recipe.lr)
        self.objective = WholeBatch(self.placement)
        self.epochs, self.batch_size = settings.epochs or (20 if built_in else 5), settings.batch_size or 64

    def new_model(self, checkpoint: Path | None = None) -> nn.Module:
        return image_model(self.model_name, self._shape, len(self.classes))

    def batch(self, samples: list[int], seed: int, step: int | None = None) -> Batch:
        pixels = torch.from_numpy(self._pixels[samples].astype(np.float32)).permute(0, 3, 1, 2)
        images = (pixels - self._mean) / self._spread  # a grey image gains a hub model's three channels
        if self.settings.permute:
            generator = torch.Generator().manual_seed(keyed_seed(seed, "pixels"))
            order = torch.randperm(images[0, 0].numel(), generator=generator)
            images = images.flatten(2)[..., order].view(images.shape)
        if self.settings.augment and step is not None:
            images = _augmented(images, torch.Generator().manual_seed(step))
        if self._side and images.shape[2:] != (self._side, self._side):
            images = functional.interpolate(images, self._side, mode="bilinear", antialias=True)
        # In this layout a CPU pools ten times as fast, which halves the colour network's step.
        images = images.clone(memory_format=torch.channels_last) if self._built_in else images
        weights = torch.ones(len(samples))
        return Batch({"pixel_values": images}, self.targets[samples], weights, torch.tensor(samples))

    def preview(self, row: int) -> dict[str, str]:
        scaled = 255 * (self._pixels[row].astype(np.float32) - self._low) / (self._span or 1)
        scaled = scaled.clip(0, 255).astype(np.uint8)
        image, stored = Image.fromarray(scaled[..., 0] if scaled.shape[2] == 1 else scaled), io.BytesIO()
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
        image.save(stored, "PNG")
        return {"png": base64.b64encode(stored.getvalue()).decode()}


def _require_alike(train: Images, test: Images) -> None:
    if (shape := test.pixels.shape[1:]) != train.pixels.shape[1:]:
        raise InputError(f"{test.name} has images of {shape}, not {train.pixels.shape[1:]}. Make them alike.")
    ours, theirs = (float(one.pixels.max()) - float(one.pixels.min()) for one in (train, test))
    if max(ours, theirs) > _SCALES_APART * min(ours, theirs) > 0:
        raise InputError(
            f"The pixels of {train.name} span {ours:g}, and those of {test.name} span {theirs:g}. "
            "Give both on one scale, such as 0 to 255."
        )


def _test_images(source: Any, train: Images) -> Images:
    if not holds_images(source):
        raise InputError(f"--eval {source} holds no images, and {train.name} does. Give data of one kind.")
    tests = read_images(source, train.pixels.shape[1])
    tests = tests.test or tests
    # A folder is read as grey if all of its images happen to be.
    grey = tests.pixels.shape[3] < train.pixels.shape[3]
    return replace(tests, pixels=tests.pixels.repeat(3, 3)) if grey else tests


def image_model(name: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    """`shape` is an image's: height, width, channels."""
    height, width, channels = shape
    if name == _RESNET:
        return _resnet(channels, classes, small=max(height, width) <= 64)
    if name != _SMALL:
        return _from_hub(name, classes)
    if channels == 1:
        # That of Toneva et al. for MNIST.
        left = [((side - 4) // 2 - 4) // 2 for side in (height, width)]
        return nn.Sequential(
            *(nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(10, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(20 * left[0] * left[1], 50), nn.ReLU(), nn.Linear(50, classes)),
        )
    blocks = []
    for before, after in (3, 32), (32, 64), (64, 128):
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        blocks.append(nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU()))
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * 128, classes))


def _hub_input(name: str) -> tuple[int | None, list[float], list[float]]:
    """The side that a hub model takes, and its channels' means and spreads."""
    if not files.find(name, "config.json"):
        raise files.unknown_model(name, f"no config.json; the built-in ones are {_SMALL} and {_RESNET}")
    files.tensor_shapes(files.weight_files(name, "model"))
    path = files.find(name, "preprocessor_config.json")
    about = files.read_json(path) if path else {}
    size = about.get("crop_size") or about.get("size")
    side = min(size.values()) if isinstance(size, dict) else size
    return side, about.get("image_mean", [0.5] * 3), about.get("image_std", [0.5] * 3)


def _augmented(images: Tensor, generator: torch.Generator) -> Tensor:
    """Each of [rows, channels, height, width] is shifted by up to four pixels, and half are mirrored."""
    height, width = images.shape[2:]
    padded = functional.pad(images, (4, 4, 4, 4))
    draws = torch.randint(18, (len(images), 2), generator=generator)
    crops = [
        one[:, down % 9 : down % 9 + height, right % 9 : right % 9 + width].flip([2] if right >= 9 else [])
        for one, (down, right) in zip(padded, draws.tolist(), strict=True)
    ]
    return torch.stack(crops)


def _resnet(channels: int, classes: int, small: bool) -> nn.Module:
    sizes: dict[str, Any] = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    model = ResNetForImageClassification(ResNetConfig(num_channels=channels, num_labels=classes, **sizes))
    if small:  # the recipe stem would shrink a CIFAR image fourfold at once
        model.resnet.embedder.embedder.convolution = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
        model.resnet.embedder.pooler = nn.Identity()
    return model


def _from_hub(name: str, classes: int) -> nn.Module:
    try:
        model, loading = AutoModelForImageClassification.from_pretrained(
            **files.pretrained(name, weights=True),
            num_labels=classes,
            ignore_mismatched_sizes=True,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:  # a bad file surfaces as almost any type
        raise InputError(
            f"{name} cannot be loaded as an image classifier: {first_line(error.__cause__ or error)}"
        ) from error
    body = [key for key in loading["missing_keys"] if key.startswith(f"{model.base_model_prefix}.")]
    if absent := sorted(key for key in body if not key.endswith("num_batches_tracked")):
        progress.warn(f"{name} lacks {listed(absent)}, which start at random.")
    return model
