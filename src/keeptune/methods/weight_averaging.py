"""Training plainly, and then keeping part of the update: evenly, or by depth."""

import re
from collections import Counter
from collections.abc import Iterable

from pydantic import Field
from torch import nn

from keeptune.errors import InputError
from keeptune.methods.updates import Update
from keeptune.train.method import Method, MethodSettings, Stage

_NUMBERED = re.compile(r"(?P<stack>(?:[^.]+\.)*?)(?P<index>\d+)\.")
_EMBEDDING = re.compile(r"embed(?!_out)|\bw[tp]e\b")  # GPT-NeoX calls its head embed_out


class WeightAveragingSettings(MethodSettings):
    alpha: float = Field(0.5, ge=0, le=1)  # the share of the update that is kept


class WeightAveraging(Method):
    """Weight averaging: train plainly, then go only part of the way from the starting weights.

        θ ← θ₀ + alpha * (θ - θ₀)

    This is WiSE-FT, from Wortsman et al. (arXiv 2109.01903). Under LoRA the adapter's product is scaled, so
    the result is the average of the merged models.
    """

    name = "weight-averaging"
    Settings = WeightAveragingSettings
    needs_reference = True
    shardable = True
    sweep = ({"alpha": 0.7}, {"alpha": 0.5}, {"alpha": 0.3})
    zero_strength = {"alpha": 1.0}

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        assert stage.reference
        self._update = Update(model, stage.reference)
        return model

    def end_stage(self, model: nn.Module) -> None:
        names = [*self._update.dense, *self._update.low_rank]
        self._update.scale(dict.fromkeys(names, self.settings.alpha))


class LiNeSSettings(MethodSettings):
    alpha: float = Field(0.5, ge=0)  # the share of the update that the first block keeps
    beta: float = Field(0.5, ge=0)  # how much more the last one keeps


class LiNeS(Method):
    """LiNeS: train plainly, then keep little of the update in shallow blocks, and more in deep ones.

        block l of L:  θ ← θ₀ + (alpha + beta * (l - 1) / (L - 1)) * (θ - θ₀)

    From Wang et al. (arXiv 2410.17146). The rule covers blocks only. Here the embeddings go with the first
    block, and so does a head that is tied to them; the final norm and any other head go with the last. Under
    LoRA the adapter's product is scaled.
    """

    name = "lines"
    Settings = LiNeSSettings
    needs_reference = True
    conflicts = frozenset({"weight-averaging"})  # that is this with a beta of 0
    shardable = True
    sweep = ({"alpha": 0.5, "beta": 0.5}, {"alpha": 0.2, "beta": 0.8}, {"alpha": 0.3, "beta": 0.4})
    zero_strength = {"alpha": 1.0, "beta": 0.0}

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        assert stage.reference
        self._update = Update(model, stage.reference)
        names = [name for name, _ in model.named_parameters()]
        self._factors = depth_factors(names, self.settings.alpha, self.settings.beta)
        return model

    def end_stage(self, model: nn.Module) -> None:
        self._update.scale(self._factors)


def depth_factors(names: Iterable[str], alpha: float, beta: float) -> dict[str, float]:
    """The share of its update that each parameter keeps. Give all of a model's names, in any order.

    The blocks are the numbered list of modules that holds most parameters.
    """
    matches = {name: _NUMBERED.match(name) for name in names}
    stacks = Counter(match["stack"] for match in matches.values() if match)
    stack = max(sorted(stacks), key=stacks.__getitem__, default=None)
    blocks = {
        name: int(match["index"]) for name, match in matches.items() if match and match["stack"] == stack
    }
    last = max(blocks.values(), default=0)
    if not last:
        raise InputError("lines needs a model with two or more numbered blocks. Use weight-averaging.")
    depths = {name: blocks.get(name, 0 if _EMBEDDING.search(name) else last) for name in matches}
    return {name: alpha + beta * depth / last for name, depth in depths.items()}
