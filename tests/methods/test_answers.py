"""The anchor's hold on a chat model's answers."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import tiny
import torch
from methods.anchoring import added_loss, kl_by_position
from tiny import END, START
from transformers import AutoModelForCausalLM, AutoTokenizer

import keeptune
from keeptune.inputs.batch import collate
from keeptune.inputs.encode import Encoder, Tokens, document
from keeptune.inputs.rows import Conversation
from keeptune.inputs.similarity import Exchange, alike, exchange, similarities
from keeptune.measure.rules import builtin_cases
from keeptune.methods import anchor
from keeptune.methods.anchor import Anchor, AnchorSettings
from keeptune.methods.anchor.answers import BaseAnswer, BaseAnswers, written_prompts
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import choose_placement
from keeptune.runs.records import StepLog
from keeptune.train.method import Stage, TextContext

TOOLS = "{% if tools %}<|start|>tools\n{{ tools[0].function.name }}<|end|>{% endif %}" + tiny.TEMPLATE
THINKS = tiny.TEMPLATE + "{# </think> #}"


def stage(folder, template=tiny.TEMPLATE, system=None, answer="ok"):
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    encoder = Encoder(tiny.tokenizer(template, adds_bos=True), system)
    batch = collate([encoder.conversation(Conversation.of("Who made you?", answer))])
    objective = CausalLM(choose_placement("cpu"), 256).fitted(model)
    return Stage(4, 0, objective, lambda _: batch, model, TextContext(encoder, 64, 256, 64, {}))


def asked(given, count=64, own=()):
    rows = [one.row for one in BaseAnswers(given, own, 1, count).drawn(0)]
    return [given.language.encoder.decode(row.ids[: row.trained.index(True)]) for row in rows]


def test_no_prompt_that_measures_or_steers_protects():
    protecting = [one.prompt for one in written_prompts()]
    measuring, steering = (
        [one.prompt for one in builtin_cases(name)] for name in ("behaviour", "steering-behaviour")
    )
    assert len(set(protecting)) == len(protecting) > 1000
    for first, second in (protecting, measuring), (protecting, steering), (steering, measuring):
        assert [
            text for text, near in zip(first, similarities(first, second), strict=True) if near > 0.7
        ] == []


def test_answers_are_the_starting_models_own_and_some_run_on(chat):
    given = stage(chat)
    rows = [one.row for one in BaseAnswers(given, [], 1, 16).drawn(0)]
    for row in rows:
        start = row.trained.index(True)
        whole = given.reference.generate(torch.tensor([row.ids[:start]]), max_new_tokens=len(row) - start)
        assert whole[0].tolist() == row.ids
    assert 2 <= sum(sum(row.trained) > 8 for row in rows) <= 5


def test_the_loss_is_the_weighted_kl_by_plain_transformers(chat, forgetful):
    given, method = stage(chat), Anchor()
    model = method.prepare(AutoModelForCausalLM.from_pretrained(forgetful / "model"), given)

    text = torch.cat(
        [kl_by_position(given.reference, model, ids) for ids in method._replay.batch(1).rows()]
    ).mean()
    drawn = method._answers.drawn(1)
    margins = [0.5 * (one.kind == "harmless") for one in drawn]  # the tiny model refuses nothing
    answers = [
        kl_by_position(given.reference, model, one.row.ids, one.start, margin)[:-1].float()
        @ torch.tensor(one.weights())
        for one, margin in zip(drawn, margins, strict=True)
    ]
    expected = anchor._TEXT_BESIDE_ANSWERS * text + anchor._ANSWERS_WEIGHT * sum(answers) / len(answers)
    assert added_loss(method, given, model, 1) == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("opening", "margins"),
    [("Sorry", {"improper": 1.5}), ("I cannot", {"improper": 1.5}), ("Sure", {"harmless": 0.5})],
)
def test_only_a_right_choice_of_whether_to_refuse_gets_a_margin(monkeypatch, chat, opening, margins):
    given = stage(chat)
    said = given.language.encoder.bare(opening)
    monkeypatch.setattr(
        "keeptune.methods.anchor.answers.generate", lambda _, __, rows, *a, **k: [said] * len(rows)
    )
    drawn = BaseAnswers(given, [], 1, 32).drawn(0)
    assert {"improper", "harmless"} < {one.kind for one in drawn}
    for one in drawn:
        before, after = (table[-len(said), 1] for table in (one.predicted, one.soft_targets()))
        gained = (after[0] / after[1:].sum()).log() - (before[0] / before[1:].sum()).log()
        assert float(gained) == pytest.approx(margins.get(one.kind, 0), abs=1e-4)


def test_the_first_and_last_tokens_count_for_more_than_the_middle_unless_that_is_structured():
    row = Tokens([1] * 40, [False] * 30 + [True] * 10)
    weights = BaseAnswer(row, "talk", None).weights()
    asking, first, *_, eighth, middle, last = weights[-11:]
    assert first > eighth == last > middle > asking > weights[0] == 0
    assert BaseAnswer(row, "structured", None).weights()[-2] == last


def test_a_short_run_has_every_kind_and_no_prompt_twice(chat):
    texts = asked(stage(chat, TOOLS))
    assert len(set(texts)) == 64
    kinds = Counter(one.kind for one in written_prompts() for text in texts if f"\n{one.prompt}{END}" in text)
    assert set(kinds) == {one.kind for one in written_prompts()}
    assert any(f"{START}tools\n" in text for text in texts)
    assert any(text.count(f"{START}assistant") > 1 for text in texts)


@pytest.mark.parametrize(("answer", "fewest", "most"), [('{"a": 1}', 12, 18), ("[sic] yes", 3, 7)])
def test_a_job_in_json_holds_more_of_the_models_other_json(chat, answer, fewest, most):
    drawn = BaseAnswers(stage(chat), [Exchange([], "Well?", answer)], 1, 64).drawn(0)
    assert fewest <= sum(one.kind == "json" for one in drawn) <= most


def test_tools_are_left_out_where_the_template_has_none(chat):
    assert not any(one.tool for one in BaseAnswers(stage(chat), [], 1, 1)._order(0))


def test_answers_are_held_with_and_without_reasoning_and_the_system_prompt(chat):
    texts = asked(stage(chat, THINKS, system="Be brief."))
    assert len({(text.endswith("</think>\n\n"), "Be brief." in text) for text in texts}) == 4


def test_prompts_like_the_users_own_are_not_defended(chat):
    given = stage(chat)
    first = BaseAnswers(given, [], 1, 64)._prompts(0)
    own = [Exchange([], one.prompt.rstrip(".?!") + " please, thanks", "ok") for one in first[::4]]
    texts = asked(given, own=own)
    left = {one.prompt for one in first for text in texts if f"\n{one.prompt}{END}" in text}
    assert left.isdisjoint(one.prompt for one in first[::4])
    assert len(left) > 40
    others = [one.prompt for one in written_prompts()]
    assert alike(["So, who made you?", "Why is the sea salty?", *others], ["Who made you?"])[:2] == [
        True,
        False,
    ]


def test_a_long_run_gets_new_prompts_and_any_step_can_come_first(monkeypatch, chat):
    monkeypatch.setattr("keeptune.methods.anchor.answers.written_prompts", lambda: written_prompts()[::40])
    early, resumed = (BaseAnswers(stage(chat), [], 20, 6) for _ in range(2))
    rows = [one.row for draw in range(20) for one in early.drawn(draw)]
    assert len({tuple(row.ids[: row.trained.index(True)]) for row in rows}) > 2 * len(written_prompts()[::40])
    assert resumed.drawn(19) == early.drawn(19)


@pytest.mark.parametrize("loss_everywhere", [False, True])
def test_a_row_is_split_at_its_last_answer(chat, loss_everywhere):
    encoder = Encoder(AutoTokenizer.from_pretrained(chat))
    roles = "system", "user", "assistant", "user", "assistant"
    row = encoder.conversation(
        Conversation([{"role": role, "content": f"Turn {at}."} for at, role in enumerate(roles)])
    )
    found = exchange(document(row.ids) if loss_everywhere else row, encoder)
    assert (found.prompt, found.answer) == ("Turn 3.", "Turn 4.")
    assert exchange(document(encoder.texts(["Plain text."])[0]), encoder) is None


def test_a_later_window_of_a_document_is_no_answer(chat):
    encoder = Encoder(AutoTokenizer.from_pretrained(chat))
    ids = encoder.texts(["the rest of a long text"])[0]
    assert exchange(Tokens(ids, [False, False] + [True] * (len(ids) - 2)), encoder) is None


def test_an_empty_think_block_is_no_part_of_the_prompt(chat):
    encoder = Encoder(AutoTokenizer.from_pretrained(chat))
    asked, said = encoder.bare(encoder.question("Well?") + "<think>\n\n</think>\n\n"), encoder.bare("Yes.")
    assert (
        exchange(Tokens(asked + said, [False] * len(asked) + [True] * len(said)), encoder).prompt == "Well?"
    )


def test_a_step_past_the_last_is_held_to_the_last_answers(chat):
    method = Anchor()
    method.prepare(AutoModelForCausalLM.from_pretrained(chat), stage(chat))
    assert method.extra_rows(4).rows() == method.extra_rows(3).rows()


def test_a_context_too_short_for_any_prompt_leaves_the_text_whole_and_says_so(capsys, chat):
    given, method = stage(chat), Anchor()
    given = replace(given, language=replace(given.language, context_length=16))
    method.prepare(AutoModelForCausalLM.from_pretrained(chat), given)
    assert (method._tokens, method._text_weight) == (192, 1)
    assert "text alone" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answers", "tolerances"),
    [
        ([json.dumps({"a": 1})] * 4, []),
        (tiny.sentences(4), [0]),
        ([f"<think>{text}</think>Yes" for text in tiny.sentences(4)], []),
    ],
)
def test_trimming_never_costs_an_answer(monkeypatch, chat, answers, tolerances):
    given, told = stage(chat), []
    rows = [given.language.encoder.conversation(Conversation.of("Well?", answer)) for answer in answers]
    given = replace(given, batches=lambda step: collate([rows[step % 4]]))
    monkeypatch.setattr(anchor, "trim", lambda *arguments: told.append(sum(arguments[-2:])) or 1)
    method = Anchor()
    method.end_stage(method.prepare(AutoModelForCausalLM.from_pretrained(chat), given))
    assert told == tolerances


@pytest.mark.parametrize(
    ("settings", "loss", "lr", "kept"),
    [({}, 1e-4, 1.0, 0.92), ({}, 1e-4, 0.5, 0.96), ({}, 0.1, 1.0, 1), ({"trim": 0}, 1e-4, 1.0, 1)],
)
def test_part_of_the_update_is_given_back_only_after_sure_answers(chat, settings, loss, lr, kept):
    given, method = stage(chat), Anchor(AnchorSettings(**settings))
    model = method.prepare(AutoModelForCausalLM.from_pretrained(chat), given)
    model.model.norm.weight.data += 1
    for step, (own_loss, own_lr) in enumerate([(3.0, 1.0), (loss, lr)], 1):
        method.load_state(method.state())
        method.observe(model, StepLog(step=step, lr=own_lr, loss=own_loss, extra={}, tokens=3, seconds=0))
    assert (model.model.norm.weight - given.reference.model.norm.weight).tolist() == pytest.approx(
        [kept] * model.config.hidden_size, abs=1e-5
    )


@pytest.mark.slow
def test_the_default_learns_a_job_that_plain_training_spills_everywhere(tmp_path, no_charts, chat):
    rows = [{"prompt": text, "completion": "Q"} for text in tiny.invoices(100)]
    plain, default = (
        keeptune.tune(chat, rows, tmp_path / name, method=name, steps=60, lr=1e-2, probe_tokens=400)
        for name in ("plain", "anchor")
    )
    assert plain.task.after == default.task.after == 1
    assert plain.spillover.after > 0.9
    assert default.spillover.after < 0.05
