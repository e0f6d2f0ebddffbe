import multiprocessing
from collections import defaultdict

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

import keeptune
from keeptune import ForgettingTracker


def stream(seed, calls=150, classes=3):
    """Batches of 12 ids in which some repeat, and some labels are to be ignored."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(calls):
        ids = torch.randint(12, (int(torch.randint(1, 6, (), generator=generator)),), generator=generator)
        labels = (ids % 3).masked_fill(torch.rand(len(ids), generator=generator) < 0.1, -100)
        logits = torch.randn(len(ids), classes, generator=generator)
        logits[:, :3] += 3 * torch.eye(3)[ids % 3] * (ids[:, None] - 2).clamp(min=-9) ** 3 / 8
        yield ids, logits, labels


def naive(calls):
    """The paper's rules, an example at a time."""
    seen = defaultdict(list)
    for ids, logits, labels in calls:
        for example, row, label in zip(ids.tolist(), logits.double(), labels.tolist(), strict=True):
            if label >= 0:
                others, error = (
                    torch.cat([row[:label], row[label + 1 :]]),
                    row.softmax(0) - (torch.arange(len(row)) == label).double(),
                )
                seen[example].append(
                    (row.argmax() == label, row[label] - others.max(), error.norm(), row.softmax(0)[label])
                )
    columns = defaultdict(list)
    for example in sorted(seen):
        right, margins, errors, shares = np.array(seen[example], float).T
        events = int((np.diff(right) < 0).sum())
        found = {
            "presentations": len(right),
            "forgetting_events": events,
            "forgetting_score": events if right.any() else len(right),
            "learning_events": (np.diff(right, prepend=0) > 0).sum(),
            "first_learned": right.argmax() + 1 if right.any() else np.nan,
            "never_learned": not right.any(),
            "unforgettable": right.any() and not events,
            "margin": margins[-1],
            "aum": margins.mean(),
            "el2n": errors.mean(),
            "confidence": shares.mean(),
            "variability": shares.std(),
        }
        for name, value in found.items():
            columns[name].append(value)
    return columns


def fed(tracker, calls):
    for call in calls:
        tracker.update(*call)
    return tracker


def agree(scores, expected):
    assert scores.keys() == expected.keys()
    for name, column in scores.items():
        np.testing.assert_allclose(
            column.astype(float), np.array(expected[name], float), 1e-4, 2e-3, err_msg=name
        )


@pytest.mark.parametrize(("size", "classes"), [(12, 3), (None, 3), (12, 6000)])
def test_it_equals_a_naive_count(size, classes):
    calls = list(stream(0, 150 if classes == 3 else 60, classes))
    expected = naive(calls)
    assert any(expected["unforgettable"]) and max(expected["forgetting_events"]) > 0
    assert classes == 3 or any(expected["never_learned"])
    agree(fed(ForgettingTracker(size), calls).scores(), expected)


def test_it_keeps_copies_and_resumes(tmp_path):
    calls, tracker = list(stream(1)), ForgettingTracker()
    for ids, logits, labels in calls[:70]:
        reused = ids.clone(), logits.clone().requires_grad_(), labels.clone()
        tracker.update(*reused)
        for tensor in reused:
            tensor.detach().zero_()
    tracker.save(tmp_path / "tracker")
    agree(fed(ForgettingTracker.load(tmp_path / "tracker"), calls[70:]).scores(), naive(calls))


def test_over_seeds_never_learned_counts_within_each_run():
    def run(*histories):
        tracker = ForgettingTracker(len(histories))
        for rights in zip(*histories, strict=True):
            tracker.update(range(len(rights)), torch.eye(2)[list(rights)], [1] * len(rights))
        return tracker

    scores = ForgettingTracker.combine(
        [run([0, 1, 1], [1, 0, 1], [0, 0, 0]), run([1, 1, 1], [1, 1, 0], [0, 1, 1])]
    )
    assert scores["forgetting_score"].tolist() == [0, 2, 3]
    assert scores["unforgettable"].tolist() == [True, False, False]
    assert scores["first_learned"].tolist() == [1.5, 1, 2]


def test_shards_merge_unless_they_overlap():
    calls = list(stream(2))
    shards = [
        fed(ForgettingTracker(), ([one[call[0] % 2 == part] for one in call] for call in calls))
        for part in (0, 1)
    ]
    agree(ForgettingTracker.merge(shards).scores(), naive(calls))
    with pytest.raises(keeptune.InputError, match="distributed=True"):
        ForgettingTracker.merge([shards[0], shards[0]])


def _one_process(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", world_size=2, rank=rank)
    tracker = fed(ForgettingTracker(12, distributed=True), list(stream(3))[rank::2])
    tracker.save(folder / str(rank))
    if rank == 0:  # as the Trainer's first process does
        tracker.save(folder / "alone")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_processes_that_share_examples_count_as_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=_one_process, args=(rank, tmp_path), daemon=True) for rank in (0, 1)]
    for process in processes:
        process.start()
    for rank, process in enumerate(processes):
        process.join(60)
        agree(ForgettingTracker.load(tmp_path / str(rank)).scores(), naive(stream(3)))
    agree(ForgettingTracker.load(tmp_path / "alone").scores(), naive(stream(3)))


def test_saving_never_takes_a_folders_place(tmp_path):
    (tmp_path / "model.pt").write_text("weights")
    with pytest.raises(keeptune.InputError, match="is a folder"):
        ForgettingTracker(2).save(tmp_path)
    assert (tmp_path / "model.pt").exists()


def test_it_never_asks_the_device_for_a_value():
    """A tensor on the meta device has none to give."""
    tracker = ForgettingTracker(12)
    for call in stream(4):
        tracker.update(*(one.to("meta") for one in call))
    assert tracker._tables["forgetting"].is_meta


def test_bad_calls_name_their_cure():
    with pytest.raises(keeptune.InputError, match=r"not \[2\], \[3, 4\]"):
        ForgettingTracker().update([0, 1], torch.zeros(3, 4), [0, 0, 0])
    with pytest.raises(keeptune.InputError, match="outside 0 to 1"):
        fed(ForgettingTracker(2), [([2], torch.zeros(1, 2), [0])]).scores()


@pytest.mark.parametrize("with_ids", [False, True])
def test_the_callback_counts_each_row_under_its_own_id(tmp_path, with_ids):
    folder = tiny.encoder(tmp_path / "bert")
    tokenizer, model = (
        AutoTokenizer.from_pretrained(folder),
        AutoModelForSequenceClassification.from_pretrained(folder),
    )
    rows = [
        dict(tokenizer("a dog " * (row + 1)), label=row % 2) | ({"example_id": row} if with_ids else {})
        for row in range(7)
    ]
    calls = []

    def record(model, _, options, output):
        lengths = options["attention_mask"].sum(1).tolist()
        ids = torch.tensor([[len(row["input_ids"]) for row in rows].index(length) for length in lengths])
        if model.training:
            calls.append((ids, output.logits.detach(), options["labels"]))

    model.register_forward_hook(record, with_kwargs=True)
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 4}
    arguments = TrainingArguments(
        tmp_path, learning_rate=0.02, save_steps=4, remove_unused_columns=False, use_cpu=True, **sizes
    )
    callback = keeptune.TrackerCallback()
    trainer = Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer, callbacks=[callback])
    trainer.train()
    whole = naive(calls)
    agree(callback.tracker.scores(), whole)
    assert whole["presentations"] == [4] * 7
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert callback.tracker.scores()["presentations"].tolist() == [4] * 7


def test_the_callback_refuses_ids_out_of_range_after_one_step(tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(tiny.encoder(tmp_path / "bert"))
    rows = [{"input_ids": [5, 6, 7], "labels": row % 2, "example_id": 100 + row} for row in range(4)]
    arguments = TrainingArguments(tmp_path, max_steps=20, remove_unused_columns=False, use_cpu=True)
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[keeptune.TrackerCallback()])
    with pytest.raises(keeptune.InputError, match="outside 0 to 3"):
        trainer.train()
    assert trainer.state.global_step == 1
