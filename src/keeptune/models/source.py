"""A model as the user names it: a hub id, a folder, an adapter, a run folder or a loaded model."""

import copy
import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from keeptune import hub
from keeptune.errors import InputError, first_line, listed
from keeptune.inputs.encode import find_label, tokenizer_digest
from keeptune.models import adapters, extras, files, k_adapter, multimodal, quantisation
from keeptune.models.modes import inner_model, shared_copy
from keeptune.models.placement import Placement
from keeptune.runs.checksums import require_intact
from keeptune.runs.folder import RunFolder

ModelLike = str | os.PathLike[str] | nn.Module

_TOKENIZER_FILES = "tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json"
_MOST_STACKED_ADAPTERS = 16
_NO_LIMIT = 1 << 24
_FOUR_BIT = b"4-bit"
# A new label's logit starts this far below the mean of the old ones, so it takes almost nothing from them.
_HANDICAP = 3.0


class ModelSource:
    """Opening one reads its configuration only. Weights wait for `digest` or `load`.

    An adapter goes on `base` if one is given, and otherwise on the model that it names. A model
    saved without a tokenizer uses that of its base. An adapter that keeptune made is refused on any
    base but its own.
    """

    def __init__(
        self,
        model: ModelLike,
        trust_remote_code: bool = False,
        tokenizer: Any = None,
        base: "ModelSource | None" = None,
        depth: int = 0,
        four_bit: bool = False,
    ) -> None:
        self.trust_remote_code, self.four_bit = trust_remote_code, four_bit
        self._side_files: list[Path] = []  # K-Adapter's
        self.base = base
        self.adapter: dict[str, Any] | None = None  # its adapter_config.json
        self.loaded: Any = model if isinstance(model, nn.Module) else None
        self.run: RunFolder | None = None  # where it was named by the folder of the run that made it
        self._tokenizer = tokenizer
        self.config: Any
        if isinstance(model, nn.Module):
            self.config = model.config
            self.location: str = self.config.name_or_path
            self.name = f"{self.location or type(model).__name__} (loaded)"
            self._require_quantisable()
            return

        self.name = os.fspath(model)
        folder = RunFolder(self.name)
        self.run = folder if folder.started else None
        self._home = _locate(self.name)
        self._side_files = k_adapter.stored_files(self._home)
        self.location = (
            str(self._side_files[0].parent / k_adapter.BACKBONE) if self._side_files else self._home
        )
        if adapter_config := files.find(self.location, "adapter_config.json"):
            self.adapter = files.read_adapter_config(adapter_config)
            self._trained_on = files.trained_on(self.location)
            self.base = base or self._named_base(depth)
            if self._trained_on and not self.base.loaded:
                # The digest identifies the base, so its earlier name no longer matters.
                self.adapter["base_model_name_or_path"] = self.base.location
            self.config = self.base.config
            if self.adapter.get("task_type") == "SEQ_CLS" and not self.base.labels:
                raise InputError(
                    f"The adapter {self.name} is a classifier's, and {self.base.name} has no labels. "
                    "Merge it with PEFT's merge_and_unload, and give the saved classifier."
                )
        elif files.find(self.location, "config.json"):
            self.config = self._read(AutoConfig, "configuration")
            if not self.labels:
                self._require_causal()
        elif Path(self.location).is_dir():
            raise InputError(
                f"{self.name} holds no model: it has no config.json. Give the folder that has one."
            )
        else:
            raise files.unknown_model(self.name, "no config.json")
        self._require_quantisable()

    @cached_property
    def tokenizer(self) -> Any:
        if self._tokenizer is not None:
            return self._tokenizer
        if self.location and any(files.find(self.location, name) for name in _TOKENIZER_FILES):
            tokenizer = self._read(AutoTokenizer, "tokenizer")
            # Some multimodal models give their template to the processor alone.
            unsure = multimodal.is_multimodal(self.config) and not tokenizer.chat_template
            if unsure and (path := files.find(self.location, extras.PROCESSOR_TEMPLATE)):
                tokenizer.chat_template = files.read_json(path).get("chat_template")
            return tokenizer
        if self.base:
            return self.base.tokenizer
        hub.require_served(self.location, "tokenizer")
        cure = "Pass tokenizer=..." if self.loaded else "Save one beside the model with save_pretrained."
        raise InputError(f"{self.name} has no tokenizer. {cure}")

    def keep_tokenizer(self, digest: str | None) -> None:
        """For a run that began with this one. Release 0.1 did not read a processor's chat template."""
        if multimodal.is_multimodal(self.config) and self._tokenizer is None:
            bare = copy.copy(self.tokenizer)
            bare.chat_template = None
            self.tokenizer = bare if tokenizer_digest(bare) == digest else self.tokenizer

    @cached_property
    def labels(self) -> list[str] | None:
        """A classifier's, and None for a language model."""
        kind = (
            type(inner_model(self.loaded)).__name__ if self.loaded else (self.config.architectures or [""])[0]
        )
        if not kind.endswith("ForSequenceClassification"):
            return None
        if self.config.num_labels < 2 or self.config.problem_type not in (
            None,
            "single_label_classification",
        ):
            raise InputError(
                f"{self.name} gives a score, or several labels at once. Give a single-label classifier."
            )
        return labels_of(self.config)

    def with_labels(self, labels: list[str] | None) -> "ModelSource":
        """The same classifier, loaded with these labels."""
        relabelled = copy.copy(self)
        relabelled.labels = labels or self.labels
        return relabelled

    @property
    def _auto_class(self) -> Any:
        return AutoModelForSequenceClassification if self.labels else multimodal.auto_class(self.config)

    @property
    def loader(self) -> str | None:
        """The name of the class that loads it in plain transformers."""
        return self._auto_class and self._auto_class.__name__

    @property
    def address(self) -> str:
        """Its name in stored results, where a relative path could be taken for a hub id."""
        return self.name if self.loaded else self._home

    @property
    def names(self) -> list[str]:
        """All that a message may call it, or the base that it names."""
        return [self.name, self.address, (self.adapter or {}).get("base_model_name_or_path") or ""]

    @property
    def context_length(self) -> int:
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) or _NO_LIMIT
        # RoBERTa's positions begin after the id of its pad token, which only its tokenizer knows.
        return min(positions, self.tokenizer.model_max_length) if self.labels else positions

    @cached_property
    def parameters(self) -> int:
        if self.loaded:
            return sum(weight.numel() for weight in self.loaded.parameters())
        return self.shell.num_parameters()

    @cached_property
    def shell(self) -> Any:
        """The model on the meta device: its layers and shapes, with no weights."""
        config = copy.deepcopy(self.config)
        with torch.device("meta"):
            if self.loaded:
                return type(inner_model(self.loaded))(config)
            return self._auto_class.from_config(config, trust_remote_code=self.trust_remote_code)

    @cached_property
    def stored_dtype(self) -> str:
        if method := quantisation.method_of(self.config):
            return f"quantised ({method})"
        if self.loaded:
            return str(self.loaded.dtype).removeprefix("torch.")
        return (
            self.base.stored_dtype
            if self.adapter and self.base
            else files.commonest_dtype(self._weight_files)
        )

    @property
    def needs_qlora(self) -> bool:
        """Whether it is a whole model's files in 4 bits, which only an adapter can train."""
        return quantisation.method_of(self.config) == quantisation.FOUR_BIT and not (
            self.loaded or self.adapter
        )

    def require_trainable(self, saves_adapter: bool = False, begun: bool = False) -> None:
        """Weights that stay quantised take no gradient, and would round a merged update away.

        Release 0.1 trained adapters on any of them, and a run that has `begun` so may finish.
        """
        method = quantisation.method_of(self.config)
        expanded = method in quantisation.EXPANDED and not self.loaded
        if method and not (expanded or (saves_adapter and (self.needs_qlora or begun))):
            raise quantisation.untrainable(self.name, method)
        if not saves_adapter:
            self.require_processor()

    def require_processor(self) -> None:
        """Before a whole model is saved from it. A cache that was filled for text alone has no processor."""
        if self.adapter and self.base:
            self.base.require_processor()
        elif multimodal.is_multimodal(self.config) and not (self.loaded or Path(self.location).is_dir()):
            hub.require_any(self.location, extras.PROCESSOR_FILES, "processor files")

    @cached_property
    def digest(self) -> str:
        """A hash of the weights and of the settings that decide what they compute."""
        content = hashlib.sha256(_FOUR_BIT if self.four_bit else b"")
        if self.loaded:
            content.update(repr(sorted(self.config.to_dict().items(), key=str)).encode())
            content.update(adapters.describe(self.loaded).encode())
            for tensor in self.loaded.state_dict().values():
                content.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
        else:
            content.update(self._file_hashes)
        return content.hexdigest()

    @cached_property
    def _file_hashes(self) -> bytes:
        hashes = self._verified_base().digest.encode() if self.adapter else b""
        config = files.find(self.location, "adapter_config.json" if self.adapter else "config.json")
        for path in filter(None, [config, *self._weight_files, *self._side_files]):
            with path.open("rb") as file:
                hashes += hashlib.file_digest(file, "sha256").digest()
        return hashes

    def _verified_base(self) -> "ModelSource":
        """A base that is already loaded has no files to go by."""
        assert self.base
        if self._trained_on and not self.base.loaded:
            digests = (hashlib.sha256(mark + self.base._file_hashes).hexdigest() for mark in (b"", _FOUR_BIT))
            if self._trained_on not in digests:
                raise files.another_base(self.name, self.base.name)
        return self.base

    def load(self, placement: Placement, dtype: torch.dtype | None = None, merge: bool = False) -> Any:
        """The frozen model. A model that the caller loaded is left as it is: this is a shared copy."""
        model = self._as_stored(placement, dtype or placement.frozen_dtype)
        relabelled = self.labels and self.labels != labels_of(self.config)
        with placement.whole_model():
            model = adapters.merge(model, self.name) if merge or relabelled else model
        if self.labels:
            relabel(model, self.labels)
        model = placement.place(model) if placement.fsdp else model
        if multimodal.is_multimodal(self.config) and not self.labels:
            multimodal.require_causal_on_text(model, self.name)
        return model

    def _as_stored(self, placement: Placement, dtype: torch.dtype) -> Any:
        if self.loaded:
            model = shared_copy(self.loaded)
            for weight in model.parameters():
                weight.data = weight.data.to(dtype) if weight.is_floating_point() else weight.data
            with suppress(InputError):  # the place that it was loaded from may be gone
                extras.remember_files(model, self._companions)
        elif self.adapter and self.base:
            base = adapters.merge(self._verified_base()._as_stored(placement, dtype), self.base.name)
            folder = str(self._weight_files[0].parent)  # for a hub id, that of its commit in the cache
            model = adapters.attach(base, folder, files.tensor_shapes(self._weight_files), self.name)
        else:
            with placement.loading():
                model = self._load_weights(placement, dtype)
            if self._side_files:
                k_adapter.restore(model, self._side_files)
        model = model if placement.spread else model.to("cpu" if placement.fsdp else placement.device)
        return model.eval().requires_grad_(False)

    @cached_property
    def _weight_files(self) -> list[Path]:
        if self.run:
            require_intact(self.run.model, ".safetensors")  # a template or a setting is the user's to correct
        return files.weight_files(self.location, "adapter_model" if self.adapter else "model")

    @cached_property
    def _companions(self) -> list[Path]:
        """The files that neither the model nor the tokenizer saves again."""
        names = [*extras.PROCESSOR_FILES] if multimodal.is_multimodal(self.config) else []
        names += [] if self.loaded else extras.LICENCE_FILES
        return [path for name in names if self.location and (path := files.find(self.location, name))]

    def _load_weights(self, placement: Placement, dtype: torch.dtype) -> Any:
        files.tensor_shapes(self._weight_files)
        # This key would send transformers to files that were not checked above.
        vars(self.config).pop("transformers_weights", None)
        config = copy.deepcopy(self.config)
        options = quantisation.loading_options(config, self.four_bit, placement, dtype)
        model, loading = self._read(
            self._auto_class,
            "weights",
            config=config,
            dtype=dtype,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options | placement.loading_options,
        )
        if self.four_bit or self.needs_qlora:
            quantisation.require_sound_kernel(model, self.name)
        quantisation.keep_trainable(model)
        if absent := sorted({*loading["missing_keys"], *(entry[0] for entry in loading["mismatched_keys"])}):
            raise InputError(
                f"{self.name} did not load: {len(absent)} weights are missing or have another shape "
                f"({listed(absent)}), and would be random. Save it again with save_pretrained."
            )
        quantised = bool(quantisation.method_of(self.config))
        extras.remember(model, self.config, self._weight_files, self._companions, quantised)
        return model

    def _read(self, auto_class: Any, what: str, **options: object) -> Any:
        try:
            return auto_class.from_pretrained(
                **files.pretrained(self.location, weights=what == "weights"),
                trust_remote_code=self.trust_remote_code,
                **options,
            )
        except Exception as error:  # a bad file surfaces as almost any type, a bare Exception included
            if isinstance(error, MemoryError) or "allocate memory" in str(error):
                raise
            if "trust_remote_code" in str(error):
                raise self._needs_trust() from error
            raise InputError(f"Cannot read the {what} of {self.name}: {first_line(error)}.") from error

    def _require_quantisable(self) -> None:
        if self.four_bit or self.needs_qlora:
            quantisation.require_bitsandbytes(self.name)
        if self.four_bit and (self.loaded or self.adapter or self.labels):
            raise InputError(
                f"--4bit needs a whole language model by name or folder, which {self.name} is not."
            )
        if self.four_bit and quantisation.method_of(self.config) and not self.needs_qlora:
            raise InputError(
                f"{self.name} is already {self.stored_dtype}. "
                "Leave out --4bit, or give the unquantised model."
            )

    def _needs_trust(self) -> InputError:
        return InputError(
            f"{self.name} needs its own code to be run. If you trust it, add --trust-remote-code. "
            "`tasks` and `examples` run no such code, and need another model."
        )

    def _require_causal(self) -> None:
        config = self.config
        known = self._auto_class
        if known and type(config) not in known._model_mapping:
            if not self.trust_remote_code:
                raise self._needs_trust()
            return
        # Transformers would load BERT as a causal model too, and let it see the token to predict.
        encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        kind = (config.architectures or [config.model_type])[0]
        other = encoder or config.is_encoder_decoder or kind.endswith("Classification")
        if not known or other or multimodal.is_pipeline(config):
            raise InputError(
                f"{self.name} is a {kind}, not a causal language model. Give one, or a sequence classifier."
            )

    def _named_base(self, depth: int) -> "ModelSource":
        name = (self.adapter or {}).get("base_model_name_or_path")
        if not name or depth >= _MOST_STACKED_ADAPTERS:
            raise InputError(
                f"The adapter {self.name} names no base. Set base_model_name_or_path in its config."
            )
        name = files.located(name, self._trained_on, self.location)
        try:
            return ModelSource(name, self.trust_remote_code, depth=depth + 1)
        except InputError as error:
            if depth:
                raise
            raise InputError(f"The base of the adapter {self.name} cannot be opened. {error}") from error


def _locate(name: str) -> str:
    path = Path(name).expanduser()
    run = RunFolder(path)
    if run.started:
        run.result()
        if not run.model.is_dir():
            raise InputError(
                f"The run folder {name} holds no model. Give the folder of a `keeptune tune` run."
            )
        path = run.model
    if path.is_dir():
        return str(path.resolve())
    if path.exists():
        raise InputError(f"{name} is a file. Give the folder that holds the model's config.json and weights.")
    if path.is_absolute() or name.startswith((".", "~")) or hub.split(name)[0].count("/") > 1:
        raise InputError(f"No model at {name}: there is no such folder. Check the path.")
    return name


def labels_of(config: Any) -> list[str]:
    return [str(config.id2label[index]) for index in sorted(config.id2label)]


def head_of(model: nn.Module, labels: int) -> nn.Linear:
    """Under LoRA, the last of these is the copy that is trained."""
    heads = [
        layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer.out_features == labels
    ]
    if not heads:
        raise InputError(
            f"The head of {type(model).__name__} is no linear layer, and cannot take other labels."
        )
    return heads[-1]


def relabel(model: Any, labels: Sequence[str]) -> None:
    """Rows of the head move to their labels' new places, so the logit of every old label is unchanged."""
    old = labels_of(model.config)
    if old == list(labels):
        return
    head = head_of(model, len(old))
    rows = {find_label(name, labels): row for row, name in enumerate(old)}
    order = [rows.get(index, len(old)) for index in range(len(labels))]
    for name, offset in ("weight", 0.0), ("bias", _HANDICAP):
        if (tensor := getattr(head, name)) is not None:
            grown = torch.cat([tensor.data, tensor.data.mean(0, keepdim=True) - offset])
            setattr(head, name, nn.Parameter(grown[order], tensor.requires_grad))
    head.out_features = model.num_labels = len(labels)
    model.config.id2label = dict(enumerate(labels))
    model.config.label2id = {name: index for index, name in enumerate(labels)}
