import random

import pytest
import tiny
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

import keeptune
from keeptune import InputError
from keeptune.inputs.encode import find_label, joined_labels
from keeptune.methods import method_names
from keeptune.models.source import relabel

pytestmark = pytest.mark.usefixtures("no_charts")
TOPICS = {
    "billing": ["invoice", "refund", "charge", "price"],
    "shipping": ["parcel", "courier", "late", "address"],
    "account": ["login", "password", "email", "profile"],
}
FILLER = ["my", "the", "is", "please", "help", "about", "with", "today"]
RUN = {"steps": 50, "batch_size": 8, "lr": 8e-3}


def rows(labels, count, seed=0):
    draws = random.Random(seed)
    return [
        {
            "text": " ".join(draws.sample(draws.sample(TOPICS[label], 2) + draws.sample(FILLER, 4), 6)),
            "label": label,
        }
        for label in (labels * count)[:count]
    ]


def word_tokenizer():
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        *FILLER,
        *(word for topic in TOPICS.values() for word in topic),
    ]
    rules = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    rules.pre_tokenizer = pre_tokenizers.Whitespace()
    rules.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=rules, model_input_names=names, **special)


def network(family="bert", labels=("billing", "shipping"), **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings = {
        "vocab_size": 400,
        "max_position_embeddings": 64,
        "id2label": dict(enumerate(labels)),
    } | settings
    return AutoModelForSequenceClassification.from_config(
        AutoConfig.for_model(family, **sizes | settings)
    ).eval()


def by_transformers(folder, given):
    """Mean loss and accuracy, a row at a time."""
    model, encoder = (
        AutoModelForSequenceClassification.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    with torch.no_grad():
        logits = torch.cat(
            [model(**encoder(row["text"], row.get("text_pair"), return_tensors="pt")).logits for row in given]
        )
    index = {name: index for index, name in model.config.id2label.items()}
    labels = torch.tensor([index[row["label"]] for row in given])
    return torch.nn.functional.cross_entropy(logits, labels).item(), (
        logits.argmax(1) == labels
    ).float().mean().item()


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    model, encoder = network(initializer_range=0.15), word_tokenizer()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for step in range(40):
        batch = rows(["billing", "shipping"], 16, step + 100)
        inputs = encoder([row["text"] for row in batch], return_tensors="pt")
        model(**inputs, labels=torch.arange(16) % 2).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return tiny.save(tmp_path_factory.mktemp("classifier"), model, encoder)


OLD, NEW = rows(["billing", "shipping"], 40, seed=1), rows(["account", "billing"], 200)


def test_labels_match_by_name():
    assert joined_labels(["NEGATIVE", "POSITIVE"], ["positive", "neutral"]) == [
        "NEGATIVE",
        "POSITIVE",
        "neutral",
    ]
    assert [find_label(name, ["LABEL_0", "LABEL_1"]) for name in ("1", "LABEL_0", "2")] == [1, 0, None]
    assert [find_label(name, ["us", "US"]) for name in ("US", "Us")] == [1, None]


@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
def test_new_labels_leave_the_old_logits_and_answers_unchanged(family):
    model, ids = network(family, pad_token_id=0), torch.randint(1, 20, (5, 7))
    before = model(ids).logits
    relabel(model, ["account", "shipping", "billing"])
    after = model(ids).logits
    assert torch.allclose(after[:, [2, 1]], before, atol=1e-6)
    assert (after.argmax(1) != 0).all()


@pytest.mark.parametrize("lora", [0, 4])
def test_tuning_adds_a_label_and_measures_as_transformers_does(tmp_path, classifier, lora):
    test = rows(["account", "billing"], 30, seed=2)
    options = RUN | {"lora": lora, "config": tiny.SMALL_ANCHOR}
    result = keeptune.tune(classifier, NEW, tmp_path, eval_learn=test, eval_keep=OLD, **options)
    assert list(AutoConfig.from_pretrained(tmp_path / "model").id2label.values()) == [
        "billing",
        "shipping",
        "account",
    ]
    for name, given in ("learn", test), ("keep", OLD):
        probe = result.probes[name]
        assert (probe.loss_after, probe.accuracy.after) == pytest.approx(
            by_transformers(tmp_path / "model", given), abs=1e-4
        )
    assert result.probes["learn"].loss_after < 0.5 * result.probes["learn"].loss_before
    assert "text-classification" in (tmp_path / "model" / "README.md").read_text()


@pytest.mark.parametrize("lora", [0, 4])
def test_a_new_label_is_learned_at_a_rate_that_suits_pretrained_weights(
    tmp_path, monkeypatch, classifier, lora
):
    def run(out):
        options = RUN | {"lr": 1e-4, "steps": 25, "method": "plain", "lora": lora}
        return keeptune.tune(classifier, rows(["account"], 300), tmp_path / out, eval_keep=OLD, **options)

    assert run("faster").probes["held-out"].accuracy.after > 0.9
    monkeypatch.setattr("keeptune.jobs.tune.learning_rate.NewLabels.after_step", lambda *_: None)
    slow = run("even")
    assert slow.probes["held-out"].change_interval[1] < 0
    assert (slow.verdict.learning, "from 0% to 0%" in slow.verdict.learned) == ("not learned", True)


def test_old_text_with_no_labels_protects_a_label_that_the_new_data_lacks(tmp_path, classifier):
    old = tiny.write_rows(
        tmp_path / "old.jsonl", [row["text"] for row in rows(["billing", "shipping"], 80, seed=9)]
    )
    plain = keeptune.tune(classifier, NEW, tmp_path / "a", method="plain", eval_keep=OLD, **RUN)
    held = keeptune.tune(classifier, NEW, tmp_path / "b", anchor_data=old, eval_keep=OLD, **RUN)
    assert plain.probes["keep"].accuracy.flips.right_to_wrong >= 10
    assert held.probes["keep"].accuracy.flips.right_to_wrong <= 2
    assert held.probes["held-out"].accuracy.after > 0.9
    unaided = keeptune.tune(classifier, NEW, tmp_path / "d", eval_keep=OLD, **RUN)
    assert unaided.probes["keep"].change < 0.5 * plain.probes["keep"].change
    checked = keeptune.check(classifier, tmp_path / "a", eval_keep=OLD, budget="2%", out=tmp_path / "c")
    assert checked.probes["keep"].accuracy == plain.probes["keep"].accuracy
    assert not checked.budget.passed
    assert "shipping" in (tmp_path / "c" / "report.html").read_text()


def test_check_is_not_misled_by_another_order_of_labels(tmp_path, classifier):
    model = AutoModelForSequenceClassification.from_pretrained(classifier)
    model.classifier.weight.data, model.classifier.bias.data = (
        one.flip(0) for one in model.classifier.parameters()
    )
    model.config.id2label = {0: "shipping", 1: "billing"}
    probe = keeptune.check(classifier, tiny.save(tmp_path, model, word_tokenizer()), eval_keep=OLD).probes[
        "keep"
    ]
    assert (probe.change, probe.accuracy.after) == (pytest.approx(0, abs=1e-6), 1)


@pytest.mark.parametrize(("family", "pad"), [("bert", 0), ("llama", 0), ("llama", None)])
def test_pairs_and_padding_score_as_single_rows_do(tmp_path, family, pad):
    encoder = word_tokenizer() if family == "bert" else tiny.tokenizer()
    folder = tiny.save(tmp_path, network(family, pad_token_id=pad, initializer_range=0.3), encoder)
    pairs = [row | {"text_pair": " ".join(FILLER[: 1 + index % 5])} for index, row in enumerate(OLD)]
    probe = keeptune.check(folder, folder, eval_keep=pairs).probes["keep"]
    assert probe.loss_before == pytest.approx(by_transformers(folder, pairs)[0], abs=1e-4)


@pytest.mark.parametrize("method", method_names())
def test_every_method_trains_a_classifier_or_says_why_not(tmp_path, classifier, method):
    config = {"methods": {"ewc": {"tokens": 32}}} if method == "ewc" else None
    try:
        result = keeptune.tune(
            classifier, NEW[:60], tmp_path, method=method, config=config, **RUN | {"steps": 4}
        )
    except InputError as error:
        assert method in ("k-adapter", "link", "rho-1", "train-attention"), error
    else:
        assert result.probes["held-out"].change != 0


def test_what_a_classifier_cannot_take_is_named(tmp_path, classifier, base, new_file):
    with pytest.raises(InputError, match="needs a text and a label"):
        keeptune.tune(classifier, new_file, tmp_path)
    with pytest.raises(InputError, match="--eval-keep"):
        keeptune.tune(classifier, NEW, tmp_path, budget="2%")
    with pytest.raises(InputError, match="--eval-keep"):
        keeptune.check(classifier, classifier)
    with pytest.raises(InputError, match="cannot be compared"):
        keeptune.check(classifier, base)
    preview = keeptune.data(
        [*NEW[:3], {"text": "my " * 40, "label": "billing"}], model=classifier, max_length=16
    )
    assert [row.line for row in preview.truncated] == [4]
    assert preview.examples[0].trained == "account"
