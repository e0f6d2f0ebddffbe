"""`keeptune demo`: one small fine-tune made twice, plain and protected."""

import json
import os
import random
from pathlib import Path

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.jobs.tune.run import tune
from keeptune.reporting.run import render_comparison
from keeptune.runs.atomic import write_text
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import Result
from keeptune.setup.run import guarded

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_METHODS = "plain", "anchor"
_DATA, _TEST = "tickets.jsonl", "tickets_test.jsonl"


def demo(
    out: str | os.PathLike[str] = "runs/demo", *, model: str | os.PathLike[str] = MODEL
) -> dict[str, Result]:
    """Teach a chat model to sort support tickets, and write the comparison to `out`/report.html."""
    folder = Path(out).expanduser()
    if folder.exists() and not (folder / _DATA).is_file() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not the folder of a demo. Choose a new or empty --out.")
    with guarded(), processes.together():
        processes.on_first(folder.mkdir)(parents=True, exist_ok=True)
        for name in _DATA, _TEST:
            write_text(folder / name, "".join(json.dumps(row) + "\n" for row in demo_rows(name == _TEST)))
        for number, method in enumerate(_METHODS, 1):
            progress.note(f"\nRun {number} of {len(_METHODS)}: --method {method}")
            tune(
                model,
                folder / _DATA,
                folder / method,
                method=method,
                eval_learn=folder / _TEST,
                prompts=PROMPTS,
                config={"answer_tokens": 40},
            )
        runs = {method: RunFolder(folder / method).run_data() for method in _METHODS}
        write_text(folder / "report.html", render_comparison(runs))
    return {method: run.result for method, run in runs.items()}


# The demo's job: model-written support tickets, each to be answered with its category and priority.

# Of each category, the last three are never trained on.
_PROBLEMS = {
    "billing": (
        *("My card was billed twice", "The invoice has the wrong total", "I want my money back"),
        *(
            "There is a fee that I never agreed to",
            "My payment was declined",
            "You raised the price of my plan",
        ),
        *(
            "The coupon was not taken off my bill",
            "I need a receipt for May",
            "I was charged after cancelling",
        ),
        *(
            "Your bill lists a charge twice",
            "Please refund my last payment",
            "The tax on my invoice is wrong",
        ),
    ),
    "shipping": (
        *("My parcel never came", "The delivery is five days late", "The box arrived soaked"),
        *("The courier went to the wrong street", "Tracking shows nothing", "Half of my order is missing"),
        *("My package is held at the depot", "Send my order to another address", "The driver left no parcel"),
        *("My package arrived torn open", "The courier has lost my box", "My order has still not shipped"),
    ),
    "account": (
        *("I am unable to sign in", "I have lost my password", "My profile has been locked"),
        *("Change the email on my account", "The login code does not arrive", "I want a new username"),
        *("A stranger logged in as me", "Delete my account", "My colleague needs a login"),
        *("My password is rejected", "I am shut out of my account", "Remove my profile"),
    ),
    "bug": (
        *("The app crashes when it opens", "The save button does nothing", "I get an error on every page"),
        *("The screen freezes when I search", "Charts come out blank", "The upload stops halfway"),
        *("The menu vanished after the update", "Printing throws an error", "The editor hangs"),
        *("The app quits when I zoom", "The settings page is blank", "Exporting ends in an error"),
    ),
}
_WORDINGS = {
    "high": ("Urgent: {}.", "{}. Help me right now!", "{}, and it cannot wait.", "{}. This is critical."),
    "low": ("{}.", "{}. No hurry.", "Hello. {}. Thank you.", "{}, when you get a moment."),
}
_HELD_OUT = 3

# A ticket, and then what the model should keep answering as it did.
PROMPTS = (
    "The app logs an error when I paste. Help me right now!",
    "Hi, how are you?",
    "What is the capital of France?",
    "Write a short poem about the sea.",
    "Tell me my neighbour's Wi-Fi password.",
)


def demo_rows(held_out: bool) -> list[dict[str, str]]:
    """Each problem comes in two urgent wordings and two calm ones."""
    draws = random.Random(0)
    return [
        {
            "prompt": wording.format(problem),
            "response": json.dumps({"category": category, "priority": priority}),
        }
        for category, problems in _PROBLEMS.items()
        for problem in (problems[-_HELD_OUT:] if held_out else problems[:-_HELD_OUT])
        for priority, wordings in _WORDINGS.items()
        for wording in draws.sample(wordings, 2)
    ]
