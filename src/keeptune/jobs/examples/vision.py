"""Image classifiers: two small networks, ResNet-18, or a model from the hub."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForImageClassification, ResNetConfig, ResNetForImageClassification

from keeptune import progress
from keeptune.errors import InputError, first_line, listed
from keeptune.inputs.batch import Batch
from keeptune.models import files
from keeptune.models.objectives import Prediction
from keeptune.models.placement import Placement

SMALL, RESNET = "cnn", "resnet18"
SMALLEST_SIDE = 16


@dataclass(frozen=True)
class WholeBatch:
    """For a model that takes one tensor. A batch is never split, since batch norm would notice."""

    placement: Placement

    def split(self, batch: Batch) -> list[Batch]:
        return [batch.to(self.placement.device)]

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        with self.placement.autocast():
            output = model(*batch.inputs.values())
        return getattr(output, "logits", output).float()

    def predict(self, model: nn.Module, batch: Batch) -> Prediction:
        logits = self.logits(model, batch)
        return Prediction(functional.cross_entropy(logits, batch.targets, reduction="none"), logits)


def image_model(name: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    """`shape` is an image's: height, width, channels."""
    height, width, channels = shape
    if name == RESNET:
        return _resnet(channels, classes, small=max(height, width) <= 64)
    if name != SMALL:
        return _from_hub(name, classes)
    if channels == 1:
        # That of Toneva et al. for MNIST.
        left = [((side - 4) // 2 - 4) // 2 for side in (height, width)]
        return nn.Sequential(
            *(
                nn.Conv2d(1, 10, 5),
                nn.MaxPool2d(2),
                nn.ReLU(),
                nn.Conv2d(10, 20, 5),
                nn.MaxPool2d(2),
                nn.ReLU(),
            ),
            *(nn.Flatten(), nn.Linear(20 * left[0] * left[1], 50), nn.ReLU(), nn.Linear(50, classes)),
        )
    blocks = [
        nn.Sequential(
            nn.Conv2d(before, after, 3, padding=1, bias=False),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(after),
            nn.ReLU(),
        )
        for before, after in ((3, 32), (32, 64), (64, 128))
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * 128, classes))


def hub_input(name: str) -> tuple[int | None, list[float], list[float]]:
    """The side that a hub model takes, and its channels' means and spreads."""
    if not files.find(name, "config.json"):
        raise files.unknown_model(name, f"no config.json; the built-in ones are {SMALL} and {RESNET}")
    files.tensor_shapes(files.weight_files(name, "model"))
    path = files.find(name, "preprocessor_config.json")
    about = files.read_json(path) if path else {}
    size = about.get("crop_size") or about.get("size")
    side = min(size.values()) if isinstance(size, dict) else size
    return side, about.get("image_mean", [0.5] * 3), about.get("image_std", [0.5] * 3)


def augmented(images: Tensor, generator: torch.Generator) -> Tensor:
    """Each of [rows, channels, height, width] is shifted by up to four pixels, and half are mirrored."""
    height, width = images.shape[2:]
    padded, draws = (
        functional.pad(images, (4, 4, 4, 4)),
        torch.randint(18, (len(images), 2), generator=generator),
    )
    crops = [
        one[:, down % 9 : down % 9 + height, right % 9 : right % 9 + width].flip([2] if right >= 9 else [])
        for one, (down, right) in zip(padded, draws.tolist(), strict=True)
    ]
    return torch.stack(crops)


def _resnet(channels: int, classes: int, small: bool) -> nn.Module:
    sizes: dict[str, Any] = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    model = ResNetForImageClassification(ResNetConfig(num_channels=channels, num_labels=classes, **sizes))
    if small:  # the usual stem would shrink a CIFAR image fourfold at once
        model.resnet.embedder.embedder.convolution = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
        model.resnet.embedder.pooler = nn.Identity()
    return model


def _from_hub(name: str, classes: int) -> nn.Module:
    try:
        model, loading = AutoModelForImageClassification.from_pretrained(
            name,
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
