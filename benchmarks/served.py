"""What 16, 8 and 4 bits cost the tutorial's model in Ollama, and what the import with no template costs it.

    python benchmarks/served.py RUN [--only TEXT]

RUN is the tutorial's run folder. `ollama` and `llama-quantize` must be on the PATH. The script starts an
Ollama of its own, on loopback.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import urllib3
from common import INSTRUCT, Results, markdown

import keeptune

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))

from serving import ollama  # noqa: E402

BARE = "no template"


def run(folder: Path, weights: str) -> dict:
    with tempfile.TemporaryDirectory() as temporary, ollama(Path(temporary, "home")) as (url, create):
        out, size = Path(temporary, "export"), None
        if weights == BARE:
            out.mkdir()
            (out / "Modelfile").write_text(f"FROM {folder.resolve() / 'model'}")
        else:
            size = keeptune.export(
                folder, out, to="ollama", quantize=None if weights == "f16" else weights
            ).size
        create("tickets", out / "Modelfile")
        served = keeptune.check(
            INSTRUCT, folder, eval_learn=ROOT / "docs/tickets_test.csv", served=url
        ).served
        version = urllib3.request("GET", f"{url}/api/version").json()["version"]
    shares = {"task": served.task, "spillover": served.spillover, **served.behaviour.passed}
    return served.model_dump(include={"passed", "cause", "gaps", "prompts", "same"}) | {
        "bytes": size,
        "local_served": {name: [round(one.before, 4), round(one.after, 4)] for name, one in shares.items()},
        "ollama": version,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", metavar="RUN", type=Path)
    parser.add_argument("--only", default="")
    parser.set_defaults(workers=1)
    results = Results("served")
    results.complete([{"weights": one} for one in ("f16", "q8_0", "q4_k_m", BARE)], parser.parse_args(), run)

    def shares(found: dict, side: int) -> list[str]:
        return [
            f"{found['local_served'][name][side]:.1%}" for name in ("task", "spillover", "declining", "json")
        ]

    rows = [["local, fp32", "", *shares(results[0], 0), "", ""]] + [
        [
            found["weights"],
            f"{found['bytes'] / 1e6:.0f} MB" if found["bytes"] else "",
            *shares(found, 1),
            f"{found['same']} of {found['prompts']}",
            "passes" if found["passed"] else f"fails: {found['cause']}",
        ]
        for found in results
    ]
    print(
        markdown(["Weights", "Size", "Task", "Spill-over", "Declines", "JSON", "Same answers", "Check"], rows)
    )


if __name__ == "__main__":
    main()
