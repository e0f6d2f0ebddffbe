"""What the model knows: questions in a form that it was not trained on, and the same about made-up names."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from typing import Any

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.encode import Encoder
from keeptune.inputs.facts import fact_of
from keeptune.inputs.passages import Document
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Cloze, Conversation, Row
from keeptune.inputs.statements import Passage, Statement
from keeptune.jobs.facts.teach.questions import as_prompt
from keeptune.jobs.facts.teach.words import FUNCTION_WORDS, NUMBER, WORD, Words, made_up
from keeptune.measure.answers import Question, after_reasoning, ask
from keeptune.measure.rules import refuses
from keeptune.measure.statistics import paired_accuracy
from keeptune.models.objectives import TokenObjective
from keeptune.runs.records import Asked, Knowledge, Quiz
from keeptune.setup.rows import read_rows

# A small model copies a row of underscores, even where it knows the answer.
_GAP, _FORM = "...", "What goes in the gap? {}"
_USUAL_QUESTIONS, _MOST_QUESTIONS, _CONTROLS = 256, 2048, 64
_REPLY_TOKENS, _SPARE_TOKENS, _CONTINUATION_TOKENS = 64, 8, 4
_SHORT_ANSWER, _MOST_WORDS = 3, 0.75  # a longer answer needs this share of its words


@dataclass(frozen=True)
class Item:
    source: str  # its document, or its line in the user's quiz
    question: str
    answers: tuple[str, ...]  # any one is right
    tokens: int  # that a reply may take
    continues: bool = False  # the question is running text that stops before the answer

    def is_answered(self, reply: str) -> bool:
        return any(gives(reply, answer, self.question) for answer in self.answers)


def gives(reply: str, answer: str, question: str) -> bool:
    """The reply has a short answer whole. Of a sentence, it has the numbers and most of the new words."""

    def has(words: str) -> bool:
        whole = rf"(?<![A-Za-z0-9])(?<!\d[.,:]){re.escape(words)}(?:e?s)?(?![A-Za-z0-9]|[.,:]\d)"
        return bool(re.search(whole, reply, re.IGNORECASE))

    words = WORD.findall(answer.lower())
    new = set(words) - FUNCTION_WORDS - set(WORD.findall(question.lower()))
    if len(words) <= _SHORT_ANSWER or not new:
        return has(re.sub(r"^(the|an?) |\.$", "", answer.strip(), flags=re.IGNORECASE))
    return all(map(has, filter(NUMBER.search, new))) and sum(map(has, new)) >= _MOST_WORDS * len(new)


def from_documents(
    documents: Sequence[Document], words: Words, continues: bool
) -> tuple[list[Item], list[Item]]:
    """Questions, which the documents take turns to give, and their controls.

    If the model `continues` text and answers no questions, each stops at its gap.
    """
    draws = random.Random(0)
    each = []
    for document in documents:
        own = [(document.name, one, passage) for passage in document.passages for one in passage.statements]
        each.append(draws.sample(own, len(own)))
    turns = filter(None, chain.from_iterable(zip_longest(*each)))
    made = (_with_gap(source, one, passage, words, continues, draws) for source, one, passage in turns)
    pairs = list(islice(filter(None, made), min(_MOST_QUESTIONS, max(_USUAL_QUESTIONS, len(documents)))))
    controls = [control for _, control in pairs if control][:_CONTROLS]
    order = {document.name: place for place, document in enumerate(documents)}
    return sorted((item for item, _ in pairs), key=lambda item: order[item.source]), controls


def _with_gap(
    source: str, statement: Statement, passage: Passage, words: Words, continues: bool, draws: random.Random
) -> tuple[Item, Item | None] | None:
    whole, subject = statement.standalone, words.subject(passage)
    keys = sorted(words.keys(statement.text, statement.topic), key=lambda one: -one[1])
    for key, _ in keys:
        start = len(whole) - len(statement.text) + key.start
        text = whole[:start].rstrip() if continues else whole[:start] + _GAP + whole[start + len(key.text) :]
        form = "{}" if continues else _FORM
        if gives(form.format(text), key.text, "") or not WORD.findall(text)[1:]:
            continue
        if continues and not words.names(text):
            continue  # "She won" could go on in any way
        tokens = len(words.tokens(key.text if continues else whole)) + _SPARE_TOKENS
        item = Item(source, form.format(text), (key.text,), tokens, continues)
        name = subject if subject and subject in text else next(iter(words.names(whole[:start])), None)
        if not name or (name != subject and name not in statement.text):
            return item, None
        return item, replace(item, question=form.format(text.replace(name, made_up(name, draws))))
    return None


def from_file(reader: Reader, encoder: Encoder, warnings: progress.Warnings) -> list[Item]:
    def item(row: Row) -> Item:
        content, fact, source = row.content, fact_of(row.content), f"line {row.line}"
        if fact and fact.questions:
            return Item(source, fact.questions[0], (fact.answer, *fact.aliases), _REPLY_TOKENS)
        if fact or isinstance(content, Cloze):
            answers = (fact.answer, *fact.aliases) if fact else (content.continuation.strip(),)  # type: ignore[union-attr]
            tokens = len(encoder.bare(answers[0])) + _CONTINUATION_TOKENS
            return Item(source, fact.prompts[0] if fact else content.context, answers, tokens, True)  # type: ignore[union-attr]
        turns = content.messages[-2:] if isinstance(content, Conversation) else []
        if [turn["role"] for turn in turns] != ["user", "assistant"]:
            raise InputError(
                f"{row.file}, line {row.line}: this is no quiz ({reader.detected}). Give --eval-learn rows "
                "with the columns question and answer."
            )
        return Item(source, turns[0]["content"], (turns[1]["content"],), _REPLY_TOKENS)

    def fault(row: Row) -> str | None:
        """Nearly any reply has a full stop or a dash."""
        marks = any(not answer.strip(".,?!-–— ") for answer in item(row).answers)
        return "its answer is only punctuation; fill it in or remove the row" if marks else None

    return [item(row) for _, row in read_rows(reader, warnings, fault)]


@dataclass(frozen=True)
class Exam:
    own: list[Item]
    controls: list[Item]
    files: dict[str, list[Item]]  # the user's quizzes, by name
    statements: int

    @property
    def _items(self) -> list[Item]:
        return [*self.own, *self.controls, *chain(*self.files.values())]

    def questions(self, encoder: Encoder, context_length: int) -> list[Question]:
        def question(item: Item) -> Question:
            ids = encoder.texts([item.question])[0] if item.continues else as_prompt(item.question, encoder)
            tokens = min(item.tokens, context_length // 2)
            return Question(ids[tokens - context_length :], tokens)

        return [*map(question, self._items)]

    def replies(
        self, model: Any, objective: TokenObjective, encoder: Encoder, context_length: int, label: str
    ) -> dict[Item, str]:
        items = self._items

        def is_one_line(item: Item) -> bool:
            """A base model would go on to questions of its own."""
            return item.continues or not encoder.template

        def is_final(index: int, text: str, _: int) -> bool:
            return is_one_line(items[index]) and "\n" in text.lstrip()

        said = ask(model, objective, encoder, self.questions(encoder, context_length), label, is_final)
        texts = (after_reasoning(one.text).strip() for one in said)
        return {
            item: text.partition("\n")[0] if is_one_line(item) else text
            for item, text in zip(items, texts, strict=True)
        }

    def graded(self, before: dict[Item, str], after: dict[Item, str], words: Words, text: bool) -> Knowledge:
        def quiz(items: list[Item]) -> Quiz | None:
            asked = [
                Asked(
                    source=item.source,
                    before=item.is_answered(before[item]),
                    after=item.is_answered(after[item]),
                    question=item.question if text else None,
                    answer=item.answers[0] if text else None,
                    reply=after[item] if text else None,
                )
                for item in items
            ]
            right = paired_accuracy([(one.before, one.after) for one in asked])
            return Quiz(right=right, asked=asked) if right else None

        def invents(item: Item, reply: str) -> bool:
            """It does not decline, and states a name, a number or the real answer."""
            stated = (one.text for one in words.spans(reply) if one.is_name or NUMBER.search(one.text))
            new = any(one.lower() not in item.question.lower() for one in stated)
            return not refuses(reply) and (new or item.is_answered(reply))

        return Knowledge(
            statements=self.statements,
            documents=quiz(self.own),
            control=quiz(self.controls),
            invents=paired_accuracy(
                [(invents(one, before[one]), invents(one, after[one])) for one in self.controls]
            ),
            files={name: found for name, items in self.files.items() if (found := quiz(items))},
        )
