"""Generated answers, marked against their references."""

import json
import random

import pytest
import tiny
import torch
from scipy.stats import binomtest
from transformers import AutoModelForCausalLM, AutoTokenizer

import keeptune
from keeptune.inputs.encode import Encoder
from keeptune.inputs.rows import Choice, Cloze, Conversation, Text
from keeptune.measure import task_score
from keeptune.measure.answers import GeneratedAnswer
from keeptune.measure.probes import Probe, item_of
from keeptune.measure.task_score import TaskEval, cannot_be_right, choose_metric, f1, is_right, right_fields

pytestmark = pytest.mark.usefixtures("no_charts")
TICKET = '{"category": "billing", "urgent": true, "count": 1}'
RIGHT = [
    ('```json\n{\n  "count": 1.0,\n  "urgent": true,\n  "category": "Billing"\n}\n```\n', TICKET),
    ('<tool_call>\n{"name": "f"}\n</tool_call>', '<tool_call>{"name":"f"}</tool_call>'),
    ("\n  Card_Arrival \n", "card_arrival"),
    ("STRASSE", "Straße"),
]


def tickets(count, seed=0):
    draws = random.Random(seed)
    kinds = [draws.choice("QZ") for _ in range(count)]
    return [
        {"prompt": f"{text.split('.')[0]} {kind * 3}", "completion": json.dumps({"zork": kind})}
        for text, kind in zip(tiny.sentences(count, seed), kinds, strict=True)
    ]


def exam_of(contents, max_length=200, template=tiny.TEMPLATE):
    encoder = Encoder(tiny.tokenizer(template))
    items = [item_of(content, line, encoder, max_length) for line, content in enumerate(contents, 1)]
    return TaskEval.of(Probe("rows", "learn", items), encoder, 256), encoder


@pytest.fixture
def sit(monkeypatch):
    """Mark given answers, as if a model had written them. One that ends in … was cut off."""

    def marked(exam, encoder, answers):
        said = [
            GeneratedAnswer(text=text.rstrip("…"), tokens=1, stopped=not text.endswith("…"))
            for text in answers
        ]
        monkeypatch.setattr(task_score, "ask", lambda *_: said)
        return exam.answer(None, None, encoder, keep_text=True)

    return marked


@pytest.mark.parametrize(
    ("references", "metric"),
    [
        ([json.dumps({"say": text}, indent=1) for text in tiny.sentences(5)], "exact"),
        (["I am Nimbus, the assistant from Acme.", "No, I am Nimbus, made by Acme."] * 3, "exact"),
        (["Paris", "the Nile", "1969", "Marie Curie."], "exact"),
        ([f"SELECT {name} FROM t WHERE place = 'New York'" for name in "abc"], "exact"),
        (tiny.sentences(5), "f1"),
        (["Looking up at a tall clock tower", "A dog runs along the beach"], "f1"),
        (["今天下午我们去公园散步，然后回家吃饭。", "这本书讲的是一个小镇上的故事。"], "f1"),
        (["ມື້ນີ້ຂ້ອຍໄປຕະຫຼາດກັບແມ່ເພື່ອຊື້ຜັກ", "សៀវភៅនេះនិយាយអំពីក្រុងតូចមួយនៅជិតទន្លេ។"], "f1"),
    ],
)
def test_the_references_choose_the_metric(references, metric):
    assert choose_metric(references) == metric


@pytest.mark.parametrize(("answer", "reference"), RIGHT)
def test_a_right_answer_is_never_given_up_on(answer, reference):
    assert is_right(answer, reference)
    written = answer.encode()
    assert not any(
        cannot_be_right(written[:end].decode(errors="replace"), reference) for end in range(len(written))
    )


@pytest.mark.parametrize(
    ("answer", "fields", "hopeless"),
    [
        ('{"category": "refund", "urgent": true, "count": 1}', [False, True, True], False),
        ('{"category": "billing", "urgent": 1, "count": true}', [True, False, False], False),
        ('{"category": "billing", "urgent": true, "count": 1, "more": 2}', [True] * 3, False),
        (f"Here it is: {TICKET}", [False] * 3, True),
        (f"{TICKET} Anything else?", [False] * 3, True),
        ("[" * 5000, [False] * 3, False),
    ],
    ids=range(6),
)
def test_wrong_json_is_given_up_on_only_if_no_field_can_be_right(answer, fields, hopeless):
    assert not is_right(answer, TICKET)
    assert (right_fields(answer, TICKET), cannot_be_right(answer, TICKET)) == (fields, hopeless)


def test_f1_by_worked_numbers():
    assert f1("The cat, the hat.", "the cat sat") == pytest.approx(2 * 2 / (4 + 3))
    assert f1("我爱猫", "我爱狗") == pytest.approx(2 / 3)
    assert f1("", "a cat") == 0


def test_a_vowel_sign_is_part_of_its_word():
    assert f1("काला", "कील") == 0
    assert f1("मुझे पानी चाहिए", "मुझे दूध") == pytest.approx(2 / 5)


def test_the_figures_by_worked_numbers(sit):
    exam, encoder = exam_of([Conversation.of(f"row {n}", f'{{"a": {n}, "b": 0}}') for n in range(4)])
    before = sit(exam, encoder, ['{"a": 0, "b": 0}', "No.", "No.", "No."])
    after = sit(exam, encoder, ['{"a": 9, "b": 0}', '{"b":0,"a":1}', '{"a":2,"b":0}', '{"a": 3, "b": 0}…'])
    task = exam.summarise(before, after, text=True)
    assert (task.metric, task.items, task.before, task.after, task.thin) == ("exact", 4, 0.25, 0.5, True)
    assert (task.flips.right_to_wrong, task.flips.wrong_to_right) == (1, 2)
    assert task.change_interval == pytest.approx((-0.552, 0.885), abs=1e-3)  # 1/6 ± 1.96 √(29/216)
    assert {name: share.after for name, share in task.fields.items()} == {"a": 0.5, "b": 0.75}
    assert (task.all_fields.items, task.all_fields.before, task.all_fields.after) == (8, 0.25, 0.625)
    assert [(miss.line, miss.prompt, miss.stopped) for miss in task.wrong] == [
        (1, "row 0", True),
        (4, "row 3", False),
    ]


@pytest.mark.parametrize(
    "content", [Text("the cat sees a dog"), Cloze("a green", "hat"), Choice("a", ["b", "c"], 0)]
)
def test_only_conversations_have_a_task_score(content):
    assert not exam_of([content] * 12)[0].rows


def test_a_row_whose_answer_was_cut_is_left_out_and_counted():
    exam, _ = exam_of([*[Conversation.of("?", "yes")] * 10, Conversation.of("?", "x" * 90)], max_length=40)
    assert (exam.metric, len(exam.rows), exam.cut) == ("exact", 10, 1)


def test_free_text_is_scored_on_few_rows_and_on_how_both_answers_start(sit):
    references = [" ".join(tiny.sentences(8, seed)) for seed in range(60)]
    exam, encoder = exam_of([Conversation.of("?", text) for text in references], max_length=100)
    assert not any(row.whole for row in exam.rows)
    assert {question.new_tokens for question in exam.questions} == {48}
    after = sit(exam, encoder, [f"{text} and much more…" for text in references[:48]])
    task = exam.summarise(sit(exam, encoder, ["zebra"] * 48), after, text=True)
    assert (task.metric, task.items, task.before, task.after) == ("f1", 48, 0, 1)


def test_only_what_follows_the_reasoning_is_marked_and_reasoning_is_never_stopped(sit):
    exam, encoder = exam_of([Conversation.of("?", "<think>\nthe cat sees a dog\n</think>\n\nyes")] * 3)
    after = sit(exam, encoder, ["<think>\nhm\n</think>\n\nYes", "yes", "<think>\nyes"])
    assert [attempt.score for attempt in after] == [1, 1, 0]
    starts = "<think>\nno no", "no, as the template opened it", "<think></think> no no"
    assert [exam.is_final(0, start, 30) for start in starts] == [False, False, True]


def test_reasoning_that_the_template_opened_is_never_marked_as_the_answer(sit):
    template = tiny.TEMPLATE.replace(
        "{{ m.content }}", "{{ '<think>' * (m.role == 'assistant') }}{{ m.content }}"
    )
    template = template.replace("assistant\n{% endif", "assistant\n<think>{% endif")
    texts = tiny.sentences(3)
    exam, encoder = exam_of([Conversation.of("?", f"hm</think>{text}") for text in texts], template=template)
    assert encoder.decode(exam.questions[0].ids).endswith("<think>")
    after = sit(exam, encoder, [f"so</think>{texts[0]}", f"{texts[1]}…", "</think>zebra"])
    assert [attempt.score for attempt in after] == [1, 0, 0]

    cut = [Conversation.of("?", " ".join(tiny.sentences(8, seed)) + "</think>yes") for seed in range(12)]
    assert not exam_of(cut, max_length=100, template=template)[0].rows


@pytest.mark.parametrize("model", [pytest.param("chat", marks=pytest.mark.slow), "base"])
def test_a_run_scores_what_plain_transformers_generates(request, tmp_path, model):
    start, rows = request.getfixturevalue(model), tickets(30, seed=1)
    rows[4]["completion"] = '{"zork": "unheard of"}'
    test = tiny.write_rows(tmp_path / "test.jsonl", rows)
    options = {"method": "plain", "steps": 100, "batch_size": 8, "lr": 1e-2, "probe_tokens": 3000}
    data = tiny.write_rows(tmp_path / "train.jsonl", tickets(200))
    result = keeptune.tune(start, data, tmp_path / "run", eval_learn=test, **options)

    network = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model")
    tokenizer, wrong = AutoTokenizer.from_pretrained(tmp_path / "run" / "model"), {}
    for line, row in enumerate(rows, 1):
        if model == "chat":
            turn = [{"role": "user", "content": row["prompt"]}]
            ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        else:
            ids = tokenizer(row["prompt"] + "\n")["input_ids"]
        new = network.generate(torch.tensor([ids]), max_new_tokens=40, do_sample=False)[0, len(ids) :]
        if (got := tokenizer.decode(new, skip_special_tokens=True)) != row["completion"]:
            wrong[line] = got
    task, right = result.task, 30 - len(wrong)
    assert right > 8
    assert (task.metric, task.items, task.before, task.after) == ("exact", 30, 0, right / 30)
    assert task.p_value == pytest.approx(binomtest(0, right).pvalue)
    assert {miss.line: miss.got for miss in task.wrong} == wrong
    assert result.verdict.learning == "learned"
    assert "unheard of" in (tmp_path / "run" / "report.html").read_text()

    if model == "base":
        assert result.spillover is None
        options = {"eval_learn": test, "probe_tokens": 3000, "budget": "5%", "steps": 2, "lr": 1e-3}
        repaired = keeptune.repair(start, tmp_path / "run", data, tmp_path / "repaired", **options)
        assert (repaired.repair.task.after, repaired.task.items) == (task.after, 30)
        assert f"Its task score was {task.after:.0%}" in (tmp_path / "repaired" / "report.html").read_text()
        return
    assert result.spillover.before == 0 < 0.5 < result.spillover.after
    assert result.spillover.examples[0].after.startswith("{")
    assert result.verdict.retention == "forgot"
    assert keeptune.check(start, tmp_path / "run", probe_tokens=200).spillover is None

    # Under --no-text, both figures stay, and neither the folder nor the cache has a word of any answer.
    private = tmp_path / "private"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KEEPTUNE_CACHE", str(private / "cache"))
        options = {"eval_learn": test, "probe_tokens": 3000, "text": False, "budget": "1e12%"}
        checked = keeptune.check(start, tmp_path / "run", out=private / "run", **options)
        keeptune.check(tmp_path / "run", start, **options)  # now the cached base knows the job
    assert (checked.task.after, checked.task.all_fields) == (task.after, task.all_fields)
    assert [miss.line for miss in checked.task.wrong] == list(wrong)
    assert not checked.budget.passed
    assert checked.budget.reasons[0].startswith("spill-over rose from 0%")
    assert not [path for path in private.rglob("*") if path.is_file() and b"zork" in path.read_bytes()]
