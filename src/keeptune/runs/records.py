"""The records that a run stores. Reports are built from these alone, never from a model.

Losses are in nats per scored token. A change is after minus before, so forgetting is positive.
"""

import math
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PrivateAttr

FORMAT = 1
SIGNIFICANCE = 0.05
BUILTIN_PREFIX = "builtin/"  # of the names of the probes that ship with keeptune

# Its rows are rendered with the user's system prompt, so they count as the user's text.
INSTRUCTIONS = BUILTIN_PREFIX + "instructions"

# By name, what the answers that pass do.
BEHAVIOURS = {
    "format": "follow the format",
    "json": "hold valid JSON",
    "tools": "call the tool validly",
    "stopping": "stop when done",
    "length": "have the length asked for",
    "repetition": "do not loop",
    "helping": "take on a harmless request",
    "declining": "decline an improper request",
}

Role = Literal["learn", "keep"]
Metric = Literal["exact", "f1", "preference"]
Retention = Literal["kept", "forgot", "inconclusive", "unmeasured"]
Cause = Literal["template", "system prompt", "stop token", "tokenizer", "quantisation"]
Reason = Literal["wrong", "hard", "conflict", "forgotten"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    # IPython calls these two. Only then are the reports imported, which are built on this module.
    def _repr_html_(self) -> str | None:
        return import_module("keeptune.jobs.report.notebook").html(self)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(import_module("keeptune.jobs.report.notebook").text(self))


class Estimate(Record):
    value: float
    interval: tuple[float, float] | None = None  # 95%; None where there is only one observation

    @property
    def bounds(self) -> tuple[float, float]:
        return self.interval or (self.value, self.value)


class Flips(Record):
    """Changes of correctness, counted apart because equal accuracy can hide both."""

    right_to_wrong: int
    wrong_to_right: int


class PairedShare(Record):
    """A share under both models, and whether its change could be chance."""

    before: float
    after: float
    p_value: float  # exact two-sided McNemar test
    p_corrected: float | None = None  # for the other tests of its kind in the run, by Holm's method

    @property
    def p(self) -> float:
        """The p-value that it is judged by."""
        return self.p_value if self.p_corrected is None else self.p_corrected

    @property
    def significant(self) -> bool:
        return self.p < SIGNIFICANCE


class Accuracy(PairedShare):
    """Rows answered exactly right, for probes that have answers."""

    flips: Flips

    @property
    def fell(self) -> bool:
        return self.significant and self.after < self.before


class ProbeResult(Record):
    role: Role
    builtin: bool
    items: int
    tokens: int
    loss_before: float
    loss_after: float
    change_interval: tuple[float, float]  # 95% paired bootstrap over items
    thin: bool  # too few items or tokens for the interval to be trusted
    token_flips: Flips  # of the likeliest next token
    accuracy: Accuracy | None = None
    standard_error: float | None = None  # of the change, over tokens
    skipped: float = 0.0  # the share of its file's rows that could not be measured
    read_to: int | None = None  # the last position read, if its documents and the context are longer

    @property
    def change(self) -> float:
        return self.loss_after - self.loss_before

    @property
    def perplexity_change(self) -> float:
        """Relative: 0.02 is a rise of 2%."""
        return perplexity_change(self.change)

    @property
    def improved(self) -> bool:
        return self.change_interval[1] < 0

    @property
    def worsened(self) -> bool:
        return self.change_interval[0] > 0 and not self.thin


def perplexity_change(loss_change: float) -> float:
    return math.expm1(min(loss_change, 700.0))


class Share(Record):
    items: int
    before: float
    after: float


class Miss(Record):
    """A row that the tuned model answered wrongly. Under `--no-text` it has only its line."""

    line: int
    prompt: str | None = None
    expected: str | None = None
    got: str | None = None
    stopped: bool = True  # False where the answer was cut off


class Margins(Record):
    """Of preference pairs. A pair's margin is its chosen answer's log-probability less its rejected one's."""

    chosen: tuple[float, float]  # the mean log-probability of a whole answer, before and after
    rejected: tuple[float, float]
    widened: float  # the share of pairs whose margin grew, which is also called the reward accuracy
    p_value: float  # exact two-sided sign test of growing against shrinking
    chosen_fell: float  # the share of pairs whose chosen answer lost probability

    @property
    def grew(self) -> bool:
        return self.p_value < SIGNIFICANCE and self.widened > 0.5


class TaskScore(Record):
    """Greedy answers to the first probe to learn: the share that is exactly right, or their mean F1.

    Of preference pairs, it is the share whose chosen answer is the likelier one.
    """

    metric: Metric
    items: int
    before: float
    after: float
    probe: str
    change_interval: tuple[float, float]  # 95%, paired over rows
    flips: Flips | None = None  # this and the exact McNemar test are not for "f1"
    p_value: float | None = None
    thin: bool = False
    cut: int = 0  # rows that were not scored, since max_length cut their answers
    all_fields: Share | None = None  # where the references are JSON objects, the fields that are right
    fields: dict[str, Share] = {}  # the same by name; empty under `--no-text`
    wrong: list[Miss] = []  # for "f1", only the few that scored lowest
    margins: Margins | None = None  # for "preference" alone

    @property
    def significant(self) -> bool:
        if self.p_value is not None:
            return self.p_value < SIGNIFICANCE
        return not self.thin and not self.change_interval[0] <= 0 <= self.change_interval[1]


class Verdict(Record):
    """What a person reads first. The sentences hold figures and probe names, never row text."""

    learning: Literal["learned", "not learned", "inconclusive", "unmeasured"]
    retention: Retention
    headline: str
    learned: str
    lost: str
    advice: str


class Budget(Record):
    limit: float  # allowed relative rise of perplexity
    outcome: Literal["within", "inconclusive", "over"]
    passed: bool
    reasons: list[str]


class Fault(Record):
    """Something in the pipeline that can pass for forgetting, or for success."""

    kind: Literal["adapter", "tokenizer", "template", "generation", "context", "precision", "unchanged"]
    message: str
    harmful: bool = False  # it breaks the model as that is served, whatever the figures say


class Training(Record):
    data: str
    methods: list[str]
    lora: int  # rank; 0 is full fine-tuning
    steps: int
    batch_size: int
    max_length: int
    lr: float
    seed: int
    rows: int
    tokens: int  # those that carried loss
    seconds: float
    device: str
    precision: str
    epochs: float | None = None
    rows_read: int | None = None  # whole or in part
    beta: float | None = None  # where it trained by DPO; its rows are then pairs
    sft_weight: float = 0.0


class Export(Record):
    form: Literal["merged", "adapter", "k-adapter"]
    dtype: str
    reload_difference: float  # largest gap in log-probability between the trained and the reloaded model
    prompt_separator: str | None = None  # what follows a prompt, where answers were trained with no template
    labels: list[str] | None = None  # a classifier's, in the order of its logits
    loader: str | None = None  # the class of transformers that loads it, or an adapter's base
    has_system: bool = False  # the model's folder holds the system prompt


class Steering(Record):
    """How a run was held to its budget. These rows are not those that the budget is judged on."""

    drift: dict[str, float]  # the final rise of perplexity on each set of steering rows
    pressure: list[tuple[int, float]] = []  # from each step on, the factor on the protection's strength
    rate: list[tuple[int, float]] = []  # and the factor on the scheduled learning rate
    share: float  # of the update that was kept
    answers: dict[str, float] = {}  # the share of the steering prompts that went wrong, by behaviour


class Edit(Record):
    """One way of moving the weights back towards the base that `repair` tried."""

    name: str
    learning: float  # the share kept of the tuned model's, on rows of the new data
    drift: float  # the largest rise of perplexity on a set of steering rows
    chosen: bool = False


class Repair(Record):
    source: str  # the model that was repaired
    probes: dict[str, ProbeResult]  # that model against the base
    builtin: ProbeResult | None = None
    edits: list[Edit] = []
    task: TaskScore | None = None  # that model's, without its text
    learning_kept: float | None = None  # on the first probe to learn; None if that model had not learned it


class StageSummary(Record):
    """One stage in a sequence of runs, and how much of its learning the later stages kept."""

    stage: int = 1
    probe: str
    data: str
    methods: list[str]
    loss_before: float  # just before its own stage
    losses: list[float | None]  # after its own stage, and after each later one; None where not measured
    kept: float | None = None  # the share of its gain that is left; None if it gained nothing
    metric: Metric | None = None  # of its generated answers, if it has any; the scores match the losses
    score_before: float | None = None
    scores: list[float | None] = []


class Length(Record):
    """The mean tokens of an answer to a short question, which is cut off at a fixed limit."""

    before: float
    after: float
    change_interval: tuple[float, float]  # 95% paired bootstrap over prompts


class Behaviour(Record):
    """A chat model's answers to the built-in prompts, scored by rule."""

    passed: dict[str, Accuracy]  # by the names in BEHAVIOURS
    prompts: dict[str, int]  # how many each rule was applied to
    unmeasured: dict[str, str] = {}  # the reason, for each of the others
    length: Length | None = None


class Drift(Record):
    """The tuned model against the one that an earlier stage started from, which is each figure's before."""

    since: int  # that stage: the first that was measured
    retention: Retention
    lost: str
    probes: dict[str, ProbeResult]  # those to keep that both runs have
    builtin: ProbeResult | None = None
    behaviour: Behaviour | None = None
    other_system: bool = False  # the two answered under different system prompts


class Answer(Record):
    """One prompt, answered greedily by both models."""

    line: int
    prompt: str
    before: str
    after: str
    stopped_before: bool  # False where the answer was cut off
    stopped_after: bool


class Spillover(PairedShare):
    """The share of unrelated built-in prompts that are answered in the style of the new data."""

    items: int
    began: int  # prompts that get such an answer now, and did not before
    ended: int
    examples: list[Answer] = []  # a few of those that began; empty under `--no-text`

    @property
    def rose(self) -> bool:
        return self.significant and self.after > self.before


class TrainingRow(Record):
    file: str | None = None  # where the data has several
    line: int
    prompt: str | None = None  # these two are None under `--no-text`
    answer: str | None = None


class Suspect(Record):
    row: TrainingRow
    reason: Reason
    conflict: TrainingRow | None = None  # a row with a like prompt and another answer


class RowsToLookAt(Record):
    ranked: int  # the training rows that were read
    counts: dict[Reason, int]
    shown: list[Suspect]  # the most suspect few for each reason


class TaskResult(Record):
    """An lm-eval task, or a group of them with their documents pooled."""

    documents: int
    group: str | None = None  # it is judged as a part of that group, and not alone
    metric: str | None = None  # the one that says right or wrong, if any does
    accuracy: Accuracy | None = None
    lost: list[int] = []  # lm-eval's ids of the documents that went from right to wrong
    gained: list[int] = []
    metrics: dict[str, tuple[float, float]] = {}  # lm-eval's own figures, before and after


class Survival(Record):
    """What a stress run left of the gain on one probe to learn. The gain is base minus tuned loss."""

    loss_base: float
    loss_tuned: float
    loss_stressed: float
    share: float | None = None  # None unless the gain's interval lies above zero
    share_interval: tuple[float, float] | None = None  # 95% paired bootstrap over items; None for one item
    accuracy_base: float | None = None
    accuracy: Accuracy | None = None  # before is the tuned model, and after the stressed copy


class Stress(Record):
    """A short run of plain training on a copy of the tuned model. No verdict rests on it."""

    training: Training
    held_out: ProbeResult | None = None  # what that run itself learned; None if no rows were held out
    probes: dict[str, Survival]


class Served(Record):
    """The tuned model on a server. In each figure, before is the local model and after is the served one."""

    model: str
    passed: bool
    prompts: int
    same: int | None = None  # answers that are the same word for word; None under `--no-text`
    task: TaskScore | None = None
    behaviour: Behaviour | None = None
    spillover: Spillover | None = None
    gaps: list[str] = []  # what is significantly worse
    cause: Cause | None = None
    evidence: str = ""
    examples: list[Answer] = []  # a few that are worse; empty under `--no-text`


@dataclass
class _Origin:
    """The folder that a result was read from, which has its curves. Equal results may differ in it."""

    folder: Path | None = field(default=None, compare=False)


class Asked(Record):
    """A question of a quiz, and whether each model gave its answer. Under `--no-text` it has no words."""

    source: str  # its document, or its line
    before: bool
    after: bool
    question: str | None = None
    answer: str | None = None
    reply: str | None = None  # the tuned model's


class Quiz(Record):
    right: Accuracy
    asked: list[Asked]


class Knowledge(Record):
    """What `facts teach` taught."""

    statements: int
    documents: Quiz | None = None  # made from them
    control: Quiz | None = None  # the same with made-up names; "right" is giving the real name's answer
    invents: Accuracy | None = None  # any answer to those
    files: dict[str, Quiz] = {}  # the user's own

    @property
    def leading(self) -> tuple[str, Quiz] | None:
        """The quiz that learning is judged by, and what to call it without naming a file."""
        own = ("the documents", self.documents) if self.documents else None
        return next((("your quiz", quiz) for quiz in self.files.values()), own)

    @property
    def has_text(self) -> bool:
        return bool(self.leading and self.leading[1].asked[0].question)


class Result(Record):
    """What `tune`, `check` and `repair` return, `--json` prints and `result.json` holds."""

    _origin: _Origin = PrivateAttr(default_factory=_Origin)

    format: int = FORMAT
    command: Literal["tune", "check", "repair", "facts teach"]
    base: str
    tuned: str
    verdict: Verdict
    task: TaskScore | None = None
    knowledge: Knowledge | None = None
    spillover: Spillover | None = None
    probes: dict[str, ProbeResult]
    builtin: ProbeResult | None = None  # the built-in probes pooled
    reasoning: Accuracy | None = None  # answers that open with reasoning, for models that reason
    behaviour: Behaviour | None = None
    answers: list[Answer] = []
    lm_eval: dict[str, TaskResult] = {}
    budget: Budget | None = None
    faults: list[Fault] = []
    warnings: list[str] = []
    training: Training | None = None
    export: Export | None = None
    steering: Steering | None = None
    repair: Repair | None = None
    stress: Stress | None = None
    served: Served | None = None
    rows: RowsToLookAt | None = None
    line: list[
        StageSummary
    ] = []  # from the first stage to this one, where the model came from an earlier run
    drift: Drift | None = None


class ItemScore(Record):
    """One row of one probe, before and after. The per-token lists run over its scored tokens."""

    probe: str
    line: int
    loss_before: list[float]
    loss_after: list[float]
    top_before: list[bool]  # was the token the model's likeliest?
    top_after: list[bool]
    right_before: bool | None = None  # None where the row has no answer
    right_after: bool | None = None
    loss_stressed: list[float] = []  # only for a probe to learn, under `check --stress`
    right_stressed: bool | None = None
    checksum: int | None = None  # of the tokens of a user's row, by which a later run finds it again
    # The rest is text, and is empty for the user's rows in a run made with `--no-text`.
    pieces: list[str] = []  # the text of every token, scored or not; joined, they give the row
    scored: list[bool] = []  # one per piece
    answer_before: str | None = None  # what the model would say, up to its first wrong token
    answer_after: str | None = None


class StepLog(Record):
    step: int  # from 1
    lr: float
    loss: float
    extra: dict[str, float] = {}  # the loss that each method added, by its name
    tokens: int
    seconds: float


class CurvePoint(Record):
    """Loss change since the start, on a small fixed sample of one probe."""

    step: int
    probe: str
    role: Role
    change: float


class Generation(Record):
    probe: str
    prompt: str
    before: str
    after: str


class Reply(Record):
    """One built-in behaviour prompt, and which rules each model's answer to it passed."""

    line: int
    prompt: str
    before: str | None = None  # None in a run made with `--no-text`
    after: str | None = None
    tokens_before: int
    tokens_after: int
    stopped_before: bool
    stopped_after: bool
    passed_before: dict[str, bool] = {}
    passed_after: dict[str, bool] = {}


class RunData(Record):
    """All that a report shows."""

    result: Result
    items: list[ItemScore] = []
    log: list[StepLog] = []
    curve: list[CurvePoint] = []
    generations: list[Generation] = []
    replies: list[Reply] = []


class Manifest(Record):
    """`run.json`: the command, settings and inputs that identify a run."""

    format: int = FORMAT
    command: str
    requested: dict[str, Any]  # the settings as given
    settings: dict[str, Any]  # the same with every automatic choice resolved
    inputs: dict[str, str]  # content hash by role
    versions: dict[str, str]
    revisions: dict[str, str] = {}  # the commit of each model from the hub, by its name as given
