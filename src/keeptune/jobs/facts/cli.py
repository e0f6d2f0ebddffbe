from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from keeptune.setup import flags, output

app = typer.Typer(
    no_args_is_help=True, help="Teach a model your documents; Train-Attention and its benchmarks."
)

_Model = Annotated[
    str, Argument(metavar="MODEL", help="The learner: a hub id, or the folder of a model or a run.")
]
_Out = Annotated[Path, Option(metavar="DIR", help="Where to write. The same command resumes.")]
_Arms = Annotated[
    list[str] | None, flags.training("NAME", "One to compare; plain by default. Repeatable; a+b is a stack.")
]
_Epochs = Annotated[int | None, flags.training("N", "Passes over the documents.")]
_Lora = Annotated[int | None, flags.training("RANK", "16 by default; 0 trains all weights.")]
_Limit = Annotated[int | None, Option(metavar="N", help="Use at most N facts of each set.")]
_Preset = Annotated[str | None, Option(metavar="NAME", help="published: the paper's settings, for a GPU.")]


@app.command()
def teach(
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="A base or chat model, or an earlier run to revise.")
    ] = None,
    documents: Annotated[
        list[str] | None, Argument(metavar="DOCUMENTS...", help="The folders or files to teach.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run folder: model, scores and report.")
    ] = None,
    writer: Annotated[
        str | None, flags.training("MODEL", "A larger model to write the practice questions.")
    ] = None,
    steps: Annotated[int | None, flags.training("N", "Optimiser steps. More are more practice.")] = None,
    lr: flags.LearningRate = None,
    lora: Annotated[int | None, flags.training("RANK", "64 by default; 0 trains all weights.")] = None,
    adapter: flags.Adapter = False,
    four_bit: flags.FourBit = False,
    anchor_data: flags.AnchorData = None,
    seed: flags.Seed = None,
    checkpoint_every: flags.CheckpointEvery = None,
    log: flags.Log = None,
    eval_learn: Annotated[
        list[str] | None, flags.measuring("[NAME=]FILE", "Your own quiz: questions and answers. Repeatable.")
    ] = None,
    eval_keep: flags.EvalKeep = None,
    probe_tokens: Annotated[
        int | None, flags.measuring("N", "Sample each probe down to N tokens; 0 turns measuring off.")
    ] = None,
    prompts: flags.Prompts = None,
    system: flags.System = None,
    column: flags.Column = None,
    encoding: flags.Encoding = None,
    earlier_data: flags.EarlierData = None,
    no_text: flags.NoText = False,
    keep_rows: flags.KeepRows = False,
    trust_remote_code: flags.TrustRemoteCode = False,
    config: flags.Config = None,
    json: flags.Json = False,
) -> None:
    """Teach MODEL what DOCUMENTS say, and show what it then knows."""
    given = dict(locals())
    from keeptune.jobs.tune.job_file import read_job

    job = given["config"] = read_job(config)
    result = output.call("facts.teach", given)
    out = out or Path(job["out"])
    output.end_run(result, json, out, Model=out / "model")


@app.command("meta-train")
def meta_train(
    model: _Model,
    facts: Annotated[
        str, Argument(metavar="FACTS", help="Fact rows, or rows of document, question and answer.")
    ],
    out: _Out,
    steps: flags.Steps = None,
    batch_size: flags.BatchSize = None,
    lr: flags.LearningRate = None,
    seed: flags.Seed = None,
    checkpoint_every: flags.CheckpointEvery = None,
    max_length: Annotated[
        int | None, flags.reading("N", "Tokens a document; 128 by default. The rest is cut.")
    ] = None,
    preset: _Preset = None,
    column: flags.Column = None,
    encoding: flags.Encoding = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    config: flags.Config = None,
    json: flags.Json = False,
) -> None:
    """Train a scorer that says which tokens of a document are worth learning."""
    output.run("facts.meta_train", locals(), {"Scorer": out})


@app.command()
def show(
    scorer: Annotated[str, Argument(metavar="SCORER", help="The folder of `facts meta-train`.")],
    file: Annotated[str, Argument(metavar="FILE", help="Documents, or facts with theirs.")],
    out: Annotated[Path | None, Option(metavar="FILE.html", help="Also write them as a page.")] = None,
    limit: Annotated[int | None, Option(metavar="N", help="The first N documents; 100 by default.")] = None,
    column: flags.Column = None,
    encoding: flags.Encoding = None,
    json: flags.Json = False,
) -> None:
    """Shade documents by the weight that a scorer gives each token."""
    output.run("facts.show", locals(), {"Page": out} if out else {})


@app.command()
def build(
    model: _Model,
    facts: Annotated[list[str], Argument(metavar="FACTS", help="One or more files of facts.")],
    out: _Out,
    size: Annotated[int | None, Option(metavar="N", help="Facts in each set; 128 by default.")] = None,
    validation_size: Annotated[
        int | None, Option(metavar="N", help="Facts in each validation set; 64 by default.")
    ] = None,
    update: Annotated[bool, Option("--update", help="Replace facts that the model knows.")] = False,
    seed: flags.Seed = None,
    column: flags.Column = None,
    encoding: flags.Encoding = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    config: flags.Config = None,
    json: flags.Json = False,
) -> None:
    """Pre-test a model, and make its sets of facts to learn, to withhold and not to forget."""
    output.run("facts.build", locals(), {"Sets": out})


@app.command()
def run(
    model: _Model,
    sets: Annotated[
        str, Argument(metavar="SETS", help="The folder of `facts build`, or of the official sets.")
    ],
    out: _Out,
    method: _Arms = None,
    scorer: flags.Scorer = None,
    withheld: Annotated[
        str | None, Option(metavar="FILE", help="Similar facts, never trained on, as a control.")
    ] = None,
    lr: Annotated[
        list[float] | None, flags.training("X", "Learning rate. Repeat it to choose on the validation facts.")
    ] = None,
    epochs: _Epochs = None,
    lora: _Lora = None,
    four_bit: flags.FourBit = False,
    batch_size: flags.BatchSize = None,
    seed: flags.Seed = None,
    max_length: flags.MaxLength = None,
    limit: _Limit = None,
    preset: _Preset = None,
    column: flags.Column = None,
    encoding: flags.Encoding = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    config: flags.Config = None,
    json: flags.Json = False,
) -> None:
    """Compare methods on LAMA-CKL, beside guessing and facts that were never read."""
    output.run("facts.run", locals(), {"Report": out / "report.html"})


@app.command()
def periods(
    model: _Model,
    folder: Annotated[
        str,
        Argument(metavar="FOLDER", help="Has probes_P_changed, probes_P_unchanged and text_P for each P."),
    ],
    out: _Out,
    text: Annotated[
        str | None,
        Option("--documents", "--text", metavar="DIR", help="The folder of the text_P files, if not FOLDER."),
    ] = None,
    method: _Arms = None,
    scorer: flags.Scorer = None,
    lr: flags.LearningRate = None,
    epochs: _Epochs = None,
    lora: _Lora = None,
    four_bit: flags.FourBit = False,
    batch_size: flags.BatchSize = None,
    seed: flags.Seed = None,
    max_length: flags.MaxLength = None,
    limit: _Limit = None,
    preset: _Preset = None,
    column: flags.Column = None,
    encoding: flags.Encoding = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    config: flags.Config = None,
    json: flags.Json = False,
) -> None:
    """Compare methods on TemporalWiki: periods in turn, with changed and unchanged facts after each."""
    output.run("facts.periods", locals(), {"Report": out / "report.html"})
