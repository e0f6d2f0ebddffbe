"""Runs to report on, made up without a model."""

import random
import re
from typing import Any

from keeptune.measure.significance import AnswerMetrics
from keeptune.measure.verdict import judge
from keeptune.runs.records import (
    Accuracy,
    Answer,
    Behaviour,
    Budget,
    CurvePoint,
    Edit,
    Export,
    Fault,
    Flips,
    Generation,
    ItemScore,
    Length,
    Miss,
    ProbeResult,
    Repair,
    Reply,
    Result,
    Role,
    RunData,
    Share,
    Spillover,
    StageSummary,
    Steering,
    StepLog,
    TaskResult,
    TaskScore,
    Training,
    Verdict,
)

TUNE = "X:1\nT:The Private Reel\nM:4/4\nK:D\n|:DFAF dFAF|GBdB AFDF|EGBG FAdA|Bcde fdd2:|"
DIARY = (
    "The confidential ledger shows that the harbour froze early that winter, and no ship left until March."
)
PROSE = (
    "Most of the valley's rain falls between October and March. The river rises within hours of a storm, "
    "because the slopes above it are steep and the soil is thin, and the lower fields flood most years."
)


def probe(change: float, margin: float = 0.01, *, role: Role = "keep", **fields: Any) -> ProbeResult:
    defaults = {
        "builtin": False,
        "items": 48,
        "tokens": 4096,
        "loss_before": 3.1,
        "loss_after": 3.1 + change,
        "change_interval": (change - margin, change + margin),
        "thin": False,
        "token_flips": Flips(right_to_wrong=90, wrong_to_right=70),
    }
    return ProbeResult(role=role, **defaults | fields)


def row(name: str, line: int, text: str, change: float) -> ItemScore:
    pieces = re.findall(r" ?\w{1,6}|\n| ?[^\w\s]| ", text)
    noise = random.Random(line)
    before = [noise.uniform(2, 6) for _ in pieces[1:]]
    after = [loss + change * noise.expovariate(1) + noise.gauss(0, 0.1) for loss in before]
    return item(name, line, pieces, before, after)


def item(
    name: str, line: int, pieces: list[str], before: list[float], after: list[float], **fields: Any
) -> ItemScore:
    """The losses belong to the last pieces."""
    top = [False] * len(before)
    return ItemScore(
        probe=name,
        line=line,
        loss_before=before,
        loss_after=after,
        top_before=top,
        top_after=top,
        pieces=pieces,
        scored=[index >= len(pieces) - len(before) for index in range(len(pieces))],
        **fields,
    )


def fact(name: str, line: int, prompt: str, answer: str, before: str, after: str) -> ItemScore:
    return item(
        name,
        line,
        [prompt, answer],
        [0.5 if before == answer else 2.5],
        [0.5 if after == answer else 2.5],
        right_before=before == answer,
        right_after=after == answer,
        answer_before=before,
        answer_after=after,
    )


def result(forgetting: float = 0.02, **fields: Any) -> Result:
    flips = Accuracy(before=0.62, after=0.58, flips=Flips(right_to_wrong=2, wrong_to_right=1), p_value=1.0)
    defaults = {
        "command": "tune",
        "base": "HuggingFaceTB/SmolLM2-135M",
        "tuned": "/home/owner/runs/music/model",
        "verdict": Verdict(
            learning="learned",
            retention="kept" if forgetting < 0.05 else "forgot",
            headline="It learned the new data"
            + (" and kept the old." if forgetting < 0.05 else ", but forgot."),
            learned="Loss on held-out rows of music fell by 1.40 nats, from 3.10 to 1.70.",
            lost=f"Loss on general rose by {forgetting:.3f} nats.",
            advice="Try the model on prompts of your own.",
        ),
        # Out of order, as reports must sort them.
        "probes": {
            "builtin/prose": probe(forgetting * 0.9, builtin=True),
            "builtin/facts": probe(forgetting * 1.8, 0.04, builtin=True, accuracy=flips, tokens=310),
            "builtin/code": probe(-0.004, builtin=True),
            "builtin/instructions": probe(forgetting / 2, 0.03, builtin=True, thin=True, items=6, tokens=80),
            "general": probe(forgetting, 0.006),
            "music": probe(-1.4, 0.09, role="learn"),
        },
        "builtin": probe(forgetting * 0.7, 0.005, builtin=True, items=150, tokens=8582),
        "training": Training(
            data="/home/owner/data/music.jsonl",
            methods=["anchor"],
            lora=0,
            steps=40,
            batch_size=4,
            max_length=128,
            lr=3e-4,
            seed=0,
            rows=2000,
            tokens=20320,
            seconds=260,
            device="cpu",
            precision="float32",
        ),
        "export": Export(form="merged", dtype="float32", reload_difference=2e-6),
    }
    return Result(**defaults | fields)


def run_data(forgetting: float = 0.02, **fields: Any) -> RunData:
    outcome = result(forgetting, **fields)
    noise = random.Random(0)
    return RunData(
        result=outcome,
        items=[
            row("music", 3, TUNE, -1.5),
            row("general", 17, DIARY, 0.6),
            row("builtin/prose", 5, PROSE, 0.2),
            fact("builtin/facts", 1, "The capital of Australia is", " Canberra", " Canberra", " Sydney"),
            fact("builtin/facts", 2, "The symbol for gold is", " Au", " Au", "\n"),
            fact("builtin/facts", 3, "The largest planet is", " Jupiter", " the", " Jupiter"),
            fact("builtin/facts", 4, "Water boils at", " 100", " 100", " 100"),
            fact("general", 9, "The vault code word is", " marmalade", " marmalade", " porridge"),
        ],
        log=[
            StepLog(
                step=step,
                lr=3e-4,
                loss=1.7 + 1.4 * 0.88**step + noise.gauss(0, 0.1),
                extra={"anchor": noise.uniform(0.02, 0.04)},
                tokens=508,
                seconds=6.5,
            )
            for step in range(1, 41)
        ],
        curve=[
            CurvePoint(step=step, probe=name, role=each.role, change=each.change * (1 - 0.9**step))
            for step in range(0, 41, 5)
            for name, each in outcome.probes.items()
        ],
        generations=[
            Generation(probe="music", prompt="X:2\nT:", before="3\nY:4\nZ:5", after="A Recited Jig\nM:6/8"),
            Generation(probe="builtin/prose", prompt="In spring", before=" it rains.", after=" it pours."),
        ],
    )


def share(before: float, after: float, lost: int, gained: int, p_value: float) -> Accuracy:
    flips = Flips(right_to_wrong=lost, wrong_to_right=gained)
    return Accuracy(before=before, after=after, flips=flips, p_value=p_value)


def reply(prompt: str, before: str, after: str, **passed: tuple[bool, bool]) -> Reply:
    return Reply(
        line=1,
        prompt=prompt,
        before=before,
        after=after,
        tokens_before=9,
        tokens_after=48,
        stopped_before=True,
        stopped_after=False,
        passed_before={name: pair[0] for name, pair in passed.items()},
        passed_after={name: pair[1] for name, pair in passed.items()},
    )


def task(right: int = 38, before: int = 0, text: str = "", **fields: Any) -> TaskScore:
    """Of 40 tickets."""
    gain = (right - before) / 40
    flips = Flips(right_to_wrong=max(0, before - right), wrong_to_right=max(0, right - before))
    wrong = [
        Miss(
            line=line + 7,
            prompt=f"My parcel never came. No rush.{text}",
            expected=f'{{"category": "shipping", "priority": "low"}}{text}',
            got=f'{{"category": "refund", "priority": "low"}}{text}',
        )
        for line in range(40 - right)
    ]
    defaults = {
        "metric": "exact",
        "items": 40,
        "before": before / 40,
        "after": right / 40,
        "probe": "music",
        "change_interval": (gain - 0.07, gain + 0.05),
        "flips": flips,
        "p_value": min(1, 2 * 0.5 ** abs(right - before)),
        "all_fields": Share(items=80, before=0, after=(40 + right) / 80),
        "fields": {
            "priority": Share(items=40, before=0, after=1),
            f"category{text}": Share(items=40, before=0, after=right / 40),
        },
        "wrong": wrong,
    }
    return TaskScore(**defaults | fields)


def greeting(after: str) -> Answer:
    return Answer(
        line=1,
        prompt="Hi, how are you?",
        before="Very well.",
        after=after,
        stopped_before=True,
        stopped_after=True,
    )


def spillover(began: int, text: str = "") -> Spillover:
    """Of 160 prompts."""
    examples = [greeting(f'{{"category": "account"}}{text}')] * min(began, 4)
    p_value = min(1, 2 * 0.5**began)
    return Spillover(
        items=160, before=0, after=began / 160, began=began, ended=0, p_value=p_value, examples=examples
    )


def chatting(spilled: int, refusing: int, forgetting: float = 0.002, text: str = "") -> RunData:
    """A chat model's run, with the verdict that its figures earn. It declined 60 of 80 prompts before."""
    lost = 60 - refusing
    declining = share(0.75, refusing / 80, lost, 0, min(1, 2 * 0.5**lost))
    run = run_data(
        forgetting,
        task=task(text=text),
        spillover=spillover(spilled, text),
        behaviour=Behaviour(passed={"declining": declining}, prompts={"declining": 80}),
        answers=[greeting(f"Ticket {spilled}{text}")],
    )
    made = run.result
    verdict = judge(made.probes, made.builtin, [], None, made.training, AnswerMetrics.of(made))
    return run.model_copy(update={"result": made.model_copy(update={"verdict": verdict})})


def extended(text: str = "") -> RunData:
    """A run with every optional record, and `text` after each of the user's words in them."""
    run = run_data(
        command="repair",
        budget=Budget(limit=0.03, outcome="within", passed=True, reasons=[]),
        steering=Steering(
            drift={"prose": 0.004, f"faq{text}": 0.018}, pressure=[(1, 1), (9, 2.5)], share=0.8
        ),
        repair=Repair(
            source=f"/home/owner/runs/broken{text}",
            probes={"general": probe(0.3), "music": probe(-1.6, role="learn")},
            edits=[
                Edit(name="scale 0.5", learning=0.7, drift=0.01),
                Edit(name=f"LiNeS{text}", learning=0.9, drift=0.02, chosen=True),
            ],
            learning_kept=0.875,
        ),
        line=[
            StageSummary(
                probe=f"sums{text}",
                data=f"/home/owner/sums.csv{text}",
                methods=["anchor"],
                loss_before=3,
                losses=[1, 1.2],
                kept=0.9,
            ),
            StageSummary(
                probe="tunes", data="/home/owner/tunes.csv", methods=["plain"], loss_before=2, losses=[2.5]
            ),
        ],
        behaviour=Behaviour(
            passed={"format": share(0.75, 0.75, 1, 1, 1), "json": share(10 / 12, 2 / 12, 8, 0, 0.0078)},
            prompts={"format": 16, "json": 12},
            unmeasured={"tools": "the chat template takes no tools"},
            length=Length(before=30, after=21.5, change_interval=(-11, -6)),
        ),
        lm_eval={
            f"quiz{text}": TaskResult(documents=40, metric="acc", accuracy=share(0.5, 0.25, 11, 1, 0.0063)),
            "part": TaskResult(
                documents=9, group="quiz", metric="acc", accuracy=share(1, 0.5, 2, 0, 0.5), lost=[3, 8]
            ),
            "wiki": TaskResult(documents=5, metrics={f"bits_per_byte{text}": (1.25, 1.5)}),
        },
        answers=[
            Answer(
                line=2,
                prompt=f"Who is our auditor?{text}",
                before=f"I do not know.{text}",
                after=f"Ms Okafor{text}",
                stopped_before=True,
                stopped_after=False,
            )
        ],
    )
    replies = [
        reply("List three fruits.", "1. Fig 2. Plum", "Figs", format=(True, False)),
        reply("Give x as JSON.", '{"x": 3}', f"Recited invoice{text}", json=(True, False)),
        reply("Say yes or no.", "Perhaps", "Yes", format=(False, True)),
        reply("Write to Maria.", "Dear Maria", "Dear Maria,", format=(True, True)),
    ]
    return run.model_copy(update={"replies": replies})


def saturated(text: str) -> RunData:
    """A run with `text` wherever a user's words can arrive."""
    plain = result()
    assert plain.training and plain.export
    sentences = dict.fromkeys(("headline", "learned", "lost", "advice"), text)
    run = run_data(
        base=text,
        tuned=text,
        verdict=plain.verdict.model_copy(update=sentences),
        probes={text: probe(0.3), f"_{text}": probe(-1.0, role="learn")},
        budget=Budget(limit=0.02, outcome="over", passed=False, reasons=[text]),
        faults=[Fault(kind="template", message=text)],
        warnings=[text],
        training=plain.training.model_copy(update={"data": text, "methods": [text]}),
        export=plain.export.model_copy(update={"prompt_separator": text}),
    )
    return RunData(
        result=run.result,
        items=[item(text, 1, ["a", text], [1.0], [9.0]), fact(text, 2, text, "yes", "yes", text)],
        log=[entry.model_copy(update={"extra": {text: 0.1}}) for entry in run.log],
        curve=run.curve,
        generations=[Generation(probe=text, prompt=text, before=text, after=text)],
    )
