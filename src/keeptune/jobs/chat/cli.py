from typing import Annotated

from typer import Argument, Option

from keeptune.errors import RunError
from keeptune.setup import flags, output


def chat(
    run: Annotated[str, Argument(metavar="RUN", help="A run's folder, or any model, adapter or hub id.")],
    base: Annotated[bool, Option("--base", help="Show the starting model's answers beside them.")] = False,
    base_model: Annotated[
        str | None, Option(metavar="MODEL", help="The same, with a model that you name.")
    ] = None,
    prompt: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Answer this and exit. Repeat it for more turns.")
    ] = None,
    system: Annotated[
        str | None,
        Option(metavar="TEXT", help="In place of the system prompt that the run was trained with."),
    ] = None,
    max_new_tokens: Annotated[int, Option(metavar="N", help="Cut an answer off after N tokens.")] = 1024,
    trust_remote_code: flags.TrustRemoteCode = False,
    json: flags.Json = False,
) -> None:
    """Talk to a tuned model in the terminal."""
    given = dict(locals())
    if json:
        print(output.call("chat", given).model_dump_json(indent=2, ensure_ascii=True))
        return
    try:  # the answers are the result, so they go to standard output as they are written
        output.function("chat")(**output.arguments(given))
    except KeyboardInterrupt:
        raise RunError("Interrupted.") from None
