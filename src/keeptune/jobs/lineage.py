"""Tuning a run again: what the earlier stages taught is replayed, measured and handed on."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.examples import Examples
from keeptune.inputs.reader import Reader, ReadOptions
from keeptune.inputs.split import hold_out
from keeptune.jobs.sources import HELD_OUT
from keeptune.measure.probes import Item, Probe, held_out_probe
from keeptune.runs.atomic import write_text
from keeptune.runs.folder import RunFolder, read_record
from keeptune.runs.lessons import LESSONS_FILE, Lessons, StoredItem, StoredLesson, StoredTokens
from keeptune.runs.records import Lesson, Manifest, Result

_TOKENS_KEPT = 1 << 16  # of each stage's training rows
_READING = (
    "columns",
    "encoding",
    "group_by",
    "system",
    "prompt_separator",
    "max_length",
    "probe_tokens",
    "split",
)


@dataclass(frozen=True)
class Lineage:
    lessons: Sequence[StoredLesson] = ()

    @classmethod
    def of(cls, run: RunFolder, encoder: Encoder, warnings: progress.Warnings) -> "Lineage":
        stored = enumerate(_stored_lessons(run), 1)
        return cls([_filled(lesson, stage, encoder, warnings) for stage, lesson in stored])

    def probes(self) -> list[Probe]:
        return [
            Probe(
                lesson.figures.probe,
                "keep",
                [_item(item) for item in lesson.probe],
                digests=frozenset(lesson.probe_digests),
                private=lesson.private,
            )
            for lesson in self.lessons
            if lesson.figures and lesson.probe
        ]

    def rows(self, measured: frozenset[int]) -> list[list[Tokens]]:
        """Each stage's rows to replay. What is measured is never trained on."""
        stages = (
            [_tokens(row) for row in lesson.rows if row.digest not in measured] for lesson in self.lessons
        )
        return [rows for rows in stages if rows]

    def extended(
        self, manifest: Manifest, result: Result, examples: Examples, probes: Sequence[Probe]
    ) -> "Lineage":
        """With the figures of a finished stage, and its own lesson at the end."""
        own = _describe(manifest, result, len(self.lessons) + 1)
        learned = next((probe for probe in probes if probe.role == "learn"), None)
        earlier = [
            lesson.model_copy(update={"figures": _followed(lesson.figures, result)})
            if lesson.figures
            else lesson
            for lesson in self.lessons
        ]
        return Lineage([*earlier, _with_tokens(own, examples, learned)])

    def line(self) -> list[Lesson]:
        return [lesson.figures for lesson in self.lessons if lesson.figures] if len(self.lessons) > 1 else []

    def save(self, folder: RunFolder, text: bool) -> None:
        blank: dict[str, object] = {"rows": [], "probe": [], "probe_digests": []}
        lessons = Lessons(
            lessons=[
                lesson if text and not lesson.private else lesson.model_copy(update=blank)
                for lesson in self.lessons
            ]
        )
        write_text(folder.path / LESSONS_FILE, lessons.model_dump_json())


def stages_of(run: RunFolder | None) -> int:
    return len(_stored_lessons(run)) if run else 0


def _stored_lessons(run: RunFolder) -> list[StoredLesson]:
    path = run.path / LESSONS_FILE
    if path.exists():
        return read_record(path, Lessons).lessons
    return [_describe(run.manifest(), run.result(), 1)]


def _describe(manifest: Manifest, result: Result, stage: int) -> StoredLesson:
    assert result.training
    data, figures = result.training.data, None
    name, probe = next(
        ((name, one) for name, one in result.probes.items() if one.role == "learn"), ("", None)
    )
    if probe:
        figures = Lesson(
            stage=stage,
            probe=f"stage-{stage}",
            data=data,
            methods=result.training.methods,
            loss_before=probe.loss_before,
            losses=[probe.loss_after],
            kept=1.0 if probe.change < 0 else None,
        )
    return StoredLesson(
        data=str(Path(data).absolute()) if Path(data).exists() else data,
        digest=manifest.inputs["data"],
        reading={key: manifest.settings[key] for key in _READING if key in manifest.settings},
        held_out=name == HELD_OUT and f"learn probe {HELD_OUT}" not in manifest.inputs,
        private=not manifest.settings["text"],
        figures=figures,
    )


def _followed(lesson: Lesson, result: Result) -> Lesson:
    probe = result.probes.get(lesson.probe)
    gain = lesson.loss_before - (lesson.losses[0] or 0.0)
    loss = probe.loss_after if probe else None
    # A budget takes some of the probe's rows to steer by, and the level of the rest is another.
    if probe and result.steering and lesson.losses[-1] is not None:
        loss = lesson.losses[-1] + probe.change
    kept = (lesson.loss_before - loss) / gain if loss is not None and gain > 0 else None
    return lesson.model_copy(update={"losses": [*lesson.losses, loss], "kept": kept})


def _filled(lesson: StoredLesson, stage: int, encoder: Encoder, warnings: progress.Warnings) -> StoredLesson:
    if not lesson.rows:
        try:
            lesson = _read_again(lesson, encoder)
        except InputError:
            warnings.add(
                f"Stage {stage} stored none of its rows, and {lesson.data} is gone or has changed, so what "
                "it taught is neither replayed nor measured. Put the file back, or give rows like it as "
                "--anchor-data and --eval-keep."
            )
            return lesson
    if not lesson.probe:
        warnings.add(f"No probe of stage {stage} is stored. To measure what it taught, give --eval-keep.")
    return lesson


def _read_again(lesson: StoredLesson, encoder: Encoder) -> StoredLesson:
    settings = lesson.reading
    # A name that is no file would be taken for a data set on the hub.
    if not Path(lesson.data).exists():
        raise InputError(lesson.data)
    reader = Reader(lesson.data, ReadOptions(settings["columns"], settings["group_by"], settings["encoding"]))
    if reader.digest() != lesson.digest:
        raise InputError(lesson.data)
    corpus = Corpus(reader, encoder.rendering(settings["system"], settings["prompt_separator"]))
    length, tokens = settings["max_length"], settings["probe_tokens"]
    if not lesson.held_out:
        return _with_tokens(lesson, Examples(corpus, length), None)
    held = hold_out(corpus, length, tokens, settings.get("split", "rows"))
    probe = held_out_probe(HELD_OUT, corpus, held.rows, length, tokens)
    return _with_tokens(lesson, Examples(corpus, length, excluded=held.groups), probe)


def _with_tokens(lesson: StoredLesson, examples: Examples, probe: Probe | None) -> StoredLesson:
    count = max(1, min(len(examples), round(_TOKENS_KEPT * len(examples) / examples.tokens)))
    drawn = (examples[index] for index in random.Random(0).sample(range(len(examples)), count))
    rows = [_stored(tokens, int(examples.corpus.rows[row]["digest"])) for row, tokens in drawn]
    items = [
        StoredItem(
            line=item.line,
            parts=[_stored(part) for part in item.parts],
            has_answer=item.has_answer,
            choices=[_stored(choice) for choice in item.choices],
            gold=item.gold,
        )
        for item in (probe.items if probe else [])
    ]
    digests = sorted(probe.digests) if probe else []
    return lesson.model_copy(update={"rows": rows, "probe": items, "probe_digests": digests})


def _stored(tokens: Tokens, digest: int = 0) -> StoredTokens:
    return StoredTokens(ids=tokens.ids, trained=tokens.trained, digest=digest)


def _tokens(stored: StoredTokens) -> Tokens:
    return Tokens(stored.ids, stored.trained)


def _item(stored: StoredItem) -> Item:
    parts, choices = list(map(_tokens, stored.parts)), list(map(_tokens, stored.choices))
    return Item(stored.line, parts, stored.has_answer, choices, stored.gold)
