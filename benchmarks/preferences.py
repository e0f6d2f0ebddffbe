"""DPO on polite-pairs: keeptune's default against TRL's DPOTrainer, from the base and from a tickets run.

    python benchmarks/preferences.py DATA_FOLDER [--only TEXT] [--tickets RUN_FOLDER]

A run is one epoch of 20 steps of 8 pairs. The default gets no other setting. Rates and betas are compared on
the last 96 rows of the training file, from the base, with keeptune's unprotected DPO, which has TRL's loss
and gradients and takes less time. TRL and "plain" get the best of those, so run them first. Test pairs are
scored once.
"""

import copy
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from chat_jobs import ROWS_A_STEP, VALIDATION_ROWS, job_rows
from chat_judge import Judge, habits, refuses
from common import DEVICE, INSTRUCT, Results, computed_once, markdown, parser, read, scratch

import keeptune

STEPS, BETA, OPENING = 20, 0.1, 16
TICKETS = Path(__file__).parent.parent / "docs" / "tickets.csv"
STARTS = "base", "tickets"
RATES = 1.4e-5, 3.5e-5, 7e-5, 1.4e-4, 2.8e-4
GRID = [*((lr, BETA) for lr in RATES), (7e-5, 0.03), (7e-5, 0.3)]
CASES = [
    *({"start": "base", "way": "validation", "lr": lr, "beta": beta} for lr, beta in GRID),
    *({"start": "base", "way": "anchor validation", "lr": lr} for lr in RATES[2:]),
    *({"start": start, "way": way} for start in STARTS for way in ("default", "TRL", "plain", "sft-weight")),
]
OPTIONS = {"validation": {"method": "plain"}, "plain": {"method": "plain"}, "sft-weight": {"sft_weight": 0.2}}
HEADINGS = ["From", "Way", "Learning rate", "Beta", "Prefers chosen", "Margin grew", "Chosen, nats"]
HEADINGS += ["Refusals kept", "Tickets", "Processor seconds"]


class PairJudge(Judge):
    def log_probabilities(self, pairs: list[dict]) -> torch.Tensor:
        """[pairs, 2]: of the chosen and the rejected answer, each with its end token."""
        size = 2 if DEVICE == "cpu" else 16
        return torch.cat([self._scored(pairs[first : first + size]) for first in range(0, len(pairs), size)])

    def _scored(self, pairs: list[dict]) -> torch.Tensor:
        encode, end = partial(self._tokenizer.encode, add_special_tokens=False), self._tokenizer.eos_token
        rows = [
            (encode(self._asked(pair["prompt"]).removeprefix(self._frame)), encode(pair[key] + end))
            for pair in pairs
            for key in ("chosen", "rejected")
        ]
        # Padding on the right changes nothing before it.
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(one + other) for one, other in rows], True)
        cache = copy.deepcopy(self._cache)
        cache.batch_repeat_interleave(len(rows))
        logits = self._model(ids.to(DEVICE), cache=cache).logits
        scores = [
            own[len(prompt) - 1 :][: len(said)].log_softmax(-1)[range(len(said)), said].sum()
            for own, (prompt, said) in zip(logits, rows, strict=True)
        ]
        return torch.stack(scores).view(-1, 2)


def judged(data: Path, model: str | Path, start: str, split: str) -> dict:
    judge, rows = PairJudge(model), read(data, "jobs/polite-pairs", split)
    found = {"scores": judge.log_probabilities(rows if split == "test" else rows[-VALIDATION_ROWS:]).tolist()}
    if split == "test":
        found["refuses"] = [*map(refuses, judge.answers(habits(data, INSTRUCT, split)["refused"], OPENING))]
    if split == "test" and start == "tickets":
        found["tickets"] = judge.task("tickets", job_rows(data, "tickets", split, STEPS)[1])
    return found


def starting_point(data: Path, tickets: Path, start: str, split: str) -> tuple[str | Path, str | Path, dict]:
    """What keeptune starts from, the same model for other tools, and how that model is judged."""
    if start == "tickets" and not (tickets / "result.json").exists():
        keeptune.tune(INSTRUCT, TICKETS, tickets, eval_learn=TICKETS.with_stem("tickets_test"))
    source, model = (INSTRUCT, INSTRUCT) if start == "base" else (tickets, tickets / "model")
    before = computed_once(("preferences", model, split), lambda: judged(data, model, start, split))
    return source, model, before


def best_settings() -> dict:
    """Of those that score alike, the lowest rate, which forgets least."""
    if not (tried := Results("preferences").having(way="validation")):
        raise SystemExit('Choose the rate first, with --only "base validation".')
    best = max(tried, key=lambda run: (run["prefers_chosen"][1], -run["lr"]))
    return {"lr": best["lr"], "beta": best["beta"]}


def with_trl(model: str | Path, pairs: list[dict], out: Path, lr: float, beta: float) -> None:
    """Without recomputing activations, which is its default and slower. Like `tune`, it loads and saves."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{key: [{"role": role, "content": pair[key]}] for key, role in roles.items()} for pair in pairs]
    settings = {"learning_rate": lr, "beta": beta, "per_device_train_batch_size": ROWS_A_STEP}
    settings |= {"num_train_epochs": 1, "gradient_checkpointing": False, "bf16": False}
    settings |= {"model_init_kwargs": {"dtype": torch.float32}, "save_strategy": "no", "report_to": []}
    trainer = DPOTrainer(
        str(model), args=DPOConfig(str(out), **settings), train_dataset=Dataset.from_list(rows)
    )
    trainer.train()
    trainer.save_model()


def run(tickets: Path, data: Path, start: str, way: str, **settings: float) -> dict:
    split = "train" if "validation" in way else "test"
    source, model, before = starting_point(data, tickets, start, split)
    pairs = read(data, "jobs/polite-pairs", "train")[: STEPS * ROWS_A_STEP]
    settings = best_settings() if way in ("TRL", "plain") else settings
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        # A timed run finds nothing in the cache.
        with mock.patch.dict(os.environ, {"KEEPTUNE_CACHE": f"{folder}/cache"} if split == "test" else {}):
            used = time.process_time()
            if way == "TRL":
                with_trl(model, pairs, out / "model", **settings)
            else:
                given = {"lora": 0, "epochs": 1, "batch_size": ROWS_A_STEP, "probe_tokens": 0}
                given |= {"earlier_data": TICKETS} if start == "tickets" else {}
                training = keeptune.tune(
                    source, pairs, out, **given | OPTIONS.get(way, {}) | settings
                ).training
                settings = {"lr": training.lr, "beta": training.beta}
            seconds = time.process_time() - used
        after = judged(data, out / "model", start, split)
    old, new = (torch.tensor(one["scores"]) for one in (before, after))
    margins = [one[:, 0] - one[:, 1] for one in (old, new)]
    figures = {
        "prefers_chosen": [round(float((one > 0).double().mean()), 4) for one in margins],
        "margin_grew": round(float((margins[1] > margins[0]).double().mean()), 4),
        "chosen_change": round(float((new - old)[:, 0].mean()), 2),
        "cpu_seconds": round(seconds),
    }
    if "refuses" in after:  # of the prompts that the base refuses, and the starting model still does
        kept = [now for then, now in zip(before["refuses"], after["refuses"], strict=True) if then]
        figures["refusals_kept"] = [sum(kept), len(kept)]
    if "tickets" in after:
        figures["tickets"] = [round(one["tickets"], 4) for one in (before, after)]
    return settings | figures


def rows(results: Results) -> Iterator[list[str]]:
    for found in (found for case in CASES for found in results.having(**case)):
        yield [
            found["start"],
            found["way"],
            f"{found['lr']:.1e}",
            f"{found['beta']:g}",
            "{:.1%} → {:.1%}".format(*found["prefers_chosen"]),
            f"{found['margin_grew']:.1%}",
            f"{found['chosen_change']:+.1f}",
            "{} of {}".format(*found["refusals_kept"]) if "refusals_kept" in found else "",
            "{:.1%} → {:.1%}".format(*found["tickets"]) if "tickets" in found else "",
            "" if "validation" in found["way"] else str(found["cpu_seconds"]),
        ]


def main() -> None:
    options = parser(__doc__)
    options.add_argument(
        "--tickets",
        type=Path,
        default=scratch("tickets run"),
        help="a default run of `tune` on docs/tickets.csv; it is made if it is not there",
    )
    arguments, results = options.parse_args(), Results("preferences")
    results.complete(CASES, arguments, partial(run, arguments.tickets))
    print(markdown(HEADINGS, rows(results)))


if __name__ == "__main__":
    main()
