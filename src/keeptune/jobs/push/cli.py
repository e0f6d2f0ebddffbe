from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from keeptune.setup import flags, output


def push(
    run: Annotated[Path, Argument(metavar="RUN", help="A run's folder, or a model's.")],
    repo: Annotated[str, Argument(metavar="REPO", help="OWNER/NAME on the hub. It is made if need be.")],
    public: Annotated[bool, Option("--public", help="Let anyone download the model.")] = False,
    json: flags.Json = False,
) -> None:
    """Upload a model and its card to the Hugging Face hub, privately unless told."""
    output.run("push", locals(), {})
