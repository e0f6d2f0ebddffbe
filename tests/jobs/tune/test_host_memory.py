"""Under FSDP, what each process holds on the host. The test has torchrun run this file with two."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
from peak import peak_bytes
from transformers import AutoConfig, AutoModelForCausalLM

import keeptune
from keeptune.jobs.tune import results, training
from keeptune.models.source import ModelSource
from keeptune.train import loop

SIZES = {"vocab_size": 400, "hidden_size": 128, "num_hidden_layers": 12, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": 384, "num_local_experts": 2}
RUN = {"method": "plain", "steps": 2, "batch_size": 2, "max_length": 16, "lr": 1e-4, "probe_tokens": 0}
RUN |= {"checkpoint_every": 1}
ROWS = [{"text": text} for text in tiny.invoices(8)]
WAYS = {"full": ("mixtral", 0), "lora": ("llama", 4)}
WATCHED = (
    (ModelSource, "load"),
    (training, "trainable"),
    (loop, "save_checkpoint"),
    (results, "collected"),
    (results, "save_model"),
)


def main(folder):
    peaks = {}

    def watched(function, name):
        def call(*arguments, **options):
            made = []
            peak = peak_bytes(lambda: made.append(function(*arguments, **options)))
            peaks[way][name] = max(peak, peaks[way].get(name, 0))
            return made[0]

        return call

    for home, name in WATCHED:
        setattr(home, name, watched(getattr(home, name), name))
    for way, (family, lora) in WAYS.items():
        peaks[way] = {}
        with mock.patch("keeptune.reporting.charts.run_charts", lambda _: []):
            keeptune.tune(folder / family, ROWS, folder / way, lora=lora, fsdp=True, **RUN)
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(peaks))


@pytest.mark.slow
@pytest.mark.usefixtures("no_charts")
def test_no_process_holds_the_whole_model(tmp_path, monkeypatch):
    """The weights are stored in bf16, and experts one by one, so loading has to convert them all."""
    sizes = {}
    for way, (family, _) in WAYS.items():
        network = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(family, **SIZES), dtype=torch.bfloat16
        )
        tiny.save(tmp_path / family, network)
        sizes[way] = 4 * network.num_parameters()
    monkeypatch.setenv("KEEPTUNE_CACHE", str(tmp_path / "cache"))
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    paths = os.pathsep.join([str(Path(tiny.__file__).parent), *sys.path])
    launcher = (
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    )
    ended = subprocess.run(
        [sys.executable, "-m", *launcher, "--local-addr=127.0.0.1", __file__, tmp_path],
        env=os.environ | loopback | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert ended.returncode == 0, ended.stderr[-6000:]
    assert not list((tmp_path / "cache").glob("tmp*"))
    for rank in range(2):
        for way, peaks in json.loads((tmp_path / f"{rank}.json").read_text()).items():
            shares = {name: peak / sizes[way] for name, peak in peaks.items()}
            # On a CPU, the process's own half of the weights is on the host too.
            assert 0.5 <= shares.pop("load") < 0.7 and len(shares) == 4 and max(shares.values()) < 0.5, shares
    for way, (family, lora) in WAYS.items():
        keeptune.tune(tmp_path / family, ROWS, tmp_path / f"{way} alone", lora=lora, **RUN)
        assert tiny.same_weights(tmp_path / way, tmp_path / f"{way} alone", tolerance=1e-3)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
