import csv
import io
import os
import pty
import subprocess

import pytest

from tests.jobs import FULL, H200, LORA, write_job
from validation.compare import MEMPLAN

THREE = ["--device", "a100-40gb,h200", "--device", "ascend-910b3"]
NO_OFFLOAD = ["--keep", "offload_optimizer"]
PRICED = ["--total-tokens", "1e9", "--price", "NVIDIA H200=3.5", "--price", "a100-40gb=0.9"]
GLOBAL_BATCH = 4 * 2 * 8  # the example's batch and accumulation, on eight devices


def test_each_option_is_the_best_plan_for_one_global_batch(memplan):
    options = memplan.json("compare", FULL, *THREE, *NO_OFFLOAD)["options"]
    for option in options:
        accumulation = f"gradient_accumulation_steps={GLOBAL_BATCH // 4 // option['devices']}"
        job = ["plan", FULL, accumulation, "--device", option["device"], *NO_OFFLOAD, "--keep", "cutoff_len"]
        assert option["global_batch"] == GLOBAL_BATCH
        assert option["plan"]["report"] == memplan.json(*job, "--devices", option["devices"])["plans"][0]["report"]
    fewest = min(option["devices"] for option in options if option["device"] == "a100-40gb")
    job = ["plan", FULL, "--device", "a100-40gb", *NO_OFFLOAD, "--keep", "cutoff_len,stack", "--devices", fewest // 2]
    assert not memplan.json(*job)["plans"]
    speeds = [option["plan"]["report"]["tokens_per_second"] for option in options]
    assert speeds == sorted(speeds, reverse=True)


def test_the_cheapest_count_is_among_those_tried(memplan):
    job = ["compare", write_job(memplan, finetuning_type="full", cutoff_len=4096, gradient_accumulation_steps=8)]
    job += ["--device", "h100-sxm", "--total-tokens", "2e9", "--price", "h100-sxm=2.4"]
    found, (eight,) = memplan.json(*job), memplan.json(*job, "--devices", 8)["options"]
    costs = [option["cost"] for option in found["options"]]
    assert (costs, found["recommended"]) == (sorted(costs), 0)
    assert costs[0] <= eight["cost"]
    assert {1, 8} <= {option["devices"] for option in found["options"]}


def test_named_counts_share_one_global_batch(memplan):
    options = memplan.json("compare", LORA, *H200, "--devices", "2,3,16")["options"]
    assert {(option["devices"], option["global_batch"]) for option in options} == {(2, 48), (3, 48), (16, 48)}
    for option in options:
        report = option["plan"]["report"]
        assert report["tokens_per_second"] * report["speed"]["step_seconds"] == pytest.approx(48 * 2048)


def test_a_deadline_brings_more_devices_and_rules_out_the_slow(memplan):
    job = ["compare", FULL, *H200, "--total-tokens", "1e9", "--price", "h200=3.5"]
    deadline = min(option["hours"] for option in memplan.json(*job)["options"]) / 1.5
    found = memplan.json(*job, "--deadline", deadline)
    chosen = found["options"][found["recommended"]]
    assert (chosen["devices"], chosen["hours"] <= deadline) == (16, True)
    assert "Recommended: 16 × h200" in memplan.run(*job, "--deadline", deadline).stdout
    assert memplan.json(*job, "--deadline", 0.01)["recommended"] is None


def test_the_network_slows_only_jobs_on_several_nodes(memplan):
    job = ["compare", FULL, *H200, "--devices", "8,16", "--total-tokens", "1e9", "--network"]
    fast, slow = ({one["devices"]: one["hours"] for one in memplan.json(*job, rate)["options"]} for rate in (400, 1.25))
    assert fast[8] == slow[8]
    assert slow[16] > 2 * fast[16]


def test_the_page_stands_alone_and_keeps_names_as_text(memplan):
    memplan.write("card.json", {"like": "h200", "name": "<b>mine</b>"})
    job = ["compare", FULL, "--device", "card.json,h200", "--total-tokens", "1e9", "--price", "h200=3.75"]
    memplan.run(*job, "--deadline", 48, "--html", "options.html")
    page = (memplan.folder / "options.html").read_text()
    for part in (
        "Recommended: ",
        "Qwen3-8B",
        "3.75",
        "48 hours",
        "64 samples a step",
        'aria-label="Cost against time"',
    ):
        assert part in page
    assert ("&lt;b&gt;mine" in page, "<b>mine" in page) == (True, False)


def test_the_whole_catalog_is_compared_alike_on_any_number_of_cores(memplan):
    command = [MEMPLAN, "compare", LORA, "model_name_or_path=Llama-3.2-1B", "--json"]
    one_core = {min(os.sched_getaffinity(0))}
    alone = subprocess.run(
        command, capture_output=True, text=True, preexec_fn=lambda: os.sched_setaffinity(0, one_core)
    )
    assert (alone.stdout, alone.stderr) == (memplan.run(*command[1:]).stdout, "")
    options = {option["device"]: option for option in memplan.json(*command[1:-1])["options"]}
    assert set(options) == {device["name"] for device in memplan.json("devices")["devices"]}
    assert options["t4"]["plan"] is None
    assert "t4 has no bfloat16" in options["t4"]["obstacle"]


def test_hours_and_cost_follow_from_the_speed(memplan):
    job = ["compare", FULL, *THREE, "--devices", 8, *PRICED]
    options = memplan.json(*job)["options"]
    h200 = next(option for option in options if option["device"] == "h200")
    report = h200["plan"]["report"]
    assert h200["hours"] == pytest.approx(1e9 / report["tokens_per_second"] / 3600)
    assert h200["cost"] == pytest.approx(h200["hours"] * 8 * 3.5)
    error = report["speed"]["error_p90"]
    assert h200["cost_range"] == pytest.approx([h200["cost"] * (1 - error), h200["cost"] * (1 + error)])
    assert (options[0]["cost"] <= options[1]["cost"], options[2]["cost"]) == (True, None)
    rows = list(csv.DictReader(io.StringIO(memplan.run(*job, "--csv").stdout)))
    assert (float(rows[0]["cost"]), rows[2]["cost"]) == (pytest.approx(options[0]["cost"], rel=1e-5), "")


def test_a_devices_name_stays_text_in_csv(memplan):
    memplan.write("card.json", {"like": "t4", "name": '=SUM(1,"2")'})
    output = memplan.run("compare", LORA, "--device", "card.json,a40", "--csv").stdout
    header, *rows = csv.reader(io.StringIO(output))
    assert {row[0] for row in rows} == {'\'=SUM(1,"2")', "a40"}
    assert {len(row) for row in rows} == {len(header)}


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
        (["--deadline", 5], "--total-tokens"),
        (["--devices", "8,0"], "--devices"),
        (["--network", 0], "--network"),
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
