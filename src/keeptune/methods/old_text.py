"""Where a method's old text comes from: the file in its `data` setting, or else the model's own samples."""

from keeptune.errors import InputError
from keeptune.methods.replay_sources import replay_for
from keeptune.methods.samples import Replay
from keeptune.train.method import Method, Stage, TextContext

_FEWEST_TOKENS = 2  # one to read and one to predict


class UsesOldText(Method):
    """Its settings have `data: str | None`."""

    needs_reference = True
    # A chat model then writes conversations as well as text, and those of a file keep their masks.
    samples_conversations = True

    @property
    def _role(self) -> str:
        return f"{self.name} data"

    def files(self) -> dict[str, str]:
        return {self._role: self.settings.data} if self.settings.data else {}

    def language(self, stage: Stage) -> TextContext:
        if not stage.language:
            raise InputError(
                f"{self.name} needs old text, so it suits only models that read text. Use l2-sp."
            )
        return stage.language

    def old_text(self, stage: Stage, tokens_per_step: float) -> Replay:
        files = self.language(stage).files
        corpus = files[self._role] if self.settings.data else None
        return replay_for(
            stage, max(_FEWEST_TOKENS, round(tokens_per_step)), corpus, self.samples_conversations
        )
