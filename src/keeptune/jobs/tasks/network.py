"""The task model, which is a stock encoder with plug-ins and a head for each task, and its objective."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

from keeptune import processes
from keeptune.errors import InputError, first_line, listed
from keeptune.inputs.batch import Batch
from keeptune.inputs.rows import Labelled
from keeptune.jobs.tasks.plugin import Plugin
from keeptune.jobs.tasks.records import Design
from keeptune.models import files
from keeptune.models.modes import evaluating
from keeptune.models.objectives import Prediction, local_micro_batches
from keeptune.models.placement import Placement

# The outputs of attention and of the feed-forward part, before the residual is added: BERT's, DistilBERT's.
_PLACES = re.compile(r"\.layer\.\d+\.((attention\.)?output\.dropout|attention\.out_lin|ffn\.dropout)$")
_DEFAULT_LENGTH = 128
# A new head must move further than a whole encoder's learning rate would let it.
_HEAD_SCALE = {"adapter": 1.0, "frozen": 1.0, "full": 20.0}
TASK = "task"  # among a batch's inputs: [rows]


def load_encoder(name: str) -> tuple[Any, Any]:
    """The frozen encoder in fp32, and its tokenizer."""
    location = str(Path(name).expanduser()) if Path(name).expanduser().is_dir() else name
    if not files.find(location, "config.json"):
        raise files.unknown_model(name, "no config.json")
    files.tensor_shapes(files.weight_files(location, "model"))
    try:
        encoder, loading = AutoModel.from_pretrained(
            **files.pretrained(location, weights=True),
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        tokenizer = AutoTokenizer.from_pretrained(**files.pretrained(location), trust_remote_code=False)
    except Exception as error:  # a bad file surfaces as almost any type
        raise InputError(f"Cannot read {name}: {first_line(error)}.") from error
    if len(_plugin_places(encoder)) != 2 * getattr(encoder.config, "num_hidden_layers", -1):
        raise InputError(
            f"{name} is a {type(encoder).__name__}, which has no place for plug-ins. Give a BERT, RoBERTa, "
            "DistilBERT or MiniLM."
        )
    if absent := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(
            f"{name} did not load: it lacks {listed(absent)}. Save it again with save_pretrained."
        )
    if tokenizer.pad_token is None:
        raise InputError(
            f"The tokenizer of {name} has no pad token. Give the one that came with the encoder."
        )
    encoder.eval().requires_grad_(False)
    for key in loading["missing_keys"]:  # the pooler is unused, but a random one would change the digest
        encoder.get_parameter(key).zero_()
    return encoder, tokenizer


def _plugin_places(encoder: nn.Module) -> list[nn.Module]:
    return [module for name, module in encoder.named_modules() if _PLACES.search(f".{name}")]


def layer_norms(encoder: nn.Module) -> list[nn.Module]:
    """Those of the layers, and not the embeddings'."""
    return [
        one for name, one in encoder.named_modules() if isinstance(one, nn.LayerNorm) and ".layer." in name
    ]


def row_length(asked: int | None, encoder: Any, tokenizer: Any) -> int:
    # RoBERTa's positions begin after the id of its pad token.
    offset = getattr(encoder.embeddings, "padding_idx", -1) + 1
    longest = min(encoder.config.max_position_embeddings - offset, tokenizer.model_max_length)
    if asked and asked > longest:
        raise InputError(f"The encoder reads at most {longest} tokens. Lower --max-length.")
    return asked or min(_DEFAULT_LENGTH, longest)


class Body(nn.Module):
    """From tokens to one vector a row. On a frozen encoder, the only plug-in comes after it."""

    def __init__(self, encoder: Any, design: Design) -> None:
        super().__init__()
        self.encoder, self._design = encoder, design
        count = {"adapter": len(_plugin_places(encoder)), "frozen": 1, "full": 0}[design.encoder]
        self.plugins: Any = nn.ModuleList(Plugin(encoder.config.hidden_size, design) for _ in range(count))

    def shared(self) -> dict[str, nn.Parameter]:
        """The weights that every task trains, but for the knowledge-sharing module's."""
        modules: list[nn.Module] = [layer for plugin in self.plugins for layer in (plugin.up, plugin.down)]
        if self._design.encoder == "full":
            modules += [part for name, part in self.encoder.named_children() if name != "pooler"]
        elif self._design.norms:
            modules += layer_norms(self.encoder)
        wanted = {weight for module in modules for weight in module.parameters()}
        return {name: weight for name, weight in self.named_parameters() if weight in wanted}

    def train(self, mode: bool = True) -> Self:
        """A frozen encoder has no dropout: on a CPU it would be a third of a step."""
        super().train(mode)
        self.encoder.train(mode and self._design.encoder == "full")
        return self

    def forward(self, inputs: dict[str, Tensor], task: int) -> Tensor:
        real = inputs["attention_mask"].bool()
        with ExitStack() as hooks:
            if self._design.encoder == "adapter":
                for place, plugin in zip(_plugin_places(self.encoder), self.plugins, strict=True):
                    hooks.enter_context(place.register_forward_hook(partial(_plug, plugin, task, real)))
            hidden = self.encoder(**inputs).last_hidden_state
        # The mean, as [rows, 1, width], since only some of these encoders have a trained pooler.
        pooled = (hidden * real[..., None]).sum(1, keepdim=True) / real.sum(1)[:, None, None]
        if self._design.encoder == "frozen":
            pooled = self.plugins[0](pooled, task, real[:, :1])
        return pooled[:, 0]


def _plug(plugin: Plugin, task: int, real: Tensor, _: nn.Module, __: object, output: Tensor) -> Tensor:
    return plugin(output, task, real)


class Blend(nn.Module):
    """CAT's attention from a task to the features of the earlier tasks that are like it."""

    similar: Tensor

    def __init__(self, width: int, earlier: int) -> None:
        super().__init__()
        self.query, self.value = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(width, width))
        self.register_buffer("similar", torch.zeros(earlier, dtype=torch.bool))

    def forward(self, features: Tensor) -> Tensor:
        """From [rows, sources, width]."""
        attention = (features @ self.query / len(self.query) ** 0.5).softmax(1)
        return (attention[..., None] * features).sum(1) @ self.value


class TaskModel(nn.Module):
    def __init__(self, encoder: Any, design: Design) -> None:
        super().__init__()
        self.design, self.body = design, Body(encoder, design)
        self.heads: Any = nn.ModuleList()
        self.blends: Any = nn.ModuleList()
        self.copies: Any = nn.ModuleList()  # under `separate`: the shared weights as each old task left them
        self.dropout = nn.Dropout(0.1)
        self.labels: list[list[str]] = []

    @property
    def plugins(self) -> list[Plugin]:
        return list(self.body.plugins)

    @property
    def device(self) -> torch.device:
        return self.body.encoder.device

    def add_task(self, labels: Sequence[str], warm_head: bool = False) -> None:
        """Afterwards only what the new task trains requires a gradient."""
        width, device = self.body.encoder.config.hidden_size, self.device
        if self.design.separate and self.heads:
            self.copies.append(
                nn.ParameterList(weight.detach().clone() for weight in self.body.shared().values())
            )
        head = nn.Linear(width, len(labels)).requires_grad_(False)
        head.weight.zero_()
        head.bias.zero_()
        for old, names in zip(self.heads, self.labels, strict=True) if warm_head else ():
            for label in set(labels) & set(names):  # the latest task with that label wins
                for new, known in zip(head.parameters(), old.parameters(), strict=True):
                    new[labels.index(label)] = known[names.index(label)].detach().cpu()
        if self.design.attends:
            self.blends.append(Blend(width, len(self.heads)))
        self.heads.append(head)
        self.labels.append(list(labels))
        for plugin in self.plugins:
            plugin.add_task()
        self.to(device)
        self.unfreeze_newest()

    def unfreeze_newest(self) -> None:
        self.requires_grad_(False)
        parts = [self.heads[-1], *self.blends[-1:], *self.body.shared().values()]
        for plugin in self.plugins:
            parts += plugin.sharing.trained() if plugin.sharing else []
            parts += list(plugin.hidden)[-1:] + list(plugin.output)[-1:]
        for part in parts:
            part.requires_grad_(True)

    def features(self, inputs: dict[str, Tensor], task: int) -> Tensor:
        if task < len(self.copies):
            own = dict(zip(self.body.shared(), self.copies[task], strict=True))
            return functional_call(self.body, own, (inputs, task))
        return self.body(inputs, task)

    def forward(self, inputs: dict[str, Tensor], task: int) -> Tensor:
        features = self.features(inputs, task)
        if self.blends and (sources := self.blends[task].similar.nonzero()[:, 0].tolist()):
            theirs = torch.stack([self.features(inputs, one) for one in sources], 1)
            features = features + self.blends[task](theirs)
        return _HEAD_SCALE[self.design.encoder] * self.heads[task](self.dropout(features))

    def stored_weights(self) -> dict[str, Tensor]:
        """All but those of the encoder that no task trains."""
        trained = {f"body.{name}" for name in self.body.shared()}
        return {
            name: tensor
            for name, tensor in self.state_dict().items()
            if name in trained or not name.startswith("body.encoder.")
        }

    def free(self) -> float | None:
        """The share of hidden units that no task has claimed."""
        if not self.design.masks:
            return None
        tasks = list(range(len(self.heads)))
        return 1 - float(torch.cat([plugin.claimed(tasks)[0] for plugin in self.plugins]).float().mean())


def encode(rows: Sequence[Labelled], labels: Sequence[str], task: int, tokenizer: Any, length: int) -> Batch:
    """Every row is padded to `length`, so batches can be joined. An unknown label becomes -1."""
    options = {"truncation": True, "max_length": length, "padding": "max_length", "padding_side": "right"}
    encoded = [tokenizer(row.text, row.pair, **options) for row in rows]
    inputs = {name: torch.tensor([one[name] for one in encoded]) for name in encoded[0]}
    index = {label: place for place, label in enumerate(labels)}
    targets = torch.tensor([index.get(row.label, -1) for row in rows])
    inputs[TASK] = torch.full((len(rows),), task)
    return Batch(inputs, targets, torch.ones(len(rows)), torch.arange(len(rows)))


def concatenate(batches: Sequence[Batch]) -> Batch:
    targets = torch.cat([batch.targets for batch in batches])
    inputs = {name: torch.cat([batch.inputs[name] for batch in batches]) for name in batches[0].inputs}
    return Batch(inputs, targets, torch.cat([batch.weights for batch in batches]), torch.arange(len(targets)))


@dataclass(frozen=True)
class TaskObjective:
    placement: Placement
    micro_batch_tokens: int

    def split(self, batch: Batch) -> list[Batch]:
        """Each part has rows of one task, and of similar length."""
        lengths, tasks = batch.inputs["attention_mask"].sum(1).tolist(), batch.inputs[TASK].tolist()
        groups: list[list[int]] = []
        for row in sorted(range(len(batch)), key=lambda row: (tasks[row], -lengths[row])):
            first, size = (groups[-1][0], len(groups[-1])) if groups else (row, 0)
            if size and tasks[first] == tasks[row] and (size + 1) * lengths[first] <= self.micro_batch_tokens:
                groups[-1].append(row)
            else:
                groups.append([row])
        parts = []
        for group in groups:
            part, longest = batch.select(group), lengths[group[0]]
            inputs = {name: one[:, :longest] if one.ndim > 1 else one for name, one in part.inputs.items()}
            parts.append(Batch(inputs, part.targets, part.weights, part.row_ids).to(self.placement.device))
        return parts

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        with self.placement.autocast():
            return model(tokens_of(batch), int(batch.inputs[TASK][0])).float()

    def predict(self, model: nn.Module, batch: Batch) -> Prediction:
        logits = self.logits(model, batch)
        return Prediction(functional.cross_entropy(logits, batch.targets, reduction="none"), logits)

    def eval_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """[rows, labels]: the logits for the rows of one task, in the order of their ids."""
        with evaluating(model):
            own = [
                (part.row_ids.cpu(), self.logits(model, part).cpu())
                for part, _ in local_micro_batches(self, model, batch)
            ]
        ids, logits = map(torch.cat, zip(*processes.pooled(own), strict=True))
        return logits[ids.argsort()]


def tokens_of(batch: Batch) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in batch.inputs.items() if name != TASK}
