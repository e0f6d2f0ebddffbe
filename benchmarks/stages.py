"""Music, math and smiles in turn, each run starting from the last: how much of each gain is left.

    python benchmarks/stages.py DATA_FOLDER [--only TEXT]

Each stage follows the protocol in common.py. A gain is the drop of loss on the domain's test rows
during its own stage.
"""

import shutil
from pathlib import Path

from common import DOMAINS, SMOL, TRAINING, Results, markdown, parser, probes, scratch, training_rows

import keeptune


def run(data: Path, method: str) -> dict:
    folder, model, general = scratch("stages", method), SMOL, []
    for domain in DOMAINS:
        given = TRAINING | probes(data, SMOL, domain) | {"text": True}
        result = keeptune.tune(model, training_rows(data, domain), folder / domain, method=method, **given)
        model = folder / domain
        general.append(round(result.probes["general"].change, 4))
    shutil.rmtree(folder)
    line = [stage.model_dump(include={"loss_before", "losses", "kept"}) for stage in result.line]
    return {"line": dict(zip(DOMAINS, line, strict=True)), "general_by_stage": general}


def main() -> None:
    arguments = parser(__doc__).parse_args()
    results = Results("stages")
    results.complete([{"method": "anchor"}, {"method": "plain"}], arguments, run)
    rows = [
        [
            f"`{found['method']}`",
            *(
                f"{one['loss_before'] - one['losses'][0]:.3f}, {one['kept']:.1%}"
                for one in found["line"].values()
            ),
            f"{sum(found['general_by_stage']):.3f}",
        ]
        for found in results
    ]
    print(markdown(["Method", *(f"{domain}: gain, share kept" for domain in DOMAINS), "Forgot in all"], rows))


if __name__ == "__main__":
    main()
