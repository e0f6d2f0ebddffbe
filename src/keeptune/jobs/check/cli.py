from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from keeptune.setup import flags, output


def check(
    base: flags.Base,
    tuned: flags.Tuned,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Also write the scores and a report here.")
    ] = None,
    eval_learn: flags.EvalLearn = None,
    eval_keep: flags.EvalKeep = None,
    prompts: flags.Prompts = None,
    lm_eval: Annotated[
        list[str] | None,
        flags.measuring(
            "TASKS", "Also compare on lm-eval tasks: names, YAML files or folders. Repeat, or use commas."
        ),
    ] = None,
    lm_eval_limit: Annotated[
        int | None, flags.measuring("N", "Use the first N documents of each task.")
    ] = None,
    served: Annotated[
        str | None,
        flags.measuring("URL", "Also ask this OpenAI-compatible server. Exit with 1 if it does worse."),
    ] = None,
    served_model: Annotated[
        str | None, flags.measuring("NAME", "TUNED's name on that server, if it has several models.")
    ] = None,
    stress: Annotated[
        str | None,
        flags.measuring(
            "FILE",
            "Report how much of what was learned survives a short run on this file. Needs --eval-learn.",
        ),
    ] = None,
    stress_steps: Annotated[int | None, flags.measuring("N", "Steps of that run; 30 by default.")] = None,
    four_bit: Annotated[bool, Option("--4bit", help="Load each model in 4 bits, with bitsandbytes.")] = False,
    probe_tokens: flags.ProbeTokens = None,
    budget: Annotated[
        str | None,
        flags.measuring(
            "2%", "Exit with 1 if perplexity rises by more, an accuracy falls, or its files break the model."
        ),
    ] = None,
    strict: flags.Strict = False,
    max_length: flags.MaxLength = None,
    system: flags.System = None,
    column: flags.Column = None,
    encoding: flags.Encoding = None,
    no_text: flags.NoText = False,
    trust_remote_code: flags.TrustRemoteCode = False,
    config: flags.Config = None,
    json: flags.Json = False,
) -> None:
    """Show what TUNED forgot of BASE. With --budget, it is a gate for CI."""
    result = output.call("check", locals() | {"lm_eval": ",".join(lm_eval) if lm_eval else None})
    output.end_run(result, json, out)
    if result.served and not result.served.passed:
        raise Exit(output.OVER_BUDGET)
