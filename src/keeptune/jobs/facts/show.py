"""`keeptune facts show`: the weight that a scorer gives each token of some documents."""

import os
from collections.abc import Mapping, Sequence
from statistics import fmean

import torch

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.encode import plain_text
from keeptune.inputs.facts import fact_of
from keeptune.inputs.reader import Source
from keeptune.inputs.rows import Skipped
from keeptune.inputs.spans import highest_in_phrase
from keeptune.jobs.facts.evaluation import auroc
from keeptune.jobs.facts.inputs import FactSettings
from keeptune.jobs.facts.records import Shading, TokenWeight
from keeptune.jobs.facts.report import render_shading
from keeptune.models.placement import choose_placement
from keeptune.models.scorer import Scorer
from keeptune.reporting.report import page_path, write_page
from keeptune.setup.rows import read_rows, warn_of_rows
from keeptune.setup.run import guarded
from keeptune.setup.settings import build

_DOCUMENTS = 100


def show(
    scorer: str | os.PathLike[str],
    file: Source,
    *,
    out: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> Shading:
    """Weigh the first `limit` documents of `file`. With `out`, also write them to that HTML page."""
    with guarded():
        if limit is not None and limit < 1:
            raise InputError(f"--limit cannot be {limit}. Give 1 or more.")
        page = None if out is None else page_path(out)
        opened, warnings = Scorer(scorer), progress.Warnings()
        settings = build(FactSettings, None, {"columns": columns, "encoding": encoding})
        reader = settings.reader(file, strict=True, facts=True)
        rows = [row for _, row in read_rows(reader, warnings, limit=limit or _DOCUMENTS + 1)]
        if limit is None and rows[_DOCUMENTS:]:
            del rows[_DOCUMENTS:]
            warnings.add(
                f"Only the first {_DOCUMENTS} documents of {reader.name} are weighed. --limit N takes more."
            )
        texts, placement = [plain_text(row.content, None, "\n") for row in rows], choose_placement()
        documents = []
        with progress.bar("Weighing documents", len(rows)) as advance:
            for text in texts:
                weights, spans = opened.weigh(text, placement)
                pairs = zip(weights.tolist(), spans, strict=True)
                documents.append([TokenWeight(start=at[0], end=at[1], weight=one) for one, at in pairs])
                advance(1)
        answers, absent = [], []
        for row, text in zip(rows, texts, strict=True):
            fact = fact_of(row.content)
            answers.append(fact.span_in(text) if fact and fact.document else None)
            if fact and fact.document and not answers[-1]:
                reason = "its answer is not in its document; add the spelling there to aliases"
                absent.append(Skipped(row.file, row.line, reason))
        weighted = [[token.weight for token in tokens] for tokens in documents]
        warn_of_rows(absent, "have no part in the AUROC", reader.name, warnings)
        capitals = [_capitals(*one, opened.whole_words) for one in zip(texts, documents, strict=True)]
        shading = Shading(
            scorer=opened.name,
            documents=documents,
            texts=texts,
            lines=[row.line for row in rows],
            answers=answers,
            auroc=_mean_auroc(weighted, documents, answers),
            capitals_auroc=_mean_auroc(capitals, documents, answers),
            warnings=warnings,
        )
        if page:
            write_page(page, render_shading(shading))
        return shading


def _capitals(text: str, tokens: Sequence[TokenWeight], whole_words: bool) -> list[float]:
    """The rival that needs no training. It gets the same help as the scorer."""
    spans = [(token.start, token.end) for token in tokens]
    marks = torch.tensor([float(text[start:end].lstrip()[:1].isupper()) for start, end in spans])
    return (highest_in_phrase(marks, spans, text) if whole_words else marks).tolist()


def _mean_auroc(
    scores: Sequence[Sequence[float]],
    documents: Sequence[Sequence[TokenWeight]],
    answers: Sequence[tuple[int, int] | None],
) -> float | None:
    figures = [
        auroc(own, [token.start < answer[1] and token.end > answer[0] for token in tokens])
        for own, tokens, answer in zip(scores, documents, answers, strict=True)
        if answer
    ]
    known = [figure for figure in figures if figure is not None]
    return fmean(known) if known else None
