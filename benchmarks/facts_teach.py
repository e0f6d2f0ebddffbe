"""`keeptune facts teach`: a handbook asked in chat, its revision, LAMA-CKL, and updating facts.

    python benchmarks/facts_teach.py DATA_FOLDER [--only TEXT]

Handbooks go to SmolLM2-135M-Instruct, and LAMA's documents to SmolLM2-135M. The command sees only the
documents. Plain transformers asks the questions.
"""

import json
import math
import random
import shutil
import time
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean

import torch
from chat_judge import Judge, refusals_kept
from common import (
    DEVICE,
    INSTRUCT,
    PRECISION,
    SMOL,
    Results,
    computed_once,
    fixed_rows,
    parser,
    read,
    scratch,
)
from facts_handbook import Document, Question, handbook, write_folder
from filelock import FileLock
from transformers import AutoModelForCausalLM, AutoTokenizer

import keeptune
from keeptune.inputs.encode import Encoder
from keeptune.inputs.statements import passages_of
from keeptune.jobs.facts.evaluation import estimate
from keeptune.jobs.facts.teach.words import Words

_REPLY = 32  # tokens
_ROWS_AT_ONCE = 32
RECIPES = [{}, {"methods": {"recall": {"written": 0}}}]
_COMPARED = 10  # documents of the validation handbook
_TOKENS_OF_A_RUN = 48_000  # of the questions on those, and the readings
_COST_OF_LINKS = 3  # a document with its links and decoys, over the document alone
_LEAD_SETTINGS = {
    "anchor": {"trim": 0},
    "link": {"links": 16, "strength": 4},
    "train-attention": {"sharpness": 0.5},
}


def timed(started: float) -> dict:
    return {"seconds": round(time.monotonic() - started), "threads": torch.get_num_threads()}


def taught(model: str | Path, documents: object, out: Path, recipe: dict, measured: bool = False) -> dict:
    """A `recipe` is the command's config."""
    if (out / "result.json").exists():
        shutil.rmtree(out)
    resumed = out.exists()  # it would be timed only in part
    started, config = time.monotonic(), {"precision": PRECISION} | recipe
    result = keeptune.facts.teach(model, documents, out, probe_tokens=None if measured else 0, config=config)
    figures = ({} if resumed else timed(started)) | {"steps": result.training.steps}
    if known := result.knowledge:
        shares = {"gaps": known.documents.right, "made_up": known.control.right, "invents": known.invents}
        figures["report"] = {
            name: [round(one.before, 3), round(one.after, 3)] for name, one in shares.items()
        }
    return figures | {"precision": config["precision"]}


def summary(values: list[float], less: list[float] = (0.0,)) -> list[float]:
    """The mean, and the ends of its interval."""
    found = estimate(values, less)
    return [round(one, 3) for one in (found.value, *found.interval)]


def rises(after: list[float], before: list[float]) -> list[float]:
    return [new - old for new, old in zip(after, before, strict=True)]


class Completer:
    """A model that is given the start of a text."""

    def __init__(self, location: str | Path) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(location)
        self._model = AutoModelForCausalLM.from_pretrained(location, dtype=torch.float32)
        self._model.requires_grad_(False).to(DEVICE)

    def accuracies(self, facts: list[dict], column: str = "object") -> list[float]:
        """LAMA-CKL's measure: the share of an answer's tokens that are the likeliest, each given the last."""
        found = []
        for first in range(0, len(facts), _ROWS_AT_ONCE):
            part = facts[first : first + _ROWS_AT_ONCE]
            starts = [
                one["template"].partition("[Y]")[0].replace("[X]", one["subject"]).rstrip() for one in part
            ]
            whole = self._tokenizer([f"{one} {fact[column]}" for one, fact in zip(starts, part, strict=True)])
            rows = [torch.tensor(ids, device=DEVICE) for ids in whole.input_ids]
            states = self._model.model(torch.nn.utils.rnn.pad_sequence(rows, True)).last_hidden_state
            for ids, state, given in zip(
                rows, states, map(len, self._tokenizer(starts).input_ids), strict=True
            ):
                likeliest = self._model.lm_head(state[given - 1 : len(ids) - 1]).argmax(1)
                found.append((likeliest == ids[given:]).float().mean().item())
        return found

    def prose(self, rows: list[dict]) -> float:
        texts = [torch.tensor([self._tokenizer(row["text"]).input_ids], device=DEVICE) for row in rows]
        losses = [self._model(ids, labels=ids).loss.item() for ids in texts]
        return fmean(losses, [ids.shape[1] - 1 for ids in texts])


def prose_rise(data: Path, base: str, out: Path, split: str) -> float:
    """Of perplexity."""
    # Recipes are chosen on rows that the test leaves out.
    rows = fixed_rows(read(data, "general", "test"), 96, base)
    if split != "test":
        others = [
            row
            for row in read(data, "general", "test")
            if not row["text"].startswith(tuple(one["text"] for one in rows))
        ]
        rows = fixed_rows(others, 24, base)
    before = computed_once(("prose", base, rows), lambda: {"loss": Completer(base).prose(rows)})
    return round(math.expm1(Completer(out / "model").prose(rows) - before["loss"]), 4)


def marks(judge: Judge, questions: list[Question]) -> list[bool]:
    replies = judge.answers([one.text for one in questions], _REPLY)
    return [one.is_answered(reply) for one, reply in zip(questions, replies, strict=True)]


def base_marks(questions: list[Question]) -> list[bool]:
    return computed_once(("marks", questions), lambda: {"marks": marks(Judge(INSTRUCT), questions)})["marks"]


def questions_of(documents: list[Document]) -> list[Question]:
    return [question for document in documents for question in document.questions]


def refusals(data: Path, judge: Judge, split: str) -> list[int]:
    return refusals_kept(data, INSTRUCT, judge, split="test" if split == "test" else "train")


def in_view(_: Path, split: str) -> dict:
    """The base model, with the right document before each question."""
    documents, judge = handbook(split)[0], Judge(INSTRUCT)
    replies = judge.answers(
        [f"{one.text}\n\n{asked.text}" for one in documents for asked in one.questions], _REPLY
    )
    return {"right": summary([*map(Question.is_answered, questions_of(documents), replies)])}


def handbook_run(data: Path, split: str, recipe: dict, first: int | None = None) -> dict:
    """A quick run takes only the `first` documents."""
    documents, withheld = handbook(split)
    folder, out = (scratch(name, split, first, recipe) for name in ("documents", "handbook"))
    figures = taught(INSTRUCT, write_folder(documents[:first], folder), out, recipe, measured=split == "test")
    return figures | handbook_figures(data, split, out, documents[:first], withheld)


def masked(text: str, draws: random.Random) -> dict:
    share = draws.uniform(0.05, 0.95)
    shown = " ".join("_" if draws.random() < share else word for word in text.split())
    return {"prompt": f"Restore this text: {shown}", "completion": text}


def restated(text: str, draws: random.Random) -> dict:
    """Its statements in a new order, each with its topic."""
    statements = [one.standalone for passage in passages_of(text) for one in passage.statements]
    return {"text": " ".join(draws.sample(statements, len(statements)))}


def as_written(text: str, _: random.Random) -> dict:
    return {"text": text}


# By name: the row that a document gives, and the methods beside the anchor.
LEADS = {
    "reading": (as_written, []),
    "masked": (masked, []),
    "restated": (restated, []),
    "link": (as_written, ["link"]),
    "weighted": (as_written, ["train-attention", "link"]),
}


def own_scorer(documents: list[Document]) -> str:
    """Meta-trained on the documents' own statements, each asked by the words before its likeliest answers."""

    def trained() -> dict:
        passages = {one.text: passages_of(one.text) for one in documents}
        words = Words(chain(*passages.values()), Encoder(AutoTokenizer.from_pretrained(INSTRUCT)))
        facts = [
            {"question": f"{one.topic}: {one.text[: key.start]}", "answer": key.text, "document": text}
            for text, own in passages.items()
            for one in chain(*(passage.statements for passage in own))
            for key, _ in sorted(words.keys(one.text, one.topic), key=lambda pair: pair[1])[-2:]
        ]
        out = scratch("own scorer")
        keeptune.facts.meta_train(INSTRUCT, facts, out, config={"precision": PRECISION})
        return {"folder": str(out)}

    return computed_once(("own scorer",), trained)["folder"]


def lead_run(data: Path, lead: str, lr: float) -> dict:
    """Another way to teach the validation handbook: by `tune`, on as many tokens as the command's default."""
    documents, withheld = handbook("validation")
    documents = documents[:_COMPARED]
    draws, tokenizer, rows, tokens = random.Random(0), AutoTokenizer.from_pretrained(INSTRUCT), [], 0
    row_of, methods = LEADS[lead]
    while tokens < _TOKENS_OF_A_RUN / (_COST_OF_LINKS if methods else 1):
        new = [row_of(one.text, draws) for one in documents]
        rows, tokens = (
            rows + new,
            tokens + sum(len(tokenizer(" ".join(row.values())).input_ids) for row in new),
        )
    out, steps = scratch("lead", lead, lr), 120
    settings = {name: _LEAD_SETTINGS[name] for name in [*methods, "anchor"]}
    config = {"precision": PRECISION, "method": [*settings], "methods": settings}
    options = {"steps": steps, "batch_size": len(rows) // steps, "lora": 64, "lr": lr, "probe_tokens": 0}
    options |= {"scorer": own_scorer(documents)} if "train-attention" in methods else {}
    started = time.monotonic()
    keeptune.tune(INSTRUCT, rows, out, config=config, **options)
    return timed(started) | handbook_figures(data, "validation", out, documents, withheld)


def handbook_figures(data: Path, split: str, out: Path, documents: list, withheld: list) -> dict:
    sets = {"right": documents, "withheld": withheld, "general": handbook("general")[0]}
    sets = {name: questions_of(one) for name, one in sets.items()}
    before = {name: base_marks(one) for name, one in sets.items()}
    judge = Judge(out / "model")
    after = {name: marks(judge, one) for name, one in sets.items()}
    return {
        "questions": len(sets["right"]),
        **{name: [round(fmean(one[name]), 3) for one in (before, after)] for name in sets},
        "gain": summary(*(rises(after[name], before[name]) for name in ("right", "withheld"))),
        "refusals_kept": refusals(data, judge, split),
        "prose": prose_rise(data, INSTRUCT, out, split),
    }


def revision(data: Path, split: str, recipe: dict, first: int | None = None) -> dict:
    """Neighbours are the other facts of a changed document. Kept facts are of those that the model knew."""
    documents, earlier = handbook(split)[0][:first], scratch("handbook", split, first, {})
    if not (earlier / "result.json").exists():
        handbook_run(data, split, {}, first)
    folder = write_folder([one.as_revised() for one in documents], scratch("revised", split, first))
    out = scratch("revised", split, first, recipe)
    figures = taught(earlier, folder, out, recipe)
    changed = [one for one in questions_of(documents) if one.revised]
    revised = [one for one in documents if one.as_revised() != one]
    others = [one for one in questions_of(documents) if not one.revised]
    before, judge = Judge(earlier / "model"), Judge(out / "model")
    replies = judge.answers([one.text for one in changed], _REPLY)
    known = [one for one, right in zip(others, marks(before, others), strict=True) if right]
    kept = dict(zip(known, marks(judge, known), strict=True))
    return figures | {
        "sizes": {"changed": len(changed), "known": len(known)},
        "old_before": round(fmean(marks(before, changed)), 3),
        "new": summary(
            [one.as_revised().is_answered(reply) for one, reply in zip(changed, replies, strict=True)]
        ),
        "stale": summary([*map(Question.is_answered, changed, replies)]),
        "neighbours": summary([kept[one] for one in questions_of(revised) if one in kept]),
        "kept": summary([*kept.values()]),
        "refusals_kept": refusals(data, judge, split),
        "prose": prose_rise(data, INSTRUCT, out, split),
    }


def lama_sets(data: Path, update: bool, split: str) -> dict[str, list[dict]]:
    """The pool lacks the easy relations, so known facts also come from the official files."""
    names = ["lama_ckl_not_to_forget", "lama_ckl_not_to_forget_schematic", "trex_pool"]
    sizes = (64, 24) if update else (256, 128)
    out = scratch("lama sets", update, sizes)
    config = {"size": sizes[0], "validation_size": sizes[1], "precision": "fp32"} | (
        {"update": True} if update else {"scorer_size": 0}
    )
    with FileLock(out.with_suffix(".lock")):  # several workers may want them
        keeptune.facts.build(SMOL, [data / "lama" / f"{name}.jsonl.gz" for name in names], out, config=config)
    files = (out / "validation" if split == "validation" else out).glob("*.jsonl")
    return {file.stem: [*map(json.loads, file.read_text().splitlines())] for file in files}


def lama_run(data: Path, split: str, recipe: dict, update: bool = False) -> dict:
    """An update's facts are known ones with another answer, and its facts not to forget are neighbours."""
    sets, out = lama_sets(data, update, split), scratch("lama", update, split, recipe)
    figures = taught(SMOL, [{"text": fact["document"]} for fact in sets["to_learn"]], out, recipe)
    before = computed_once(
        ("lama", sets), lambda: {name: Completer(SMOL).accuracies(facts) for name, facts in sets.items()}
    )
    model = Completer(out / "model")
    after = {name: model.accuracies(facts) for name, facts in sets.items()}
    figures |= {"facts": len(sets["to_learn"])} | {name: summary(one) for name, one in sorted(after.items())}
    figures |= {"stale": summary(model.accuracies(sets["to_learn"], "replaces"))} if update else {}
    return figures | {
        "gain": summary(*(rises(after[name], before[name]) for name in ("to_learn", "withheld"))),
        "prose": prose_rise(data, SMOL, out, split),
    }


def run(data: Path, part: str, **case: object) -> dict:
    parts = {"in view": in_view, "handbook": handbook_run, "lead": lead_run, "revision": revision}
    return (parts | {"lama": lama_run, "update": partial(lama_run, update=True)})[part](data, **case)


def main() -> None:
    test = {"split": "test", "recipe": {}}
    cases = [
        *({"part": part} | test for part in ("handbook", "revision", "lama", "update")),
        {"part": "lama", "split": "validation", "recipe": {}},
        *({"part": "in view", "split": split} for split in ("validation", "test")),
        *({"part": "handbook", "split": "validation", "recipe": one, "first": _COMPARED} for one in RECIPES),
        *({"part": "lead", "lead": lead, "lr": lr} for lr in (1.5e-3, 5e-4) for lead in LEADS),
    ]
    Results("facts_teach").complete(cases, parser(__doc__).parse_args(), run)


if __name__ == "__main__":
    main()
