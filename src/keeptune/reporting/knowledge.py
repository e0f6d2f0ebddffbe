"""What `facts teach` adds to a run's report: what the model knows of each document, and the control."""

from itertools import groupby

from keeptune.reporting import formats
from keeptune.reporting.blocks import (
    Cell,
    Column,
    Content,
    Details,
    Heading,
    Paragraph,
    Quote,
    Row,
    Said,
    Section,
    Table,
    folded,
    in_terminal,
    on_page,
)
from keeptune.runs.records import Accuracy, Asked, Knowledge, Quiz

_DOCUMENTS_IN_TERMINAL = 8
_INTRO = (
    "Each question is a statement of the documents with a gap in it, a form that the model was not trained "
    "on. A base model that was taught by completions gets only the words before the gap, which it has read. "
    "It counts as known if the greedy reply has the missing words. These questions keep the documents’ "
    "own words, so they are easier than a person’s; --eval-learn takes a quiz of yours."
)
_CONTROL = (
    "The control asks the same with a made-up name, which has no answer. A model that still gives the "
    "document’s answer goes by the other words of the question, and not by the name."
)
_NO_CONTROL = "There is no control on made-up names, since no statement has a name to replace."


def knowledge_section(knowledge: Knowledge | None) -> Content:
    if not knowledge:
        return None
    own, control = knowledge.documents, knowledge.control
    rows = [_row(f"Answers the quiz {name}", quiz, quiz.right) for name, quiz in knowledge.files.items()]
    rows += [_row("Fills a gap in the documents", own, own.right)] if own else []
    if control and knowledge.invents:
        rows.append(_row("Made-up name: gives the real answer", control, control.right, control=True))
        rows.append(_row("Made-up name: invents any answer", control, knowledge.invents, control=True))
    sampled = own and 2 * len(own.asked) < knowledge.statements
    notes = formats.those_that_apply(
        {
            f"The questions are a sample of the {knowledge.statements:,} statements.": sampled,
            _NO_CONTROL: not control,
        }
    )
    content: Content = [
        Table([Column("The model", left=True), "Questions", "Before", "After", "p"], rows, "known"),
        Paragraph(" ".join(notes), style="notes"),
        _by_document(own) if own else None,
        on_page(
            [_listed(f"The quiz {name}", quiz) for name, quiz in knowledge.files.items()],
            _controls(control) if control else None,
        ),
    ]
    return Section("What it knows", content, _INTRO, "knowledge")


def _row(label: str, quiz: Quiz, share: Accuracy, *, control: bool = False) -> Row:
    rose = share.significant and share.after > share.before
    tone: formats.Tone = ("bad" if rose else "flat") if control else formats.share_tone(share)
    p = "< 0.001" if share.p_value < 0.001 else f"{share.p_value:.2g}"
    return Row(
        [label, f"{len(quiz.asked):,}", f"{share.before:.0%}", Cell(f"{share.after:.0%}", tone, True), p]
    )


def _by_document(quiz: Quiz) -> Content:
    documents = [(name, list(asked)) for name, asked in groupby(quiz.asked, lambda one: one.source)]
    documents.sort(key=lambda document: _known(document[1]) / len(document[1]))
    weakest = [[name, _score(asked)] for name, asked in documents if _known(asked) < len(asked)]
    cards = [
        Details(f"{name}: {_score(asked)} known", quotes)
        if (quotes := _quotes(asked))
        else Paragraph(f"{name}: {_score(asked)} known")
        for name, asked in documents
    ]
    return [
        in_terminal(Table([Column("Least known", left=True), "Known"], weakest[:_DOCUMENTS_IN_TERMINAL])),
        on_page(Heading("By document, the least known first", len(cards)), folded(cards, 50)),
    ]


def _listed(title: str, quiz: Quiz) -> Content:
    if quotes := _quotes(quiz.asked, sources=True):
        return [Heading(title, len(quotes)), folded(quotes, 4)]
    unknown = ", ".join(one.source for one in quiz.asked if not one.after)
    return [Heading(title), Paragraph(f"Not known: {unknown or 'none'}.", style="notes")]


def _controls(quiz: Quiz) -> Content:
    quotes = [
        Quote(one.source, one.question, [Said("Said", one.reply or "", "bad" if one.after else "flat")])
        for one in quiz.asked
        if one.question
    ]
    return [Heading("Made-up names", len(quiz.asked)), Paragraph(_CONTROL), folded(quotes, 2)]


def _quotes(asked: list[Asked], *, sources: bool = False) -> list[Quote]:
    return [
        Quote(
            "Known" if one.after else "Not known",
            one.question,
            [
                Said("Expected", one.answer or ""),
                Said("Said", one.reply or "", "good" if one.after else "bad"),
            ],
            ", ".join([one.source] * sources + ["known before"] * one.before),
        )
        for one in sorted(asked, key=lambda one: one.after)
        if one.question
    ]


def _known(asked: list[Asked]) -> int:
    return sum(one.after for one in asked)


def _score(asked: list[Asked]) -> str:
    return f"{_known(asked)} of {len(asked)}"
