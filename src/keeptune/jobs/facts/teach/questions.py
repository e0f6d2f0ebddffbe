"""Questions on a statement, whose answer is the statement itself.

Half are written by a model, and read naturally. The others are made by rule from a few of the statement's
words, and all differ. Neither kind need be exact: it only has to lead to the statement, which is true.
"""

import math
import random
import re
from functools import partial
from itertools import cycle, islice

from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.rows import Conversation
from keeptune.inputs.statements import Passage, Statement
from keeptune.jobs.facts.teach.lesson import Lesson, Rota
from keeptune.jobs.facts.teach.words import FUNCTION_WORDS, NUMBER, WORD, Span, Words, made_up
from keeptune.jobs.facts.teach.writing import Writer
from keeptune.measure.answers import without_reasoning
from keeptune.measure.probes import last_tokens
from keeptune.methods.anchor.teacher import from_teacher
from keeptune.models.generate import generate
from keeptune.seeds import keyed_seed
from keeptune.train.method import Stage

_ASKED = "Question: {}\nAnswer:"  # for a model with no chat template

_MONTHS = "January|February|March|April|May|June|July|August|September|October|November|December"
# By the first pattern that fits the words before the answer, the answer in brackets, and the next word.
_OPENINGS = {
    r"\[\W\d": "How much|What is the price of|What does it cost|What is the most",
    r"%\]": "How much|What share|What percentage|How big is",
    r"\[\d\d?:\d\d\]": "When|What time|At what time|By when",
    r"\[(1[5-9]|20)\d\d\]": "When|In what year|Since when|What year",
    rf"\[({_MONTHS})\]": "When|In which month|What month",
    r"\[[A-Z]\w+days?\]": "When|On which day|What day",
    r"every \[#": "How often|How frequently",
    r"\[#\] (\w+ )?(second|minute|hour|day|week|month|year)": "How long|How many|How soon|For how long|When",
    r"\[#": "How many|How much|How big|What is the number of|What is the size of|What is the limit|How",
    r"(called|named|known as|name) (the )?\[": "What is the name of|What do we call|What is|Which",
    r"\b(in|at|from|to|near|on|behind) (the )?\[": "Where|Where is|In which|Which|What|Who",
    r"\[[A-Z]": "Who|Which|What|Which company|What is the name of|Where",
    r"": "What|Which|What kind of|What is|How|Why",
}
_GLUE = "the|the|the|a|of|of|for|in|to|on|at|our|my|is|are|does|have|get|do I|do we|can I"
_FRAMES = "Tell me: {}", "Do you know {}", "Can you tell me {}", "I'd like to know {}", "Quick question: {}"

_EXAMPLES = """\
Here are questions that people ask, each in their own words, and the texts that answer them.

Text: Swimming pool: Lockers can be hired for $3 at the front desk.
Answer: $3
Question: How much does it cost to rent a locker at the pool?

Text: Kestrel: It was designed in Norway and first flew in 1988.
Answer: Norway
Question: Which country does the Kestrel come from?

Text: Printing: Faults must be reported to the Help Hub within two days.
Answer: Help Hub
Question: Who should I tell if a printer is broken?

Text: Mount Arlo is 2,310 metres high and is covered in pine.
Answer: pine
Question: What kind of trees grow on Mount Arlo?

Text: Evening classes: A course lasts ten weeks.
Answer: ten
Question: How long does an evening class run for?

"""
_GENERAL = """\
A quiz of general knowledge.

Question: Which metal is liquid at room temperature?
Question: How many strings does a violin have?
Question: Who invented the telephone?
Question: Where do penguins live?
Question:"""
_MOST_OTHERS, _OTHER_ANSWER_TOKENS = 256, 10
_QUESTION_TOKENS, _TEMPERATURE = 24, 0.8
_MOST_CUES = 6
# Shares of the questions: those that a model wrote, that have a stray word, and that get each kind of decoy.
_WRITTEN, _WITH_STRAY, _RENAMED, _OTHERS = 0.5, 0.5, 0.45, 0.25
_SWAPPED = 0.3  # of a question's words, for words like them


class Questions:
    def __init__(self, lesson: Lesson, stage: Stage, writer: Writer, written: int, count: int) -> None:
        """`written` is for each statement, and `count` is of all the questions that the run will ask."""
        assert stage.language and stage.reference
        self._words, self._language = lesson.words, stage.language
        self._rota = Rota(lesson.statements, lambda one: lesson.turns(one[0]), stage.seed)
        used = {word for passage in lesson.passages for word in WORD.findall(passage.text.lower())}
        embeddings = stage.reference.get_input_embeddings().weight  # type: ignore[operator]
        self._alike = self._words.neighbours(sorted(filter(str.isalpha, used - FUNCTION_WORDS)), embeddings)
        self._strays = [word for words in self._alike.values() for word in words]

        draws = random.Random(keyed_seed(stage.seed, "keys"))
        self._written: dict[Statement, list[str]] = {
            one: [text for text in (one.lead_in, one.topic) if text.endswith(("?", "؟"))]
            for one, _ in lesson.statements
        }
        wanted = [
            (one, key.text)
            for one in self._written
            for _ in range(written if lesson.is_new(one) else written // 2)
            if (key := self._key(one, draws))
        ]
        prompts = [f"{_EXAMPLES}Text: {one.standalone}\nAnswer: {key}\nQuestion:" for one, key in wanted]
        lines = writer.lines("questions", prompts, _QUESTION_TOKENS, _TEMPERATURE)
        for (one, answer), line in zip(wanted, lines, strict=True):
            if line not in self._written[one] and is_borne_out(line, one, answer, self._words):
                self._written[one].append(line)
        others = min(_MOST_OTHERS, math.ceil(_OTHERS * count))
        self._others = self._other_questions(lesson, stage, writer, others)

    def _other_questions(self, lesson: Lesson, stage: Stage, writer: Writer, count: int) -> list[Tokens]:
        """Like the exercises but on other things, each with the start of the starting model's answer."""
        openings = sorted({one for found in _OPENINGS.values() for one in found.split("|")})
        starts = [*islice(cycle([*openings, *["What", "Which", "Who", "Where"] * 4]), count)]
        lines = writer.lines("other questions", [f"{_GENERAL} {one}" for one in starts], _QUESTION_TOKENS)
        questions = (f"{start} {line}" for start, line in zip(starts, lines, strict=True))
        encoder, room = self._language.encoder, self._language.context_length - _OTHER_ANSWER_TOKENS
        prompts = [
            as_prompt(one, encoder)[-room:]
            for one in questions
            if one.endswith("?") and not lesson.covers(one)
        ]
        request = prompts, _OTHER_ANSWER_TOKENS, None, sorted(encoder.control)
        answer = partial(generate, stage.reference, stage.objective, *request)
        answers = from_teacher(stage, ["other answers", request], answer) if prompts else []
        return [
            Tokens(ids + new.tolist(), [False] * len(ids) + [True] * len(new))
            for ids, new in zip(prompts, answers, strict=True)
        ]

    def drawn(self, step: int, each: int, draws: random.Random) -> tuple[list[Tokens], list[Tokens]]:
        """A step's rows, and their decoys."""
        return self._rows(self._rota.at(step, each), draws)

    def left_out(self, steps: range, each: int, draws: random.Random) -> list[Tokens]:
        """A row for each statement that these steps do not ask for."""
        return self._rows(self._rota.left_out(steps, each), draws)[0]

    def _rows(
        self, statements: list[tuple[Statement, Passage]], draws: random.Random
    ) -> tuple[list[Tokens], list[Tokens]]:
        rows, decoys = [], []
        for statement, passage in statements:
            if self._written[statement] and draws.random() < _WRITTEN:
                words = draws.choice(self._written[statement]).split()
                question = " ".join(self._reworded(words, _SWAPPED / 2, draws))
            else:
                question = self._by_rule(statement, passage, draws)
            name, answer = self._words.subject(passage), statement.standalone
            rows.append(self._row(_as_typed(question, draws), answer))
            if name and name in question and draws.random() < _RENAMED:
                other = made_up(name, draws)
                decoys.append(self._row(question.replace(name, other), answer.replace(name, other)))
            if self._others and draws.random() < _OTHERS:
                decoys.append(draws.choice(self._others))
        return rows, decoys

    def _row(self, question: str, answer: str) -> Tokens:
        encoder = self._language.encoder
        if encoder.template:
            row = encoder.conversation(Conversation.of(question, answer))
        else:
            row = encoder.continuation(_ASKED.format(question), f"{answer}\n")
        return last_tokens(row, self._language.context_length, encoder.prefix)

    def _key(self, statement: Statement, draws: random.Random) -> Span | None:
        keys = self._words.keys(statement.text, statement.topic)
        return draws.choices([key for key, _ in keys], [odds for _, odds in keys])[0] if keys else None

    def _reworded(self, words: list[str], share: float, draws: random.Random) -> list[str]:
        return [
            draws.choice(alike) if (alike := self._alike.get(one)) and draws.random() < share else one
            for one in words
        ]

    def _by_rule(self, statement: Statement, passage: Passage, draws: random.Random) -> str:
        """A question word, the topic and a few other words. The model is to find the statement from whichever
        of its words a person happens to use, from words like them, and despite words that it lacks."""
        text = statement.text
        key = self._key(statement, draws) or Span("", len(text), len(text))
        spans = [one for one in self._words.spans(text) if one != key and _is_cue(one.text)]
        if draws.random() < 0.5:
            spans.sort(key=lambda span: span.start < key.start)
        near = sorted(spans, key=lambda span: abs(span.start - key.start) * draws.random())
        kept = near[: draws.randint(1, max(2, min(_MOST_CUES, len(near))))]
        cues = [span.text if span.is_name else span.text.lower() for span in spans if span in kept]
        cues += _some(statement.lead_in.lower(), draws)
        nearby = [word for word in WORD.findall(passage.body) if word in self._alike]
        strays = nearby if nearby and draws.random() < 0.3 else self._strays
        if strays and draws.random() < _WITH_STRAY:
            cues.insert(draws.randint(0, len(cues)), draws.choice(strays))
        for heading in (one.removeprefix("The ") for one in statement.topic.split(", ")):
            if heading.lower() not in " ".join(cues).lower() and draws.random() < 0.8:
                is_name = heading.istitle() and heading.lower() not in self._alike
                at = draws.choice([0, len(cues), len(cues)])
                cues[at:at] = [heading] if is_name else _some(heading.lower(), draws, 2)
        cues = self._reworded(cues, _SWAPPED, draws)
        glued = [
            word for cue in cues for word in (*draws.choices(_GLUE.split("|"), k=draws.random() < 0.6), cue)
        ]
        marks = key.text, *["#"] * bool(NUMBER.search(key.text))
        marked = "\n".join(f"{text[: key.start]}[{mark}]{text[key.end :]}" for mark in marks)
        openings = next(found for pattern, found in _OPENINGS.items() if re.search(pattern, marked))
        return " ".join([draws.choice(openings.split("|")), *glued]) + "?"


def as_prompt(question: str, encoder: Encoder) -> list[int]:
    if encoder.template:
        return encoder.bare(without_reasoning(encoder.question(question), encoder))
    return encoder.texts([_ASKED.format(question)])[0]


def _is_cue(word: str) -> bool:
    return word.lower() not in FUNCTION_WORDS and not NUMBER.fullmatch(word) and not word.isdecimal()


def _some(text: str, draws: random.Random, fewest: int = 1) -> list[str]:
    words = [*filter(_is_cue, WORD.findall(text))]
    kept = draws.sample(range(len(words)), min(len(words), draws.randint(fewest, 4)))
    return [words[at] for at in sorted(kept)]


def _as_typed(question: str, draws: random.Random) -> str:
    if (draw := draws.random()) < 0.08:
        return question.lower().rstrip("?")
    return draws.choice(_FRAMES).format(question[0].lower() + question[1:]) if draw < 0.16 else question


def is_borne_out(question: str, statement: Statement, answer: str, words: Words) -> bool:
    """It is about the statement, does not give the answer away, and brings no name or number of its own."""
    source = f"{statement.standalone} {statement.lead_in}".lower()
    spans = [span for span in words.spans(question) if span.text.lower() not in FUNCTION_WORDS]
    particular = (re.escape(one.text.lower()) for one in spans if one.is_name or NUMBER.search(one.text))
    foreign = not all(re.search(rf"(?<![a-z\d]){one}s?(?![a-z\d])", source) for one in particular)
    shared = sum(len(span.text.split()) for span in spans if span.text.lower()[:5] in source)
    return (
        question.endswith(("?", "？"))
        and shared >= 2
        and not foreign
        and answer.lower() not in question.lower()
    )
