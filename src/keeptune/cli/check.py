from pathlib import Path
from typing import Annotated

from typer import Option

from keeptune.cli import options, output


def check(
    base: options.Base,
    tuned: options.Tuned,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Also write the scores and a report here.")
    ] = None,
    eval_learn: options.EvalLearn = None,
    eval_keep: options.EvalKeep = None,
    prompts: options.Prompts = None,
    lm_eval: Annotated[
        list[str] | None,
        options.measuring(
            "TASKS", "Also compare on lm-eval tasks: names, YAML files or folders. Repeat, or use commas."
        ),
    ] = None,
    lm_eval_limit: Annotated[
        int | None, options.measuring("N", "Use the first N documents of each task.")
    ] = None,
    stress: Annotated[
        str | None,
        options.measuring(
            "FILE",
            "Report how much of what was learned survives a short run on this file. Needs --eval-learn.",
        ),
    ] = None,
    stress_steps: Annotated[int | None, options.measuring("N", "Steps of that run; 30 by default.")] = None,
    probe_tokens: options.ProbeTokens = None,
    budget: Annotated[
        str | None,
        options.measuring(
            "2%", "Exit with 1 if perplexity rises by more, an accuracy falls, or its files break the model."
        ),
    ] = None,
    strict: options.Strict = False,
    max_length: options.MaxLength = None,
    system: options.System = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    no_text: options.NoText = False,
    trust_remote_code: options.TrustRemoteCode = False,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Show what TUNED forgot of BASE. With --budget, it is a gate for CI."""
    result = output.call("check", locals() | {"lm_eval": ",".join(lm_eval) if lm_eval else None})
    output.show_result(result, json, {"Report": out / "report.html"} if out else {})
    if out:
        output.show_privacy(out, json)
    output.exit_if_over_budget(result)
