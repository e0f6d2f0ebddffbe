"""Choices that share one reading of their question, against each choice read alone by plain transformers."""

import random

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional

from keeptune.inputs.encode import Tokens
from keeptune.measure.probes import Item, Probe
from keeptune.measure.scoring import score
from keeptune.models.adapters import trainable
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import choose_placement

PLAIN = CausalLM(choose_placement("cpu"), 96)


def asked(question, answer):
    return Tokens(question + answer, [False] * len(question) + [True] * len(answer))


def question(draws, length, gold):
    """Few tokens make up the answers, so some begin alike."""
    stem = draws.choices(range(5, 200), k=length)
    choices = [asked(stem, draws.choices(range(5, 8), k=draws.randint(1, 5))) for _ in range(3)]
    return Item(1, [choices[gold]], True, choices, gold)


def mixed_probe():
    draws = random.Random(0)
    items = [question(draws, length, length % 3) for length in range(1, 25)]
    differing = [asked([9, 10, 11, last], [30]) for last in (12, 13)]
    items[5:5] = [Item(1, [asked([9, 10], [11, 12])], True), Item(1, differing[1:], True, differing, 1)]
    return Probe("quiz", "keep", items)


@torch.no_grad()
def alone(model, row):
    ids, wanted = torch.tensor(row.ids), torch.tensor(row.trained[1:])
    logits = model(input_ids=ids[None]).logits[0, :-1][wanted]
    return functional.cross_entropy(logits, ids[1:][wanted], reduction="none"), logits.argmax(-1).tolist()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "eager", "lora", "sliding window"])
def test_scores_equal_those_of_each_choice_alone(kind):
    large = {"initializer_range": 0.2}  # so that a token seen by mistake shows
    if kind == "sliding window":
        model = tiny.model("mistral", sliding_window=20, num_key_value_heads=1, **large)
    else:
        model = tiny.model("gpt2" if kind == "gpt2" else "llama", **large)
    if kind == "eager":
        model.set_attn_implementation("eager")
    objective, probe, done, read = PLAIN.fitted(model), mixed_probe(), [], []
    model = trainable(model, 4 * (kind == "lora"), 0).eval()
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel())):
        scores = score(model, objective, [probe], done.append)["quiz"]
    for item, got in zip(probe.items, scores, strict=True):
        expected = [alone(model, row) for row in item.sequences]
        torch.testing.assert_close(torch.tensor(got.losses), expected[item.gold][0], atol=1e-4, rtol=0)
        assert got.likeliest == expected[item.gold][1]
        totals = [float(losses.sum()) for losses, _ in expected]
        assert totals[got.chosen or 0] == pytest.approx(min(totals), abs=1e-4)
    assert sum(done) == probe.cost
    assert sum(read) < (0.7 if kind != "sliding window" else 1.01) * probe.cost


def test_the_first_of_two_equal_choices_is_chosen():
    model, items = tiny.model(initializer_range=0.2), []
    for length in range(2, 40):
        copies = [asked(list(range(5, 5 + length)), [length + 9, 7, 8])] * 3
        items.append(Item(1, copies[:1], True, copies))
    scores = score(model, PLAIN.fitted(model), [Probe("quiz", "keep", items)])["quiz"]
    assert {one.chosen for one in scores} == {0}


def test_an_activated_lora_wakes_in_every_row():
    config = LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[200], init_lora_weights=False)
    model = get_peft_model(tiny.model(initializer_range=0.2), config).eval()
    rows = [asked([first, 200, 9], [10, 11]) for first in (5, 6, 7)]
    scores = score(model, PLAIN.fitted(model), [Probe("rows", "keep", [Item(1, [row]) for row in rows])])
    for row, got in zip(rows, scores["rows"], strict=True):
        torch.testing.assert_close(torch.tensor(got.losses), alone(model, row)[0], atol=1e-4, rtol=0)
