"""The anchor's targets on the rows of earlier stages, against plain transformers."""

import re
from dataclasses import replace

import pytest
import tiny
import torch

from keeptune.inputs.encode import Encoder, document
from keeptune.inputs.rows import Conversation
from keeptune.methods.anchor.earlier import EarlierAnswers
from keeptune.models.losses import TOP_TOKENS
from keeptune.train.gradients import extra_row_losses
from keeptune.train.method import Teacher

ENCODER = Encoder(tiny.tokenizer(tiny.TEMPLATE, adds_bos=True))


def rows_answering(answers):
    return [ENCODER.conversation(Conversation.of(f"Row {at}?", one)) for at, one in enumerate(answers)]


@pytest.fixture
def held(language_model, chat):
    def make(stages, tokens):
        model, stage = language_model(folder=chat)
        stage = replace(stage, language=replace(stage.language, encoder=ENCODER, earlier_rows=stages))
        return model, stage, EarlierAnswers(stage, stage.steps, tokens)

    return make


def answer_loss(reference, model, row, taught):
    """The mean KL from a mix of the reference and the row, over the former's top tokens and the rest."""
    ids, trained = torch.tensor(row.ids), torch.tensor(row.trained[1:])
    old, new = (one(ids[None]).logits[0, :-1][trained].double().softmax(-1) for one in (reference, model))
    order = old.argsort(-1, descending=True)
    wanted = (1 - taught) * old + taught * torch.eye(old.shape[1])[ids[1:][trained]]
    wanted, new = (
        one.gather(1, order).split([TOP_TOKENS, len(order.T) - TOP_TOKENS], 1) for one in (wanted, new)
    )
    wanted, new = (torch.cat([top, rest.sum(1, True)], 1) for top, rest in (wanted, new))
    return (wanted * (wanted / new).log()).sum(-1).mean().item()


@pytest.mark.parametrize(
    ("answers", "taught"),
    [(["Yes", "No~"] * 2, 0.5), ([f"{text} That is all there is." for text in tiny.sentences(4)], 0.0)],
    ids=["labels", "free text"],
)
def test_only_an_exact_answer_joins_the_starting_model_in_the_target(held, displace, answers, taught):
    model, stage, earlier = held([rows_answering(answers)], tokens=100)
    (batch,) = earlier.batches(1)
    displace(model)
    wanted = [answer_loss(stage.reference, model, row, taught) for row in batch.examples()]
    found = sum(loss.item() for loss in extra_row_losses(stage.objective, model, batch))
    assert len(wanted) > 1 and found == pytest.approx(sum(wanted) / len(wanted), rel=1e-3)


def test_jobs_take_turns_through_all_their_rows_and_leave_documents_to_the_text_replay(held):
    first, second, text = rows_answering("ABCD"), rows_answering("EFGH"), document(ENCODER.bare("Some text."))
    _, stage, earlier = held([first, [*second, text]], tokens=1)
    drawn = [row for turn in range(stage.steps) for row in earlier.batches(turn)[0].rows()]
    assert sorted(drawn[::2]) == sorted(row.ids for row in first)
    assert sorted(drawn[1::2]) == sorted(row.ids for row in second)
    assert earlier.rest().language.earlier_rows == [[text]]


@pytest.mark.parametrize(("documents", "left", "shares"), [(0, 0, 1), (3, 0, 2), (4, 4, 1)])
def test_only_documents_that_the_original_never_saw_are_replayed_with_the_answers(
    held, documents, left, shares
):
    texts = [document(ENCODER.bare(text)) for text in tiny.sentences(documents)]
    _, stage, _ = held([[*rows_answering("ABCD"), *texts]], tokens=10)
    earlier = EarlierAnswers(replace(stage, original=Teacher(stage.reference, "digest")), stage.steps, 10)
    assert (sum(map(len, earlier.documents)), earlier.tokens) == (left, 10 * shares)


@pytest.mark.parametrize("outdated", ["QQ", "QQ|ZZ"])
def test_a_jobs_documents_stay_away_from_the_original_when_its_answers_are_outdated(held, outdated):
    texts = [document(ENCODER.bare(text)) for text in tiny.sentences(3)]
    _, stage, _ = held([[*rows_answering(["QQ", "QQ", "ZZ", "ZZ"]), *texts]], tokens=10)
    language = replace(stage.language, outdated=re.compile(outdated))
    stage = replace(stage, language=language, original=Teacher(stage.reference, "digest"))
    earlier = EarlierAnswers(stage, stage.steps, 1000)
    assert not earlier.documents
    assert all(text in earlier.first() for text in texts)
