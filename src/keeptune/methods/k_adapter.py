"""K-Adapter: freeze the model, and train a few transformer blocks beside it (`models/k_adapter.py`).

From Wang et al. (arXiv 2002.01808), in the causal, full-width form that Train-Attention compares with.
Departures from that form:

- The blocks are ordinary ones, with a residual around each part, and their dropout is 0.1, not 0.9.
- What they add passes a matrix that starts at zero, not a factor of 0.1, so at first nothing changes.
- They read hidden states spread evenly from the first layer's to the last, whatever the depth.
"""

from typing import Any

from pydantic import Field
from torch import nn

from keeptune.errors import InputError
from keeptune.models.k_adapter import NAME, SideBlocks
from keeptune.models.modes import inner_model, seeded
from keeptune.models.objectives import CausalLM
from keeptune.seeds import keyed_seed
from keeptune.train.method import Method, MethodSettings, Stage


class KAdapterSettings(MethodSettings):
    blocks: int = Field(3, ge=1)
    dropout: float = Field(0.1, ge=0, lt=1)


class KAdapter(Method):
    name = "k-adapter"
    Settings = KAdapterSettings
    takes_lora = False
    goes_first = True  # the others must find its weights
    conflicts = frozenset({"ewc", "lines", "osf", "relora"})
    sweep = ({"blocks": 3}, {"blocks": 1})
    # Its dropout is drawn a micro-batch at a time, and its model needs keeptune to load.
    exempt = frozenset({"zero strength", "some strength", "accumulation", "export", "lora"})

    def prepare(self, model: Any, stage: Stage) -> nn.Module:
        if not isinstance(stage.objective, CausalLM):
            raise InputError("k-adapter's blocks are causal, so it suits language models only.")
        if inner_model(model) is not model:
            raise InputError("k-adapter freezes the model, so it cannot go with LoRA. Add --lora 0.")
        model.requires_grad_(False)
        if not hasattr(model, NAME):  # a model that has blocks keeps them
            config, count = model.config.get_text_config(), self.settings.blocks
            width, depth = config.hidden_size, config.num_hidden_layers
            if width != model.get_output_embeddings().weight.shape[1]:
                raise InputError("k-adapter needs a model of one width throughout. Choose another --method.")
            heads = next(heads for heads in range(max(1, width // 64), 0, -1) if width % heads == 0)
            taps = [
                depth - round(place * (depth - 1) / max(1, count - 1)) for place in reversed(range(count))
            ]
            with seeded(keyed_seed(stage.seed, self.name)):
                SideBlocks(width, heads, taps, self.settings.dropout).attach(model)
        for weight in getattr(model, NAME).parameters():
            weight.data = weight.data.float().clone()
            weight.requires_grad_()
        return model
