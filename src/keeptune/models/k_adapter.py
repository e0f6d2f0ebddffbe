"""K-Adapter's network: blocks beside a frozen model, which read its hidden states and add to the last.

    a₀ = 0,   aₖ = blockₖ(h[tapₖ] + aₖ₋₁),   logits = head(h[last] + W · norm(a))

Transformers has no such model. So one is stored as `backbone/` beside the blocks, where plain
`from_pretrained` fails, and cannot load the backbone alone as if it were the whole.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from keeptune import hub
from keeptune.errors import first_line
from keeptune.models import files
from keeptune.models.tree import BlockMask
from keeptune.runs.folder import damaged, require_known_format
from keeptune.runs.records import FORMAT

NAME = "k_adapter"  # of the submodule, and the stem of its two files
BACKBONE = "backbone"
_HISTORY = "k_adapter_history"


class SideBlocks(nn.Module):
    def __init__(self, width: int, heads: int, taps: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.sizes = {"width": width, "heads": heads, "taps": list(taps), "dropout": dropout}
        self._taps, self._heads = list(taps), heads
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, dropout, "gelu", norm_first=True)
            for _ in taps
        )
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, width, bias=False)
        nn.init.zeros_(self.out.weight)

    def attach(self, model: Any) -> None:
        setattr(model, NAME, self.to(model.device).train(model.training))
        body = model.get_decoder()
        body.register_forward_pre_hook(self._ask_for_states, with_kwargs=True)
        body.register_forward_hook(self._add, with_kwargs=True)

    def _ask_for_states(self, _: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
        return arguments, options | {"output_hidden_states": True}

    def _add(self, _: nn.Module, __: Any, options: dict[str, Any], output: Any) -> Any:
        last = output.last_hidden_state
        states = torch.stack(
            [output.hidden_states[tap] for tap in self._taps]
        )  # [taps, rows, positions, width]
        cache = getattr(output, "past_key_values", None)
        if cache is not None:
            # While generating, the body sees only the newest token, so the earlier states ride on its cache.
            states = torch.cat([getattr(cache, _HISTORY, states[:, :, :0]), states], 2)
            setattr(cache, _HISTORY, states)
        hidden = self._hidden_keys(states, options.get("attention_mask"), options.get("position_ids"))
        added = torch.zeros((), device=last.device)
        for block, state in zip(self.blocks, states.to(self.out.weight.dtype).transpose(1, 2), strict=True):
            added = block(state + added, hidden)  # [positions, rows, width]
        output.last_hidden_state = last + self.out(self.norm(added[-last.shape[1] :])).transpose(0, 1).to(
            last.dtype
        )
        return output

    def _hidden_keys(self, states: Tensor, mask: Tensor | None, positions: Tensor | None) -> Tensor:
        """[rows * heads, queries, keys]: true for the future, for padding, and for other packed rows."""
        _, rows, length, _ = states.shape
        own = torch.eye(length, dtype=torch.bool, device=states.device)
        seen = torch.ones_like(own).tril().expand(rows, -1, -1)
        if isinstance(mask, BlockMask):
            seen = seen & mask.visible()
        elif mask is not None:
            # A tree's mask is added to the scores, and has a row for each query.
            seen = seen & (mask[:, 0] == 0 if mask.ndim == 4 else mask.bool()[:, None])
        elif positions is not None and positions.shape[1] == length:
            packed = (positions == 0).cumsum(1)
            seen = seen & (packed[:, :, None] == packed[:, None])
        return ~(seen | own).repeat_interleave(self._heads, 0)


def save_beside(model: Any, folder: Path) -> Path:
    """Take the blocks off the model and save them. Returns the folder that the rest belongs in."""
    blocks = getattr(model, NAME)
    delattr(model, NAME)
    (folder / BACKBONE).mkdir(parents=True)
    save_file(
        {name: one.cpu().contiguous() for name, one in blocks.state_dict().items()},
        folder / f"{NAME}.safetensors",
    )
    (folder / f"{NAME}.json").write_text(json.dumps({"format": FORMAT} | blocks.sizes), encoding="utf-8")
    return folder / BACKBONE


def stored_files(location: str) -> list[Path]:
    """None of them, for any other model."""
    if not Path(location).is_dir() and hub.snapshot(location).config == f"{NAME}.json":
        location = str(hub.download_all(location))
    paths = [Path(location) / f"{NAME}.{ending}" for ending in ("json", "safetensors")]
    if paths[0].is_file() and not paths[1].is_file():
        raise damaged(paths[1], "it is missing")
    return paths if paths[0].is_file() else []


def restore(model: Any, stored: Sequence[Path]) -> None:
    sizes = files.read_json(stored[0])
    require_known_format(stored[0], sizes.pop("format", None))
    try:
        with torch.random.fork_rng():
            blocks = SideBlocks(**sizes)
        blocks.load_state_dict(load_file(stored[1]))
    except (TypeError, RuntimeError, AssertionError, SafetensorError) as error:
        raise damaged(stored[1], first_line(error)) from error
    blocks.attach(model)
