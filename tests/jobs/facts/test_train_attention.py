import json
import shutil
from itertools import accumulate, pairwise

import pytest
import tiny
import torch
from stopping import stop_at_checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForTokenClassification, AutoTokenizer

import keeptune
from keeptune.inputs.batch import collate
from keeptune.inputs.encode import Encoder, document
from keeptune.inputs.facts import Fact
from keeptune.inputs.spans import carried, highest_in_phrase, located
from keeptune.jobs.facts.meta_objective import MetaObjective, even_weights, new_scorer
from keeptune.jobs.facts.training import Oracle
from keeptune.methods.rehearsal import OLD_ROW
from keeptune.methods.train_attention import TrainAttention
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import choose_placement
from keeptune.models.scorer import Scorer
from keeptune.train.method import Stage, TextContext

pytestmark = pytest.mark.usefixtures("no_charts")
READING = CausalLM(choose_placement("cpu"), 512)
TEXTS = ["the cat sees N1 likes Oz. a dog", "N2 paints Qi today."]


def meta(learner):
    encoder = Encoder(tiny.tokenizer())
    documents = [document(ids) for ids in encoder.texts(TEXTS)]
    questions = [encoder.continuation("N1 likes", "Oz"), encoder.continuation("so N2 paints", "Qi")]
    objective = MetaObjective(learner, READING.fitted(learner), questions, rank=4, seed=0)
    batch = objective.batch(documents, [0, 1])
    objective.calibrate(batch, 0.5)
    return objective, batch, documents, questions


def stepped_loss(learner, objective, ids, question, weights):
    """The definition, a row at a time in float64, by changing the weights of a plain model."""
    names = {layer: f"{name}.weight" for name, layer in learner.named_modules()}
    model = AutoModelForCausalLM.from_config(learner.config, dtype=torch.float64).eval()
    model.load_state_dict(learner.state_dict())

    def losses(tokens):
        tokens = torch.tensor(tokens)
        logits = model(tokens[None]).logits[0, :-1]
        return torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")

    ((losses(ids) * weights).sum() / weights.sum()).backward()
    with torch.no_grad():
        for layer, down in objective.downs.items():
            weight, onto = model.get_parameter(names[layer]), (down @ down.T).double()
            weight -= objective.inner_lr * (
                weight.grad @ onto if type(layer) is torch.nn.Linear else onto @ weight.grad
            )
        return float(losses(question.ids)[question.trained[1:]].mean())


@pytest.mark.parametrize("family", ["base", "dropout"])
def test_the_meta_gradient_equals_finite_differences_of_the_definition(request, family):
    learner = AutoModelForCausalLM.from_pretrained(request.getfixturevalue(family)).requires_grad_(False)
    objective, batch, documents, questions = meta(learner)
    weights = torch.rand(batch.weights.shape, generator=torch.Generator().manual_seed(0)) * even_weights(
        batch
    )
    losses = objective.answer_losses(batch, weights.requires_grad_())
    losses.sum().backward()
    for row, (one, question) in enumerate(zip(documents, questions, strict=True)):
        own = weights[row, : len(one) - 1].detach().double()

        def loss(at, one=one, question=question):
            return stepped_loss(learner, objective, one.ids, question, at)

        assert losses[row].item() == pytest.approx(loss(own), abs=1e-4)
        nudges = 0.01 * torch.eye(len(own))[::3]
        expected = torch.tensor([(loss(own + nudge) - loss(own - nudge)) / 0.02 for nudge in nudges])
        assert expected.abs().max() > 1e-3
        assert torch.allclose(
            weights.grad[row, : len(own) : 3], expected, atol=0.01 * float(expected.abs().max())
        )


def test_the_gradient_reaches_the_scorers_head_at_the_token_itself(base):
    learner = AutoModelForCausalLM.from_pretrained(base).requires_grad_(False)
    objective, batch, documents, _ = meta(learner)
    scorer = new_scorer(learner, "base")
    head = scorer.score.weight.requires_grad_()
    head.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    prediction = objective.predict(scorer, batch)
    hidden = learner.model(torch.tensor([documents[0].ids])).last_hidden_state[0]
    assert torch.allclose(prediction.logits[0, :-1], (hidden[1:] @ head[0]).sigmoid(), atol=1e-5)
    prediction.losses.sum().backward()
    along, ends = head.grad / head.grad.norm(), []
    with torch.no_grad():
        for shift in 0.01, -0.02:
            head += shift * along
            ends.append(float(objective.predict(scorer, batch).losses.sum()))
    assert (ends[0] - ends[1]) / 0.02 == pytest.approx(float(head.grad.norm()), rel=0.02)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3"])
def test_a_scorer_is_the_first_third_of_its_backbone_and_loads_so(tmp_path, family):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family, num_hidden_layers=15, vocab_size=32, **sizes)
    backbone, ids = AutoModelForCausalLM.from_config(config).eval(), torch.arange(9)[None]
    new_scorer(backbone, family).save_pretrained(tmp_path)
    loaded = AutoModelForTokenClassification.from_pretrained(tmp_path)
    own, whole = (model(ids, output_hidden_states=True).hidden_states for model in (loaded, backbone))
    assert (len(own), len(whole)) == (6, 16)
    assert torch.allclose(own[4], whole[4])
    assert new_scorer(backbone, family, "all").config.num_hidden_layers == 15
    with pytest.raises(keeptune.InputError, match="has only 15"):
        new_scorer(backbone, family, 16)


def test_a_scorer_learns_to_find_answers_and_loads_in_plain_transformers(scorer, cli, tmp_path):
    stored = json.loads((scorer / "result.json").read_text())
    assert stored["weighted"] < stored["even"] < stored["untouched"]
    file = tiny.write_rows(tmp_path / "new.jsonl", tiny.facts(10, seed=1))
    code, printed, _ = cli("facts", "show", scorer, file, "--json", "--out", tmp_path / "page.html")
    shown = json.loads(printed)
    assert code == 0
    assert shown["auroc"] > 0.75
    assert (tmp_path / "page.html").stat().st_size > 1000
    text, tokens = shown["texts"][0], shown["documents"][0]
    assert "".join(text[token["start"] : token["end"]] for token in tokens) == text
    model = AutoModelForTokenClassification.from_pretrained(scorer / "model")
    plain = model(**AutoTokenizer.from_pretrained(scorer / "model")(text, return_tensors="pt")).logits
    trained = plain[0, 1:, 0].sigmoid()  # the first token is never a target
    own, spans = torch.cat([trained.mean()[None], trained]), [(one["start"], one["end"]) for one in tokens]
    expected = highest_in_phrase(own.detach(), spans, text)
    assert not torch.equal(expected, own)
    assert [token["weight"] for token in tokens] == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_word_or_a_name_has_its_highest_weight_throughout():
    pieces = ["near", " Lake", " Van", "ern", ",", " Oslo", " is", " hea", "vy", " 東京", "は首都"]
    spans = list(pairwise(accumulate(map(len, pieces), initial=0)))
    weights = torch.tensor([1.0, 2, 9, 3, 0, 4, 1, 2, 5, 8, 1])
    assert highest_in_phrase(weights, spans, "".join(pieces)).tolist() == [1, 9, 9, 9, 0, 4, 1, 5, 5, 8, 1]


def test_only_the_first_usable_documents_are_shown(scorer, monkeypatch):
    monkeypatch.setattr("keeptune.jobs.facts.show._DOCUMENTS", 2)
    rows = [{"text": text} for text in ("a", "", "b", "c")]
    usual, limited = (keeptune.facts.show(scorer, rows, limit=limit) for limit in (None, 3))
    assert (usual.lines, limited.lines) == ([1, 3], [1, 3, 4])
    assert "line 2" in usual.warnings[0] and "Only the first 2" in usual.warnings[1]
    assert limited.warnings == usual.warnings[:1]


def test_a_long_text_gets_one_weight_for_every_token(scorer):
    text = " ".join(tiny.sentences(30))
    weights, spans = Scorer(scorer).weigh(text, READING.placement)
    assert len(weights) == len(spans) == len(tiny.tokenizer()(text)["input_ids"]) > 300


def test_meta_training_takes_questions_resumes_and_names_rows_without_their_answer(
    tmp_path, base, monkeypatch, capsys
):
    rows = [
        {
            "document": row["document"],
            "question": f"what does {row['subject']} like?",
            "answer": row["object"],
        }
        for row in tiny.facts(10)
    ]
    rows[2]["answer"] = "Absent"
    file, options = (
        tiny.write_rows(tmp_path / "qa.jsonl", rows),
        {"steps": 3, "batch_size": 2, "checkpoint_every": 1},
    )
    whole = keeptune.facts.meta_train(base, file, tmp_path / "whole", **options)
    assert any("line 3" in one.lower() and "not in its document" in one for one in whole.warnings)
    stop_at_checkpoint(
        monkeypatch, lambda: keeptune.facts.meta_train(base, file, tmp_path / "parts", **options)
    )
    with pytest.raises(keeptune.InputError, match="has not finished"):
        Scorer(tmp_path / "parts")
    keeptune.facts.meta_train(base, file, tmp_path / "parts", **options)
    assert "at step 1 of 3" in capsys.readouterr().err
    assert tiny.same_weights(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("preset", [None, "published"])
def test_a_stored_run_that_lacks_whole_words_resumes_and_reopens_without(tmp_path, base, monkeypatch, preset):
    def train():
        options = {"steps": 2, "batch_size": 2, "max_length": 32, "checkpoint_every": 1, "preset": preset}
        return keeptune.facts.meta_train(base, tiny.facts(6), tmp_path / "scorer", **options)

    stop_at_checkpoint(monkeypatch, train)
    (file,) = (tmp_path / "scorer").glob("*.json")
    manifest = json.loads(file.read_text())
    assert manifest["settings"].pop("whole_words") == (preset is None)
    manifest["requested"].pop("whole_words", None)
    file.write_text(json.dumps(manifest))
    assert [train().whole_words, train().whole_words] == [False, False]


def test_a_scorer_is_trained_in_bf16_and_on_the_alias_that_its_document_has(tmp_path, base):
    options, rows = {"steps": 1, "batch_size": 2, "config": {"precision": "bf16"}}, tiny.facts(5)
    aliased = [row | {"object": "Absent", "aliases": [row["object"]]} for row in rows]
    one, other = (
        keeptune.facts.meta_train(base, facts, tmp_path / name, **options)
        for name, facts in (("one", rows), ("other", aliased))
    )
    assert one.weighted == other.weighted


def test_the_path_of_a_backbone_is_not_stored(tmp_path, base):
    backbone = shutil.copytree(base, tmp_path / "private" / "backbone")
    for _ in range(2):
        keeptune.facts.meta_train(
            base, tiny.facts(5), tmp_path / "out", steps=1, config={"backbone": str(backbone)}
        )
    assert not [path for path in (tmp_path / "out").rglob("*.json") if "private" in path.read_text()]


def test_weights_pass_through_characters():
    weights = carried(torch.tensor([1.0, 4.0, 6.0]), [(0, 3), (3, 4), (3, 4)], [(0, 2), (2, 4), (4, 4)])
    assert weights[:2].tolist() == [1, 3]
    assert weights[2].isnan()
    encoder = Encoder(tiny.tokenizer(adds_bos=True))
    assert located(encoder.ended(encoder.texts(["Qé"])[0]), encoder) == (
        "Qé",
        [(0, 0), (0, 1), (1, 2), (1, 2), (2, 2)],
    )


def prepared(method, tokenizer):
    method.prepare(None, Stage(1, 0, READING, None, None, TextContext(Encoder(tokenizer), 64, 64, 64, {})))
    return method


def test_one_scorer_serves_another_tokenizer_and_its_weights_are_cached(scorer, monkeypatch):
    (fact,) = tiny.facts(1, seed=2)
    other = tiny.tokenizer(adds_bos=True, words=f"x {fact['object']}")
    ids = other(fact["document"])["input_ids"]
    batch = collate([document(ids), document(ids[:9]), document(ids[:5])], [0, 1, OLD_ROW])
    method = prepared(TrainAttention(TrainAttention.Settings(scorer=str(scorer))), other)
    weights = method.weigh_targets(0, None, batch)
    # The scorer has a token for each character of the answer, and this learner has one for the whole.
    own = keeptune.facts.show(scorer, [fact]).documents[0]
    start = fact["document"].index(f" {fact['object']}")
    parts = [token.weight for token in own if start <= token.start < start + 3]
    place = batch.targets[0].tolist().index(other(f" {fact['object']}")["input_ids"][1])
    assert len(parts) == 3
    assert weights[0, place] / weights[0, place + 1] == pytest.approx(
        sum(parts) / 3 / next(token.weight for token in own if token.start == start + 3), rel=1e-3
    )
    assert weights.sum(1).tolist() == pytest.approx([(len(ids) + 7) / 2] * 2 + [4])
    assert torch.equal(weights[2], batch.weights[2])
    monkeypatch.setattr(Scorer, "weigh", None)
    assert torch.equal(
        prepared(TrainAttention(method.settings), other).weigh_targets(0, None, batch), weights
    )


def test_the_oracle_weighs_the_answer_that_the_row_points_to():
    tokenizer, text = tiny.tokenizer(), "Oz sees Ozma and Oz today."
    batch, oracle = collate([document(tokenizer(text)["input_ids"])] * 2), prepared(Oracle(), tokenizer)
    oracle.facts = [Fact("Oz", document=text), Fact("Oz", document=text, answer_start=8)]
    weights = oracle.weigh_targets(0, None, batch)
    assert [tokenizer.decode(batch.targets[row][weights[row] > 0]) for row in (0, 1)] == ["Oz", "Oz"]
    assert [tokenizer.decode(batch.targets[row, weights[row].argmax() : -1]) for row in (0, 1)] == [
        "Oz today.",
        "Ozma and Oz today.",
    ]


@pytest.mark.parametrize("other", ["anchor", "mix-review", "recadam"])
def test_tune_stacks_it_and_measures_a_file_of_facts(tmp_path, base, scorer, cli, other):
    file = tiny.write_rows(tmp_path / "facts.jsonl", tiny.facts(12, seed=3))
    flags = "--method", "train-attention", "--method", other, "--scorer", scorer, "--eval-learn", file
    sizes = "--lora", 4, "--steps", 6, "--lr", 0.01, "--probe-tokens", 150, "--max-length", 64
    code, printed, _ = cli("tune", base, file, "--out", tmp_path / "run", *flags, *sizes, "--json")
    result = json.loads(printed)
    probe = result["probes"]["facts"]
    assert (code, probe["items"], probe["tokens"], result["warnings"]) == (0, 12, 12 * 3, [])
    assert probe["loss_after"] < probe["loss_before"]


def test_a_missing_changed_or_unused_scorer_is_refused(tmp_path, base, scorer, new_file, forgetful):
    def tune(**options):
        keeptune.tune(base, new_file, tmp_path / "run", steps=1, probe_tokens=0, **options)

    for options, cure in [
        ({"method": "train-attention"}, "--scorer DIR"),
        ({"scorer": scorer}, "add --method train-attention"),
        ({"method": "train-attention", "scorer": base}, "is not a scorer"),
        ({"method": "train-attention", "scorer": forgetful}, "made by `keeptune tune`"),
    ]:
        with pytest.raises(keeptune.InputError, match=cure):
            tune(**options)
    own = shutil.copytree(scorer, tmp_path / "scorer")
    tune(method="train-attention", scorer=own)
    shutil.copy(base / "model.safetensors", own / "model")
    with pytest.raises(keeptune.InputError, match="is damaged"):
        tune(method="train-attention", scorer=own)
    (own / "model" / "keeptune.json").unlink()  # as release 0.1 stored it
    with pytest.raises(keeptune.InputError, match="the scorer has changed"):
        tune(method="train-attention", scorer=own)
