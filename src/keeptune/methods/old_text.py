"""Where a method's old text comes from: the file in its `data` setting, or else the model's own samples."""

from keeptune.errors import InputError
from keeptune.methods.samples import FileReplay, Replay, SelfReplay
from keeptune.train.method import Language, Method, Stage

_FEWEST_TOKENS = 2  # one to read and one to predict


class UsesOldText(Method):
    """Its settings have `data: str | None`."""

    needs_reference = True

    @property
    def _role(self) -> str:
        return f"{self.name} data"

    def files(self) -> dict[str, str]:
        return {self._role: self.settings.data} if self.settings.data else {}

    def language(self, stage: Stage) -> Language:
        if not stage.language:
            raise InputError(f"{self.name} needs old text, so it suits language models only. Use l2-sp.")
        return stage.language

    def old_text(self, stage: Stage, tokens_per_step: float) -> Replay:
        tokens, files = max(_FEWEST_TOKENS, round(tokens_per_step)), self.language(stage).files
        if self.settings.data:
            return FileReplay(stage, tokens, files[self._role])
        return SelfReplay(stage, tokens)
