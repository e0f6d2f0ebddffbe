"""What a checkpoint holds beside the model that transformers builds from it, and an export must keep.

Those are files such as the processor's, and tensors that only other runtimes read, such as a multi-token
prediction head. They are found on loading and travel on the model, so every model derived from it has them.
"""

import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from keeptune.errors import RunError, listed
from keeptune.models import files
from keeptune.models.modes import inner_model
from keeptune.models.portable import copy_processor_template

PROCESSOR_TEMPLATE = "chat_template.json"
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    PROCESSOR_TEMPLATE,
)
LICENCE_FILES = "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE"
_ATTRIBUTE = "_checkpoint_extras"


@dataclass(frozen=True)
class Extras:
    files: list[Path] = field(default_factory=list)
    unread: dict[str, Path] = field(default_factory=dict)  # the file of each tensor that the model ignores
    names: frozenset[str] = frozenset()  # of all tensors that an export needs, as the model would call them
    model_type: str | None = None

    def tensors(self) -> dict[str, Tensor]:
        found = {}
        for key, path in self.unread.items():
            with safe_open(path, "pt") as file:
                found[key] = file.get_tensor(key)
        return found

    def copy_files(self, folder: Path, tokenizer: Any) -> None:
        for path in self.files:
            if path.name == PROCESSOR_TEMPLATE:
                copy_processor_template(path, folder, tokenizer)
            else:
                shutil.copyfile(path, folder / path.name)

    def require_whole(self, model: Any, folder: Path) -> None:
        """`folder` holds `model`, just saved."""
        saved = _renamed(model, files.tensor_shapes(files.weight_files(str(folder), "model"))).values()
        lacking = sorted(self.names.difference(saved))
        if self.model_type not in (None, model.config.model_type):
            lacking.insert(0, f"the configuration of a {self.model_type}")
        if lacking:
            raise RunError(
                f"The export lacks what its base has ({listed(lacking)}), so no model was saved. "
                "Run again with --adapter, which leaves the base's own files in use."
            )


def extras_of(model: Any) -> Extras:
    return getattr(inner_model(model), _ATTRIBUTE, Extras())


def remember_files(model: Any, companions: list[Path]) -> None:
    """For a model that the caller loaded, and may have given other tensors than its checkpoint's."""
    setattr(inner_model(model), _ATTRIBUTE, Extras(companions))


def remember(
    model: Any, config: Any, weights: Sequence[Path], companions: list[Path], quantised: bool
) -> None:
    """`model` was just loaded from a checkpoint with this `config` and these files."""
    homes = {key: path for path in weights for key in files.tensor_shapes([path])}
    renamed, own = _renamed(model, homes), model.state_dict().keys()
    modules = {name for name, _ in model.named_modules() if name}
    patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), "position_ids$"]

    def is_obsolete(name: str) -> bool:
        """The scales of a quantised layer, or a mask that its layer now computes."""
        if not (quantised or any(re.search(pattern, name) for pattern in patterns)):
            return False
        layer = re.sub(r"\.weight\..*|\.\w+$", "", name)
        return layer in modules or f"{model.base_model_prefix}.{layer}" in modules

    unread = {key: homes[key] for key, name in renamed.items() if name not in own and not is_obsolete(name)}
    # Of two tied matrices, either may be the one that is stored.
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    names = {name for key, name in renamed.items() if name in own or key in unread}
    names -= {*tied, *(model._keys_to_ignore_on_save or ())}
    setattr(model, _ATTRIBUTE, Extras(companions, unread, frozenset(names), config.model_type))


def _renamed(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """The model's name for each key of a checkpoint. Several keys have one name where experts are stacked."""
    changes, own = get_model_conversion_mapping(model), model.state_dict()
    renamings = [change for change in changes if isinstance(change, WeightRenaming)]
    converters = [change for change in changes if isinstance(change, WeightConverter)]
    names = {
        key: rename_source_key(key, renamings, converters, model.base_model_prefix, own)[0] for key in keys
    }
    return {key: key if key in own and name not in own else name for key, name in names.items()}
