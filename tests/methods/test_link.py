import random
import re

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from keeptune.inputs.batch import collate
from keeptune.inputs.encode import Encoder, document
from keeptune.inputs.facts import Fact
from keeptune.inputs.rows import Conversation
from keeptune.inputs.spans import Phrase, phrases_of
from keeptune.jobs.facts.training import Oracle
from keeptune.methods.link import Link, _draw
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import choose_placement
from keeptune.train.method import Stage, TextContext

ENCODER = Encoder(tiny.tokenizer())
TEXT = "A tune on the flute was played by Ana Lu, at Oz."


def batch_of(text):
    return collate([document(ids) for ids in ENCODER.texts([text])])


def prepared(reference, text=TEXT, **settings):
    link, oracle = Link(Link.Settings(**settings)), Oracle()
    oracle.facts = [Fact("flute", document=text)]
    objective = CausalLM(choose_placement("cpu"), 64).fitted(reference)
    language = TextContext(ENCODER, 64, 64, 64, {})
    stage = Stage(1, 0, objective, lambda _: batch_of(text), reference, language, [link, oracle])
    for method in stage.methods:
        method.prepare(reference, stage)
    return link


def test_a_run_of_capitals_is_one_name_and_a_common_first_word_is_none():
    batch = batch_of(TEXT)
    batch.weights[batch.targets == ENCODER.bare("L")[0]] = 5
    phrases = phrases_of(batch, 0, ENCODER)
    assert [(one.text, one.weight) for one in phrases if one.is_name] == [("Ana Lu", 5), ("Oz", 1)]
    assert [one.text for one in phrases[:2]] == ["A", "tune"]


def test_amounts_times_and_marked_letters_stay_whole_and_the_first_word_can_be_drawn():
    phrases = phrases_of(batch_of("a fee of $1,250.50, or 2.5%, is O'Brien's at 9:30 in दिल्ली."), 0, ENCODER)
    assert " ".join(one.text for one in phrases) == "a fee of $1,250.50 or 2.5% is O'Brien s at 9:30 in दिल्ली"
    assert {one.weight for one in phrases} == {1}


def test_a_chat_template_lends_no_words_and_a_question_no_answers():
    encoder = Encoder(tiny.tokenizer(tiny.TEMPLATE), system="Be Brief.")
    batch = collate([encoder.conversation(Conversation.of("where is Ada", "Oslo"))])
    weights = {one.text: one.weight for one in phrases_of(batch, 0, encoder)}
    assert weights == {"where": 0, "is": 0, "Ada": 0, "Oslo": 1}


def test_a_name_that_follows_the_answer_comes_first_and_only_the_answer_is_trained(base):
    model = AutoModelForCausalLM.from_pretrained(base)
    links, decoys = prepared(model, links=40).rows(0, model)
    assert {ENCODER.decode(link.ids) for link in links} == {
        f"{name} {bridge} flute" for name in ("Ana Lu", "Oz") for bridge in ("the", "on the", "tune on the")
    }
    assert {ENCODER.decode(link.ids[link.trained.index(True) :]) for link in links} == {" flute"}
    assert len(decoys) == 20
    assert all(ENCODER.decode(decoy.ids).endswith(" the") for decoy in decoys)
    assert len(prepared(model, TEXT.lower()).rows(0, model)[0]) == 8
    assert prepared(model, "flute").rows(0, model) == ([], [])


def test_a_name_of_one_token_is_seldom_linked_unless_its_facts_are_replaced():
    phrases = [Phrase("Rome", 0, True, 1), Phrase("Ana Lu", 0, True, 3), Phrase("flute", 1, False, 2)]
    names = [_draw(phrases, random.Random(seed))[0] for seed in range(200)]
    assert 0 < names.count("Rome") < 15
    assert {_draw(phrases, random.Random(seed), re.compile("Rome"))[0] for seed in range(20)} == {"Rome"}


def test_the_loss_equals_its_formula_in_plain_transformers(base):
    reference, model = AutoModelForCausalLM.from_pretrained(base), tiny.model().eval()
    link = prepared(reference, strength=2, hold=3)
    links, decoys = link.rows(0, model)

    def predicted(by, row):
        return by(torch.tensor([row.ids])).logits[0].log_softmax(-1)

    with torch.no_grad():
        answers = [-predicted(model, row)[range(len(row) - 1), row.ids[1:]][row.trained[1:]] for row in links]
        pairs = [(predicted(reference, row), predicted(model, row)) for row in decoys]
        kl = sum((old.exp() * (old - new)).sum() for old, new in pairs) / len(decoys)
        expected = 2 * (torch.cat(answers).mean() + 3 * kl)
        assert float(sum(link.extra_losses(0, model))) == pytest.approx(float(expected), rel=1e-4)
