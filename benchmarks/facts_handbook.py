"""The invented handbooks: their documents, revised or not, and the questions about them."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

_WITHHELD = 5  # every fifth document is never taught


@dataclass(frozen=True)
class Question:
    text: str
    answers: tuple[str, ...]  # any of them is right
    revised: str = ""

    def is_answered(self, reply: str) -> bool:
        """A number must be whole, and a word may go on, as in a plural."""
        ends = (rf"{re.escape(one)}(?![.,:]?\d)" for one in self.answers)
        return bool(re.search(rf"(?<![\w.,:])({'|'.join(ends)})", reply, re.IGNORECASE))

    def as_revised(self) -> "Question":
        return replace(self, answers=(self.revised,))


@dataclass(frozen=True)
class Document:
    text: str
    questions: list[Question]

    @property
    def file(self) -> str:
        return "-".join(re.findall(r"\w+", self.text.partition("\n")[0].lower())) + ".md"

    def as_revised(self) -> "Document":
        text = self.text
        for question in (one for one in self.questions if one.revised):
            text, found = re.subn(rf"(?<!\w){re.escape(question.answers[0])}(?!\d)", question.revised, text)
            assert found == 1, question
        return replace(self, text=text)


def handbook(split: str) -> tuple[list[Document], list[Document]]:
    """The documents to teach, and those withheld."""
    documents = []
    for part in (
        (Path(__file__).parent / "handbooks" / f"{split}.txt").read_text("utf-8").split("=====\n")[1:]
    ):
        text, *lines = part.strip().split("\n? ")
        cells = (line.split(" | ") for line in lines)
        documents.append(
            Document(text, [Question(asked, tuple(one.split("; ")), *new) for asked, one, *new in cells])
        )
    withheld = documents[_WITHHELD - 1 :: _WITHHELD]
    return [one for one in documents if one not in withheld], withheld


def write_folder(documents: list[Document], folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for document in documents:
        (folder / document.file).write_text(document.text + "\n", "utf-8")
    return folder
