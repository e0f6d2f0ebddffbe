import json
import math
import random
import re

import pytest
import tiny
import torch
from sklearn.metrics import roc_auc_score
from stopping import interrupted
from transformers import AutoModelForCausalLM

import keeptune
from keeptune.inputs.encode import Encoder, document
from keeptune.inputs.facts import Fact, fact_of
from keeptune.inputs.reader import Reader, ReadOptions
from keeptune.inputs.rows import Conversation, Text
from keeptune.jobs.facts import evaluation
from keeptune.jobs.facts.build import SetBuilder, add_updates
from keeptune.jobs.facts.records import Reading
from keeptune.methods.anchor.replay import replay_for
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import choose_placement
from keeptune.train.method import Stage, TextContext

READING = CausalLM(choose_placement("cpu"), 512)


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def right_share(model, prompt, answer):
    tokenizer = tiny.tokenizer()
    ids, start = (
        torch.tensor(tokenizer(f"{prompt} {answer}")["input_ids"]),
        len(tokenizer(prompt)["input_ids"]),
    )
    return float((model(ids[None]).logits[0, start - 1 : -1].argmax(-1) == ids[start:]).float().mean())


@pytest.fixture(scope="module", autouse=True)
def _no_pages():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("keeptune.jobs.facts.run.render_facts", lambda _: "")
        patch.setattr("keeptune.jobs.facts.periods.render_periods", lambda _: "")
        yield


@pytest.fixture(scope="module")
def sets(tmp_path_factory, base):
    out = tmp_path_factory.mktemp("sets") / "sets"
    files = {"unknown": tiny.facts(80, seed=4), "known": tiny.known_facts()}
    keeptune.facts.build(base, files, out, size=8, validation_size=4, config={"scorer_size": 20})
    return out


def test_fact_rows_in_each_form():
    def read(row, **options):
        return next(iter(Reader([row], ReadOptions(**options))))

    triple = {"subject": "Ada", "relation": "P1", "object": "Oz", "document": "Ada is in Oz."}
    row = read(
        triple | {"template": "[X] lives in [Y] .", "paraphrases": '["[X] is in [Y]"]', "aliases": "OZ"}
    )
    assert (row.content.text, row.content.fact.aliases) == ("Ada is in Oz.", ("OZ",))
    assert row.content.fact.prompts == ["Ada lives in", "Ada is in"]
    official = {"subject": "Oz Ada", "relation_code": "P1", "relation_label": "home", "object": "Oz"}
    fact = fact_of(read(official | {"task_descriptive": "Oz Ada is in Oz .", "invariant": True}).content)
    assert (fact.prompts, fact.time_variant) == (["Oz Ada is in"], False)
    assert fact.schematic == "Guess the object. \n  subject is Oz Ada , relation is home , object is"
    asked = {"document": "Ada is in Oz.", "question": "Where?", "answer": "Oz"}
    assert isinstance(read(asked).content, Conversation)
    for one in row.content.fact, fact, fact_of(read(asked, facts=True).content):
        assert fact_of(read(one.as_row(), facts=True).content) == one
    assert "needs [Y]" in read(triple | {"template": "[Y] is the home of [X]"}).reason


def test_text_with_a_triple_beside_it_stays_text():
    rows = [
        {"text": "Ada is in Oz.", "subject": one, "relation": "in", "object": "Oz"} for one in ("Ada", "")
    ]
    assert [row.content for row in Reader(rows)] == [Text("Ada is in Oz.")] * 2


def test_a_mistyped_column_and_a_mixed_pool_are_refused(tmp_path, base):
    with pytest.raises(keeptune.InputError, match="aliases=names names a column that is not there"):
        keeptune.facts.build(base, tiny.facts(2), tmp_path, columns={"aliases": "names"})
    files = {"triples": tiny.facts(2), "questions": [{"question": "Where?", "answer": "Oz"}]}
    with pytest.raises(keeptune.InputError, match="Give one kind"):
        keeptune.facts.build(base, files, tmp_path)


def test_accuracy_is_teacher_forced_with_the_best_alias_and_the_mean_prompt(base):
    model = AutoModelForCausalLM.from_pretrained(base)
    plain = Fact("hat Qi", "a dog sees", templates=("[X] a green [Y]",))
    varied = Fact("Qi", "a dog sees", templates=("[X] a green [Y]", "[X] the old [Y]"), aliases=("hat",))
    partly = right_share(model, "a dog sees a green", "hat Qi")
    elsewhere = max(right_share(model, "a dog sees the old", one) for one in ("Qi", "hat"))
    assert 0 < partly < 1
    facts = evaluation.FactEval([plain, varied], Encoder(tiny.tokenizer()), 64)
    assert facts.accuracies(model, READING) == pytest.approx([partly, (1 + elsewhere) / 2])


def test_the_table_and_its_controls_by_worked_numbers():
    facts = [Fact(answer, relation=relation) for relation in ("aaab", "xyx", "z") for answer in relation]
    assert evaluation.guesses(facts) == [1, 1, 1, 0, 0, 0, 1, 0]
    rows = [
        ([0, 0.5], [0, 0], [1, 1]),
        ([1, 0.5], [0, 0], [1, 0.5]),
        ([1, 1], [1, 0.5], [1, 0]),
        ([1, 1], [1, 1], [0, 0]),
    ]
    curve = [
        Reading(epoch=epoch, accuracy=dict(zip(("to_learn", "withheld", "not_to_forget"), row, strict=True)))
        for epoch, row in enumerate(rows)
    ]
    top, best = evaluation.top(curve), evaluation.best(curve)
    assert (top.epoch, top.accuracy.value, top.total_knowledge, top.gain.value) == (2, 1, 1.5, 0)
    assert (best.epoch, best.gain.value, best.gain.interval) == (1, 0.5, (0, 1))
    scores, marks = [0.1, 0.5, 0.5, 0.9, 0.2], [False, True, False, True, True]
    assert evaluation.auroc(scores, marks) == pytest.approx(roc_auc_score(marks, scores))


def test_built_sets_follow_the_pre_test_and_share_nothing(sets, base):
    model = AutoModelForCausalLM.from_pretrained(base)
    files = {str(path.relative_to(sets)): rows_of(path) for path in sets.rglob("*.jsonl")}
    assert sorted(map(len, files.values())) == [4, 4, 4, 8, 8, 8, 20]
    for column in "subject", "document":
        assert len({row[column] for rows in files.values() for row in rows}) == 56
    for name, wanted in ("to_learn", 0), ("withheld", 0), ("not_to_forget", 1):
        for row in files[f"{name}.jsonl"]:
            prompt = row["template"].partition(" [Y]")[0].replace("[X]", row["subject"])
            assert right_share(model, prompt, row["object"]) == wanted
    assert [row["relation"] for row in files["to_learn.jsonl"]] == [
        row["relation"] for row in files["withheld.jsonl"]
    ]


def test_a_model_that_knows_too_little_is_told_so(tmp_path, base, cli, new_file):
    file = tiny.write_rows(tmp_path / "facts.jsonl", tiny.facts(10))
    code, _, errors = cli("facts", "build", base, file, "--out", tmp_path / "sets", "--size", 2)
    assert (code, "knows too few facts: 0 of the 10" in errors, "lower --size" in errors) == (2, True, True)
    with pytest.raises(keeptune.InputError, match="line 1: these are not facts"):
        keeptune.facts.build(base, new_file, tmp_path / "sets")


def test_a_run_chooses_its_learning_rate_on_validation_resumes_and_grows(
    tmp_path, base, sets, scorer, monkeypatch, cli
):
    options = {"lr": [1e-6, 2e-2], "epochs": 3, "batch_size": 2, "config": {"checkpoint_every": 6}}
    (oracle,) = keeptune.facts.run(base, sets, tmp_path / "run", method="oracle", **options).arms
    assert (oracle.lr, [trial.lr for trial in oracle.trials]) == (2e-2, [1e-6, 2e-2])
    assert [reading.epoch for reading in oracle.curve] == [0, 1, 2, 3]
    assert oracle.curve[0].accuracy == {"to_learn": [0] * 8, "withheld": [0] * 8, "not_to_forget": [1] * 8}
    assert oracle.top.accuracy.value > 0 == oracle.trials[0].top.accuracy.value
    assert oracle.validated.epoch == oracle.trials[1].best.epoch

    options["lr"] = 2e-2
    resumed = interrupted(
        monkeypatch, lambda: keeptune.facts.run(base, sets, tmp_path / "parts", method="oracle", **options)
    )
    assert resumed.arms[0].curve == oracle.curve
    grown = keeptune.facts.run(
        base, sets, tmp_path / "run", method="train-attention+rho-1", scorer=scorer, **options
    )
    assert grown.arms[0] == oracle
    code, printed, _ = cli("report", tmp_path / "run")
    assert (code, len(grown.arms), "oracle" in printed) == (0, 2, True)
    with pytest.raises(keeptune.InputError, match="epochs was 3"):
        keeptune.facts.run(base, sets, tmp_path / "run", **options | {"epochs": 4})


def test_the_official_sets_get_a_withheld_control(tmp_path, base):
    tiny.write_rows(tmp_path / "lama_ckl_to_learn.jsonl", tiny.facts(20))
    tiny.write_rows(tmp_path / "lama_ckl_not_to_forget.jsonl", tiny.known_facts()[:5])
    result = keeptune.facts.run(base, tmp_path, tmp_path / "split", epochs=1)
    assert result.sizes == {"to_learn": 16, "withheld": 4, "not_to_forget": 5}
    result = keeptune.facts.run(base, tmp_path, tmp_path / "whole", epochs=1, withheld=tiny.facts(50))
    assert result.sizes == {"to_learn": 20, "withheld": 20, "not_to_forget": 5}


def test_neither_a_document_nor_replay_tells_a_withheld_fact(tmp_path, base):
    told, untold, *learn = tiny.facts(6)
    learn[0]["document"] += f" {told['subject']} likes {told['object']}."
    tiny.write_rows(tmp_path / "to_learn.jsonl", learn)
    tiny.write_rows(tmp_path / "not_to_forget.jsonl", tiny.known_facts()[:2])
    old = tiny.write_rows(tmp_path / "old.jsonl", [untold, *tiny.known_facts()[:2]])
    options = {"epochs": 1, "withheld": [told, untold]}
    assert keeptune.facts.run(base, tmp_path, tmp_path / "run", **options).sizes["withheld"] == 1
    options["config"] = {"methods": {"mix-review": {"data": str(old)}}}
    with pytest.raises(keeptune.InputError, match="no row to replay"):
        keeptune.facts.run(base, tmp_path, tmp_path / "run", method="mix-review", **options)


def test_periods_are_scored_by_the_schematic_prompt_each_after_its_text(tmp_path, base):
    for number in 9, 10:
        facts = tiny.facts(8, seed=number)
        tiny.write_rows(tmp_path / f"probes_{number}_changed.jsonl", facts[:4])
        tiny.write_rows(tmp_path / f"probes_{number}_unchanged.jsonl", facts[4:])
        tiny.write_rows(tmp_path / f"text_{number}.jsonl", [*(row["document"] for row in facts), "a scrap"])
    result = keeptune.facts.periods(
        base, tmp_path, tmp_path / "out", method=["plain", "recadam"], lr=0.01, batch_size=2
    )
    assert result.sizes == {name: {"documents": 8, "unchanged": 4, "changed": 4} for name in ("9", "10")}
    assert [one.period for one in result.arms[0].periods] == ["9", "10"]
    assert result.arms[0].periods[1].average < result.untrained[1].average
    model, tokenizer, losses = AutoModelForCausalLM.from_pretrained(base), tiny.tokenizer(), []
    for row in facts[:4]:
        prompt = (
            f"Guess the object. \n  subject is {row['subject']} , relation is {row['relation']} , object is"
        )
        ids = torch.tensor([tokenizer(f"{prompt} {row['object']}")["input_ids"]])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(tokenizer(prompt)["input_ids"]), -100)
        losses.append(model(ids, labels=labels).loss.item())
    assert result.untrained[1].perplexities[1] == pytest.approx(math.exp(sum(losses) / 4), rel=1e-3)
    (tmp_path / "text_10.jsonl").unlink()
    with pytest.raises(keeptune.InputError, match="no file text_10"):
        keeptune.facts.periods(base, tmp_path, tmp_path / "other")


def test_updating_reports_new_stale_and_neighbouring_answers(tmp_path, base):
    keeptune.facts.build(base, tiny.known_facts(), tmp_path / "sets", size=4, validation_size=0, update=True)
    changed = rows_of(tmp_path / "sets" / "to_learn.jsonl")
    assert all(
        f" {row['object']} " in row["document"] and row["replaces"] not in row["document"] for row in changed
    )
    options = {
        "method": "oracle+anchor",
        "lr": 0.01,
        "epochs": 4,
        "batch_size": 2,
        "config": tiny.SMALL_ANCHOR,
    }
    (arm,) = keeptune.facts.run(base, tmp_path / "sets", tmp_path / "run", **options).arms
    assert arm.curve[0].accuracy["stale"] == arm.curve[0].accuracy["not_to_forget"] == [1] * 4
    assert arm.top.stale.value <= 0.25 <= arm.top.not_to_forget.value and arm.top.accuracy.value >= 0.75


def test_a_neighbour_is_neither_copied_from_its_subject_nor_named_in_a_rewritten_document():
    def fact(subject, answer, more=""):
        return Fact(answer, subject, "in", document=f"{subject} is in {answer}{more}.")

    facts = [fact("Oz Bay", "Oz"), fact("Ab", "Oz", ", like Ef"), fact("Cd", "Qi"), fact("Ef", "Oz")]
    builder = SetBuilder(1, 0, 0)
    add_updates([*facts, fact("Gh", "Qi")], builder, random.Random(0))
    assert [one.subject for (one,) in builder.sets.values()] == ["Ab", "Cd", "Gh"]


def test_a_change_to_a_fact_with_a_label_is_announced():
    known = [
        Fact(city, land, "P36", "capital", document=f"A band from {city} toured {land}.")
        for land, city in (("Ab", "Oz"), ("Cd", "Qi"))
    ]
    builder = SetBuilder(1, 0, 0)
    add_updates(known, builder, random.Random(0))
    assert builder.sets["to_learn"][0].document == "There is news of Ab, whose capital is now Qi."


def test_an_intended_change_is_neither_defended_nor_counted(tmp_path, base, monkeypatch):
    old = {"subject": "the cat", "relation": "r", "object": "sees", "template": "[X] [Y]"}
    new = old | {"object": "Oz", "replaces": "sees", "document": "the cat Oz"}
    stages, prepare = [], replay_for
    monkeypatch.setattr(
        "keeptune.methods.anchor.replay.replay_for", lambda *given: stages.append(given[0]) or prepare(*given)
    )
    keep = [old, old | {"subject": "a dog"}]
    result = keeptune.tune(
        base, [new], tmp_path, eval_keep={"old": keep}, steps=1, probe_tokens=100, max_length=32
    )
    assert result.probes["old"].items == 1
    assert any("an intended change is not forgetting" in warning for warning in result.warnings)

    def mentions(outdated):
        encoder = stages[0].language.encoder
        lessons = [[document(encoder.bare("so the cat sees"))]]  # what an earlier run taught
        language = TextContext(encoder, 32, 64, 64, {}, earlier_rows=lessons, outdated=outdated)
        batch = replay_for(Stage(2, 0, READING, None, stages[0].reference, language), 600, None).batch(0)
        return sum("the cat " in language.encoder.decode(ids) for ids in batch.inputs["input_ids"].tolist())

    assert isinstance(stages[0].language.outdated, re.Pattern)
    assert mentions(None) > 0 == mentions(stages[0].language.outdated)
