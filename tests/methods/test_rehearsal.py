import pytest
import tiny
import torch
from transformers import AutoModelForSequenceClassification

import keeptune
from keeptune.methods.penalties import EWC
from keeptune.methods.rehearsal import MixReview, MixReviewSettings, Rehearsal, ReplaySettings
from keeptune.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_charts")


def test_replay_adds_the_mean_loss_on_its_text(language_model, displace, rows_of, token_losses):
    model, stage = language_model()
    method = Rehearsal(ReplaySettings(strength=3, share=2))
    displace(method.prepare(model, stage))
    method.pressure = 0.5
    losses = torch.cat([token_losses(model, ids) for ids in rows_of(method._replay.batch(2))])
    total = sum(loss.item() for loss in method.extra_losses(2, model))
    assert total == pytest.approx(1.5 * losses.mean().item(), rel=1e-4)


def test_replay_learns_no_turn_that_its_file_marks_as_bad(tmp_path, language_model):
    turns = [
        ("user", "Why?", {}),
        ("assistant", "####", {"weight": 0}),
        ("user", "No.", {}),
        ("assistant", "@@", {}),
    ]
    row = {"messages": [{"role": role, "content": text, **mark} for role, text, mark in turns]}
    method = Rehearsal(ReplaySettings(share=2, data=str(tiny.write_rows(tmp_path / "old.jsonl", [row]))))
    model, stage = language_model(files=method.files())
    method.prepare(model, stage)
    batch = method._replay.batch(0)
    learned = stage.language.encoder.tokenizer.decode(
        batch.targets[batch.weights != 0], skip_special_tokens=True
    )
    assert set(learned) == {"@"}


def test_mix_review_adds_a_decaying_share_of_the_old_file(tmp_path, language_model, rows_of):
    old = tiny.write_rows(tmp_path / "old.jsonl", ["#" * 60])
    method = MixReview(MixReviewSettings(ratio=4, decay=0.5, data=str(old)))
    model, stage = language_model(steps=8, files=method.files())
    method.prepare(model, stage)
    new = stage.batches(0)
    for step, ratio in enumerate([4, 4, 2, 2, 1, 1, 0.5, 0.5]):
        mixed = method.choose_batch(step, new)
        rows = rows_of(mixed)
        assert all(map(torch.equal, rows[:4], rows_of(new)))
        added = torch.cat(rows[4:])
        assert len(added) == pytest.approx(ratio * stage.language.tokens_per_step, abs=1)
        text = stage.language.encoder.tokenizer.decode(added, skip_special_tokens=True)
        assert set(text) == {"#"}
        assert mixed.weights.sum(1).tolist() == [len(ids) - 1 for ids in rows]


def test_mix_review_gives_a_classifier_whole_old_rows_with_their_labels(tmp_path, monkeypatch):
    config = tiny.model(id2label={0: "new", 1: "old"}, pad_token_id=0).config
    folder = tiny.save(tmp_path / "model", AutoModelForSequenceClassification.from_config(config))
    old = tiny.write_rows(
        tmp_path / "old.jsonl", [{"text": text, "label": "old"} for text in tiny.sentences(9)]
    )
    new = [{"text": text, "label": "new"} for text in tiny.invoices(20)]
    batches, choose = [], MixReview.choose_batch
    monkeypatch.setattr(
        MixReview, "choose_batch", lambda *given: batches.append(choose(*given)) or batches[-1]
    )
    options = tiny.QUICK | {"probe_tokens": 0, "config": {"methods": {"mix-review": {"data": str(old)}}}}
    keeptune.tune(folder, new, tmp_path / "run", method="mix-review", **options)
    assert len(batches) == 4
    for batch in batches:
        assert len(batch) > 4
        assert batch.targets[batch.weights != 0].tolist() == [0] * 4 + [1] * (len(batch) - 4)


def test_mix_review_trains_on_the_labels_that_the_starting_model_gives(tmp_path):
    config = tiny.model(id2label={0: "new", 1: "old"}, pad_token_id=0).config
    folder = tiny.save(tmp_path / "model", AutoModelForSequenceClassification.from_config(config))
    new = [{"text": text, "label": "new"} for text in tiny.invoices(20)]
    keeptune.tune(folder, new, tmp_path / "run", method="mix-review", **tiny.QUICK | {"probe_tokens": 0})
    assert all(step.tokens > 4 for step in RunFolder(tmp_path / "run").run_data().log)


@pytest.mark.parametrize("kind", [Rehearsal, MixReview, EWC])
def test_a_stage_without_text_is_refused(classifier, kind):
    with pytest.raises(keeptune.InputError, match="models that read text"):
        kind().prepare(*classifier([[0.0], [0.0]]))


def test_stacked_methods_each_read_their_own_file(tmp_path, base, new_file):
    files = {name: tiny.write_rows(tmp_path / f"{name}.jsonl", [name * 9]) for name in ("replay", "ewc")}
    settings = {name: {"data": str(path)} for name, path in files.items()}
    settings["ewc"]["tokens"] = 32
    options = tiny.QUICK | {"probe_tokens": 0, "lora": 0, "method": list(files)}
    keeptune.tune(base, new_file, tmp_path / "run", config={"methods": settings}, **options)
    folder = RunFolder(tmp_path / "run")
    assert folder.manifest().inputs["replay data"] != folder.manifest().inputs["ewc data"]
    assert all(folder.run_data().log[-1].extra[name] > 0 for name in files)
