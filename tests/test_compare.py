import csv
import io
import os
import pty
import subprocess

import pytest

from tests.jobs import FULL, LORA
from validation.compare import MEMPLAN

THREE = ["--device", "a100-40gb,h200", "--device", "ascend-910b3"]
NO_OFFLOAD = ["--keep", "offload_optimizer"]


def test_each_option_is_the_best_plan_on_the_fewest_devices(memplan):
    options = memplan.json("compare", FULL, *THREE, *NO_OFFLOAD)["options"]
    assert [option["device"] for option in options] == ["a100-40gb", "h200", "ascend-910b3"]
    for option in options:
        job = ["plan", FULL, "--device", option["device"], *NO_OFFLOAD, "--keep", "cutoff_len", "--devices"]
        assert option["plan"] == memplan.json(*job, option["devices"])["plans"][0] | {"effects": []}
        assert option["devices"] == 1 or not memplan.json(*job, option["devices"] - 1, "--keep", "stack")["plans"]


def test_the_whole_catalog_is_compared_alike_on_any_number_of_cores(memplan):
    command = [MEMPLAN, "compare", LORA, "model_name_or_path=Llama-3.2-1B", "--json"]
    one_core = {min(os.sched_getaffinity(0))}
    alone = subprocess.run(
        command, capture_output=True, text=True, preexec_fn=lambda: os.sched_setaffinity(0, one_core)
    )
    assert (alone.stdout, alone.stderr) == (memplan.run(*command[1:]).stdout, "")
    options = {option["device"]: option for option in memplan.json(*command[1:-1])["options"]}
    assert list(options) == [device["name"] for device in memplan.json("devices")["devices"]]
    assert options["t4"]["plan"] is None
    assert "t4 has no bfloat16" in options["t4"]["obstacle"]


def test_hours_and_cost_follow_from_the_speed(memplan):
    job = ["compare", FULL, *THREE, "--devices", 8, "--total-tokens", "1e9", "--price", "NVIDIA H200=3.5"]
    a100, h200, _ = memplan.json(*job)["options"]
    assert h200["hours"] == pytest.approx(1e9 / h200["plan"]["report"]["tokens_per_second"] / 3600)
    assert h200["cost"] == pytest.approx(h200["hours"] * 8 * 3.5)
    assert (a100["devices"], a100["cost"]) == (8, None)
    rows = list(csv.DictReader(io.StringIO(memplan.run(*job, "--csv").stdout)))
    assert (rows[0]["cost"], float(rows[1]["cost"])) == ("", pytest.approx(h200["cost"], rel=1e-5))


def test_a_devices_name_stays_text_in_csv(memplan):
    memplan.write("card.json", {"like": "t4", "name": '=SUM(1,"2")'})
    output = memplan.run("compare", LORA, "--device", "card.json,a40", "--csv").stdout
    header, *rows = csv.reader(io.StringIO(output))
    assert rows[0][0] == '\'=SUM(1,"2")'
    assert [len(row) for row in rows] == [len(header)] * 2


def test_sdpa_stands_in_where_flash_attention_does_not_run(memplan):
    job = ["compare", LORA, "bf16=false", "fp16=true", "flash_attn=fa2", "--device", "v100-32gb"]
    job += ["--stack", "flash-attn=2.8.3"]
    assert memplan.json(*job)["options"][0]["plan"]["changes"]["flash_attn"] == "sdpa"


def test_it_exits_1_where_nothing_fits(memplan):
    job = ["compare", FULL, "--device", "l4,a10", "--devices", 1, "--host-memory", 16]
    assert memplan.run(*job).returncode == 1
    assert [option["plan"] for option in memplan.json(*job)["options"]] == [None, None]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["cutoff_len=long"], "cutoff_len"),
        (["--price", "h200=3"], "--total-tokens"),
        (["--total-tokens", 5, "--price", "h200=$3"], "write a name and a number"),
        (["--total-tokens", 5, "--price", "l4=3"], "not among the devices"),
        (["--device-memory", 20], "needs one --device"),
        (["deepspeed=ds_z2_config.json", "resume_from_checkpoint=old"], "as many devices as wrote it"),
    ],
)
def test_bad_input_is_refused_once(memplan, options, cause):
    assert cause in memplan.error("compare", LORA, *THREE, *options)


def test_a_terminal_shows_progress():
    reader, terminal = pty.openpty()
    subprocess.run([MEMPLAN, "compare", LORA, *THREE], stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    assert b"planned 2 of 3 devices" in os.read(reader, 4096)
