from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import keeptune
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
    with output.running():
        result = keeptune.check(
            base,
            tuned,
            out=out,
            eval_learn=eval_learn or None,
            eval_keep=eval_keep,
            prompts=prompts,
            lm_eval=lm_eval,
            lm_eval_limit=lm_eval_limit,
            stress=stress,
            stress_steps=stress_steps,
            probe_tokens=probe_tokens,
            max_length=max_length,
            budget=budget,
            strict=strict or None,
            text=False if no_text else None,
            system=system,
            columns=options.column_map(column),
            encoding=encoding,
            trust_remote_code=trust_remote_code or None,
            config=config,
        )
    output.show_result(result, json, {"Report": out / "report.html"} if out else {})
    output.exit_if_over_budget(result)
