from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from keeptune.cli import options, output


def check(
    base: Annotated[str, Argument(help="The model before: a hub id or a folder.")],
    tuned: Annotated[str, Argument(help="The model or adapter after, made by any tool.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Also write the scores and a report here.")
    ] = None,
    eval_learn: options.EvalLearn = None,
    eval_keep: options.EvalKeep = None,
    prompts: options.Prompts = None,
    lm_eval: options.LmEval = None,
    lm_eval_limit: options.LmEvalLimit = None,
    stress: options.Stress = None,
    stress_steps: options.StressSteps = None,
    probe_tokens: options.ProbeTokens = None,
    budget: options.Budget = None,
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
    result = output.call("check", locals())
    output.show_result(result, json, {"Report": out / "report.html"} if out else {})
    output.exit_if_over_budget(result)
