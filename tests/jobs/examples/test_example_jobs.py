import csv
import gzip
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from stopping import stop_at_checkpoint
from transformers import AutoModelForCausalLM, ViTConfig, ViTForImageClassification

import keeptune
from keeptune.inputs.batch import Batch
from keeptune.jobs.examples.images import holds_images, read_images, write_idx
from keeptune.jobs.examples.vision import image_model
from keeptune.methods.skipping import SkipUnforgettable
from keeptune.models.objectives import Prediction
from keeptune.train.method import Stage

WRONG = [3, 10, 17]
QUICK = {"epochs": 6, "batch_size": 8}


def pictures(count, seed=0):
    """A bright left or right half under noise."""
    labels = np.arange(count) % 2
    pixels = np.random.default_rng(seed).integers(0, 100, (count, 16, 16), np.uint8)
    pixels[labels == 0, :, :8] += 100
    pixels[labels == 1, :, 8:] += 100
    return pixels, labels


def table(folder):
    return list(csv.DictReader((folder / "examples.csv").read_text(encoding="utf-8").splitlines()))


@pytest.fixture(autouse=True)
def _no_pages(monkeypatch):
    monkeypatch.setattr("keeptune.jobs.examples.rank.render_ranking", lambda *_, **__: "")


@pytest.fixture(scope="module")
def ranked(tmp_path_factory):
    """Images with three wrong labels. Do not change it."""
    folder, (pixels, labels) = tmp_path_factory.mktemp("ranked"), pictures(48)
    labels[WRONG] = 1 - labels[WRONG]
    np.savez(
        folder / "data.npz",
        x_train=pixels,
        y_train=labels,
        **dict(zip(("x_test", "y_test"), pictures(20, 1), strict=True)),
    )
    return folder, keeptune.examples.rank(folder / "data.npz", folder / "run", seeds=2, **QUICK)


def test_wrong_labels_are_the_most_suspect(ranked, cli):
    folder, result = ranked
    rows = table(folder / "run")
    assert [int(row["row"]) for row in rows] == list(range(48))
    assert sorted(np.argsort([-float(row["suspicion"]) for row in rows])[:3]) == WRONG
    assert sorted(one.row for one in result.galleries["likely mislabelled"]) == WRONG
    assert (
        result.unforgettable[0]
        >= result.unforgettable[1]
        == np.mean([int(row["unforgettable"]) for row in rows])
    )
    assert sum(result.histogram) + result.never_learned == 48
    assert [run.test for run in result.runs] == [1, 1]
    assert "data:image/png" in (folder / "run" / "report.html").read_text(encoding="utf-8")
    assert cli("report", folder / "run", "--out", folder / "again.html")[0] == 0


def test_a_ranking_resumes_and_gains_seeds(ranked, tmp_path, monkeypatch):
    data, config = ranked[0] / "data.npz", {"checkpoint_every": 15}
    stop_at_checkpoint(monkeypatch, lambda: keeptune.examples.rank(data, tmp_path, config=config, **QUICK))
    keeptune.examples.rank(data, tmp_path, **QUICK)
    keeptune.examples.rank(data, tmp_path, seeds=2, **QUICK)
    assert table(tmp_path) == table(ranked[0] / "run")
    assert len(keeptune.examples.rank(data, tmp_path, **QUICK).runs) == 2


def test_test_images_on_another_scale_are_refused(ranked, tmp_path):
    pixels, labels = pictures(8)
    np.savez(tmp_path / "test.npz", x_train=pixels / 255, y_train=labels)
    with pytest.raises(keeptune.InputError, match="one scale"):
        keeptune.examples.rank(ranked[0] / "data.npz", tmp_path / "run", eval=tmp_path / "test.npz")


def test_a_picture_beside_documents_does_not_make_them_images(tmp_path):
    (tmp_path / "img").mkdir()
    Image.fromarray(pictures(1)[0][0]).save(tmp_path / "img" / "logo.png")
    assert holds_images(tmp_path)
    (tmp_path / "notes.md").write_text("A note.")
    assert not holds_images(tmp_path)


def test_the_test_rows_need_not_have_the_named_columns(tmp_path):
    rows = [{"review": row["text"], "label": row["label"]} for row in tiny.task(0, 12)]
    options = {
        "model": "words",
        "epochs": 2,
        "columns": {"text": "review", "label": "label"},
        "eval": tiny.task(0, 4),
    }
    assert keeptune.examples.rank(rows, tmp_path, **options).runs[0].test is not None


def test_pruning_removes_the_least_forgotten_and_verifies(ranked, tmp_path, cli):
    folder, out = ranked[0], tmp_path / "less.npz"
    original = (folder / "data.npz").read_bytes()
    code, printed, _ = cli(
        "examples", "prune", folder / "run", "--out", out, "--remove", "25%", "--verify", "--json"
    )
    result, before, after = json.loads(printed), np.load(folder / "data.npz"), np.load(out)
    assert (code, [one["rows"] for one in result["verification"].values()]) == (0, [48, 36, 36])
    kept = np.array([any((one == image).all() for one in after["x_train"]) for image in before["x_train"]])
    scores = np.array([int(row["forgetting_score"]) for row in table(folder / "run")])
    assert scores[~kept].max() <= scores[kept].min()
    assert (after["y_train"] == before["y_train"][kept]).all()
    assert (after["x_test"] == before["x_test"]).all()
    assert keeptune.examples.prune(folder / "run", tmp_path / "least.npz", remove="99%").kept == {
        "0": 1,
        "1": 1,
    }
    for taken in folder / "data.npz", folder / "missing" / ".." / "data.npz":
        with pytest.raises(keeptune.InputError, match="written over"):
            keeptune.examples.prune(folder / "run", taken)
    assert (folder / "data.npz").read_bytes() == original


def test_alternation_watches_both_halves(ranked, tmp_path):
    result = keeptune.examples.alternate(ranked[0] / "run", tmp_path, size=100, epochs=2, turns=2)
    assert result.experiments["by forgetting"].halves == ("never forgotten", "forgotten")
    assert [len(one.accuracy) for one in result.experiments.values()] == [5, 5]
    assert "so each half has" in result.warnings[0]
    assert result.data == "data.npz"


@pytest.mark.parametrize("form", ["idx", "folders"])
def test_images_go_back_in_the_form_that_they_came(tmp_path, form):
    (data := tmp_path / "data").mkdir()
    pixels, labels = pictures(12)
    if form == "idx":
        header = b"\0\0\x08\x03" + np.array([12, 16, 16], ">u4").tobytes()
        (data / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(header + pixels.tobytes()))
        write_idx(data / "train-labels-idx1-ubyte.gz", labels.astype(np.uint8))
    for row in range(12) if form == "folders" else ():
        (data / f"={labels[row]}").mkdir(exist_ok=True)
        Image.fromarray(np.stack([pixels[row], pixels[row] // 2, pixels[row]], -1)).save(
            data / f"={labels[row]}" / f"a  {row}.png"
        )
    (data / "LICENSE").write_text("Free.")
    keeptune.examples.rank(data, tmp_path / "run", epochs=2, config={"augment": True, "permute": True})
    assert table(tmp_path / "run")[0]["label"] == ("0" if form == "idx" else "'=0")
    keeptune.examples.prune(tmp_path / "run", tmp_path / "less", remove=0.5)
    assert keeptune.examples.rank(tmp_path / "less", tmp_path / "again", epochs=2).rows == 6
    if form == "folders":
        assert (tmp_path / "less" / "LICENSE").exists()
        assert table(tmp_path / "run")[0]["place"] == str(data / "=0" / "a  0.png")


@pytest.mark.parametrize("ending", ["csv", "tsv", "xlsx", "jsonl.gz", "json", "parquet"])
def test_text_goes_back_in_the_form_that_it_came(tmp_path, ending):
    rows = [
        row | {"text": f"={row['text']}\nline {index}", "other": index}
        for index, row in enumerate(tiny.task(0, 12))
    ]
    rows[2]["text"] = ""
    data = tmp_path / f"data.{ending}"
    if ending in ("csv", "tsv"):
        with data.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.writer(file, "excel" if ending == "csv" else "excel-tab")
            writer.writerows([rows[0].keys(), *(row.values() for row in rows)])
    elif ending == "xlsx":
        book = openpyxl.Workbook()
        book.active.append(["The rows are on the next sheet."])
        sheet = book.create_sheet()
        for cells in [rows[0].keys(), *(row.values() for row in rows)]:
            sheet.append(list(cells))
            for cell in sheet[sheet.max_row]:
                cell.data_type = cell.data_type.replace("f", "s")
        book.save(data)
    elif ending == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), data)
    else:
        lines = gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode())
        data.write_bytes(json.dumps(rows).encode() if ending == "json" else lines)
    keeptune.examples.rank(data, tmp_path / "run", model="words", epochs=2)
    written = table(tmp_path / "run")
    assert [int(row["row"]) for row in written] == [0, 1, *range(3, 12)]
    assert written[2]["text"].startswith("'=") and written[2]["text"].endswith("line 3")
    keeptune.examples.prune(tmp_path / "run", tmp_path / f"less.{ending}", remove="36%")
    left = keeptune.data(tmp_path / f"less.{ending}")
    assert (left.rows, len(left.skipped)) == (7, 1)


def test_an_encoder_and_a_model_from_a_folder(tmp_path, ranked):
    options = {"epochs": 4, "batch_size": 4, "lr": 3e-3, "eval": tiny.task(0, 8, seed=1)}
    assert (
        keeptune.examples.rank(
            tiny.task(0), tmp_path / "text", model=tiny.encoder(tmp_path / "bert"), **options
        )
        .runs[0]
        .test
        == 1
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    ViTForImageClassification(ViTConfig(image_size=24, patch_size=8, num_labels=5, **sizes)).save_pretrained(
        tmp_path / "vit"
    )
    (tmp_path / "vit" / "preprocessor_config.json").write_text('{"size": {"height": 24, "width": 24}}')
    assert (
        keeptune.examples.rank(
            ranked[0] / "data.npz", tmp_path / "images", model=tmp_path / "vit", lr=0.01, **QUICK
        )
        .runs[0]
        .test
        > 0.75
    )
    ViTForImageClassification(ViTConfig(image_size=24, patch_size=8, **sizes)).save_pretrained(
        tmp_path / "vit"
    )
    with pytest.raises(keeptune.InputError, match="the model has changed"):
        keeptune.examples.rank(
            ranked[0] / "data.npz", tmp_path / "images", model=tmp_path / "vit", lr=0.01, **QUICK
        )
    with pytest.raises(keeptune.InputError, match="has changed"):
        keeptune.examples.prune(tmp_path / "images", tmp_path / "less.npz")


def test_weights_that_an_image_model_lacks_are_named(tmp_path, monkeypatch):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    ViTForImageClassification(ViTConfig(image_size=24, patch_size=8, **sizes)).save_pretrained(tmp_path)
    weights, said = load_file(tmp_path / "model.safetensors"), []
    del weights["vit.layernorm.weight"], weights["classifier.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    monkeypatch.setattr("keeptune.progress.warn", said.append)
    image_model(str(tmp_path), (24, 24, 3), 2)
    assert said == [f"{tmp_path} lacks vit.layernorm.weight, which start at random."]


@pytest.mark.parametrize("encoder", [False, True])
def test_labelled_rows_that_are_cut_are_counted(tmp_path, encoder):
    rows = [{"text": "the " * words, "label": label} for words in (2, 3, 20) for label in "ab"]
    model = tiny.encoder(tmp_path / "bert") if encoder else "words"
    result = keeptune.examples.rank(rows, tmp_path / "out", model=model, epochs=2, max_length=16)
    assert [one for one in result.warnings if one.startswith("2 of the 6 rows") and "--max-length 16" in one]


def test_a_language_models_events_are_counted_by_token_and_summed_by_row(tmp_path, base):
    texts = [*tiny.sentences(3, seed=7), "the cat"]
    rows, options = [{"text": text} for text in texts], {"model": base, "epochs": 3, "batch_size": 2}
    keeptune.examples.rank(rows, tmp_path / "still", lr=1e-12, **options)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), tiny.tokenizer()
    for text, row in zip(texts, table(tmp_path / "still"), strict=True):
        ids = torch.tensor([*tokenizer(text)["input_ids"], tokenizer.eos_token_id])
        right = model(ids[None]).logits[0, :-1].argmax(-1) == ids[1:]
        assert [int(row[name]) for name in ("tokens", "learning_events", "forgetting_events")] == [
            len(right),
            right.sum(),
            0,
        ]
    result = keeptune.examples.rank(rows, tmp_path / "wild", lr=0.05, max_length=8, **options)
    events = sum(int(row["forgetting_events"]) for row in table(tmp_path / "wild"))
    assert events >= sum(token.forgetting_events for token in result.tokens) > 0


def test_a_row_that_the_model_cannot_use_stays(tmp_path, base):
    rows = [{"prompt": text, "completion": "the cat"} for text in ("the cat " * 20, "the", "cat")]
    (data := tmp_path / "data.json").write_text(json.dumps(rows))
    assert keeptune.examples.rank(data, tmp_path / "run", model=base, epochs=2, max_length=16).rows == 2
    keeptune.examples.prune(tmp_path / "run", tmp_path / "less.json", remove=0.5)
    assert json.loads((tmp_path / "less.json").read_text()) in ([rows[0], rows[1]], [rows[0], rows[2]])


def test_other_test_rows_make_another_run_and_pruning_needs_none(tmp_path):
    data, test = tmp_path / "data.json", tmp_path / "test.json"
    data.write_text(json.dumps(tiny.task(0, 12)))
    test.write_text(json.dumps(tiny.task(0, 8, seed=1)))
    keeptune.examples.rank(data, tmp_path / "run", model="words", epochs=2, eval=test)
    test.write_text(json.dumps(tiny.task(0, 8, seed=2)))
    with pytest.raises(keeptune.InputError, match="the test data has changed"):
        keeptune.examples.rank(data, tmp_path / "run", model="words", epochs=2, eval=test)
    test.unlink()
    assert keeptune.examples.prune(tmp_path / "run", tmp_path / "less.json", remove=0.5).removed == 6


def test_by_default_no_forgettable_row_goes(ranked, tmp_path, monkeypatch):
    steady = np.load(ranked[0] / "data.npz")["y_train"] == 0
    scores = {"unforgettable": steady, "forgetting_score": 1 * ~steady}
    monkeypatch.setattr(keeptune.ForgettingTracker, "combine", lambda _: scores)
    result = keeptune.examples.prune(ranked[0] / "run", tmp_path / "less.npz")
    assert result.forgettable_removed == 0 < result.removed < steady.sum()


def test_deep_transparent_and_linked_images_keep_their_content(tmp_path):
    for folder in "set/train/deep", "elsewhere", "set/test":
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "set/train/clear").symlink_to(tmp_path / "elsewhere")
    left = np.arange(16) < np.full((16, 1), 8)
    Image.fromarray(np.where(left, 2570, 25700).astype(np.uint16)).save(tmp_path / "set/train/deep/a.png")
    Image.fromarray((left[..., None] * [0, 0, 0, 255]).astype(np.uint8)).save(tmp_path / "elsewhere/a.png")
    images = read_images(tmp_path / "set/train", 16)
    assert images.labels.tolist() == ["clear", "deep"]
    assert images.pixels[:, 0, [0, 15], 0].tolist() == [[0, 128], [10, 100]]
    with pytest.raises(keeptune.InputError, match=r"splits, not classes\. Give .*train, with --eval .*test"):
        keeptune.examples.rank(tmp_path / "set", tmp_path / "run")


def test_bad_images_name_their_cure(tmp_path):
    pixels, labels = pictures(6)
    for arrays, message in [
        ({"x_train": pixels, "y_train": labels[:5]}, r"6 images have labels of shape \[5\]"),
        ({"x_train": pixels, "y_train": labels * 0}, "one class only"),
        ({"x": pixels}, "needs x_train and y_train"),
        ({"x_train": pixels.reshape(6, -1), "y_train": labels}, r"shape \[6, 256\]"),
        ({"x_train": pixels, "y_train": labels.astype(object)}, "not objects"),
    ]:
        np.savez(tmp_path / "data.npz", **arrays)
        with pytest.raises(keeptune.InputError, match=message):
            keeptune.examples.rank(tmp_path / "data.npz", tmp_path / "run")
    (tmp_path / "set" / "cats").mkdir(parents=True)
    (tmp_path / "set" / "cats" / "one.png").write_text("no image")
    with pytest.raises(keeptune.InputError, match=r"one\.png is not a readable image"):
        keeptune.examples.rank(tmp_path / "set", tmp_path / "run")


def test_skipping_joins_what_is_left_of_batches_and_loses_no_row_in_a_checkpoint():
    def batch_of(ids, step=None):
        return Batch({}, torch.ones(len(ids), dtype=torch.long), torch.ones(len(ids)), torch.tensor(ids))

    def trained(stage):
        state = None
        for step in range(stage.steps):
            method = SkipUnforgettable(SkipUnforgettable.Settings(finish=0))
            method.prepare(None, stage)
            method.load_state(state or method.state() | {"streaks": torch.tensor([0] + [0, 2, 2, 2] * 200)})
            batch = method.choose_batch(step, batch_of(list(range(40 * step, 40 * step + 40))))
            if len(batch) and stage.batch_of:
                optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
                method.before_step(step, optimizer)
                rates.append(optimizer.param_groups[0]["lr"])
            yield list(zip(batch.row_ids.tolist(), batch.weights.tolist(), strict=True))
            state = method.state()

    rates = []
    thin, joined = (list(trained(Stage(20, 0, None, None, batch_of=one))) for one in (None, batch_of))
    assert [row for rows in joined for row in rows] == [row for rows in thin for row in rows]
    assert max(map(len, thin)) < 32 <= min(len(rows) for rows in joined[:-1] if rows)
    assert len(rates) < sum(rates) == 20  # each empty step is made up for


def test_skipping_leaves_out_only_settled_rows_and_is_unbiased(ranked, tmp_path):
    method, count = SkipUnforgettable(), 4000
    method.prepare(None, Stage(10, 0, None, None))
    batch = Batch({}, torch.ones(count, dtype=torch.long), torch.ones(count), torch.arange(count))
    # By row id mod 4: settled, forgotten once, just learned, never learned.
    for step, rights in enumerate([[1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0]]):
        method.choose_batch(step, batch)
        method.scale_losses(step, batch, Prediction(None, torch.eye(2)[rights * (count // 4)]))
        method.after_step(step, None)
    chosen = method.choose_batch(4, batch)
    settled = chosen.row_ids % 4 == 0
    assert (int((~settled).sum()), chosen.weights[~settled].unique().tolist()) == (3000, [1])
    assert (int(settled.sum()), float(chosen.weights[settled].sum())) == pytest.approx((200, 1000), rel=0.15)
    assert len(method.choose_batch(9, batch)) == count
    (run,) = keeptune.examples.rank(
        ranked[0] / "data.npz", tmp_path, method="skip-unforgettable", **QUICK
    ).runs
    assert run.trained < ranked[1].runs[0].trained == 6 * 48
