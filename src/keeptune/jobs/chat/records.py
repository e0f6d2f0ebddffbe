"""What `chat` returns. It stores nothing."""

from keeptune.runs.records import Record


class Turn(Record):
    prompt: str
    answer: str
    base_answer: str | None = None


class Transcript(Record):
    system: str | None
    turns: list[Turn]
