"""Short lines that a model writes for the exercises."""

from typing import Any

from torch import Tensor, tensor

from keeptune import processes, progress
from keeptune.inputs.encode import Encoder
from keeptune.methods.anchor.teacher import once
from keeptune.models.generate import generate
from keeptune.models.objectives import CausalLM, Objective
from keeptune.models.source import ModelSource
from keeptune.seeds import keyed_seed
from keeptune.setup.defaults import micro_batch_tokens
from keeptune.train.method import Stage

_PROMPTS_AT_ONCE = 512


class Writer:
    """The starting model, or another that is loaded only for lines that are not in the cache."""

    def __init__(self, stage: Stage, other: ModelSource | None = None) -> None:
        assert stage.language
        self._stage, self._other = stage, other
        self._encoder = Encoder(other.tokenizer) if other else stage.language.encoder
        self._room = other.context_length if other else stage.language.context_length

    def lines(self, what: str, texts: list[str], tokens: int, temperature: float = 1.0) -> list[str]:
        """A sample of how each text's last line goes on."""
        encoder, seed = self._encoder, keyed_seed(self._stage.seed, what)
        tokens = min(tokens, self._room // 2)
        prompts = [ids[tokens - self._room :] for ids in encoder.texts(texts)] if texts else []

        def ends_line(_: int, new: list[int]) -> bool:
            return "\n" in encoder.decode(new[-1:])

        def sample() -> dict[str, Tensor]:
            model, objective = self._model()
            new: list[list[int]] = []
            with (
                model.get_output_embeddings().register_forward_hook(lambda *given: given[-1] / temperature),
                progress.bar(f"Writing {what}", len(prompts)) as advance,
            ):
                for first in range(0, len(prompts), size := _PROMPTS_AT_ONCE * processes.count()):
                    part = prompts[first : first + size]
                    new += generate(
                        model, objective, part, tokens, seed + first, encoder.control, advance, ends_line
                    )
            return {
                "tokens": tensor([token for ids in new for token in ids]),
                "sizes": tensor([*map(len, new)]),
            }

        if not prompts:
            return []
        found = once(
            self._stage,
            ["lines", self._other and self._other.digest, prompts, tokens, seed, temperature],
            sample,
        )
        written = (
            encoder.decode_after(
                prompt[-1:], [token for token in ids.tolist() if token not in encoder.control]
            )
            for prompt, ids in zip(prompts, found["tokens"].split(found["sizes"].tolist()), strict=True)
        )
        return [text.partition("\n")[0].strip() for text in written]

    def _model(self) -> tuple[Any, Objective]:
        objective = self._stage.objective
        assert isinstance(objective, CausalLM)
        if not self._other:
            return self._stage.reference, objective
        model = self._other.load(objective.placement, merge=True)
        return model, CausalLM(objective.placement, micro_batch_tokens(objective.placement)).fitted(model)
