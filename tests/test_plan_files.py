import json
import os
import subprocess

import pytest
import yaml

from tests.jobs import A100, EIGHT_A100, FULL, LORA
from tests.test_plan import written

COMMENTED = """\
### 模型
model_name_or_path: Qwen/Qwen3-8B  # or a folder
my_own_key: [1,
  2]
run_name: "a # b"   # quoted

### train
finetuning_type: full
bf16: True
per_device_train_batch_size: 8 # was 4
evaluation_strategy: "no"  # old name
cutoff_len: 8192
learning_rate: 1.0e-5
deepspeed:  # inline
  train_batch_size: auto
  # the stage
  zero_optimization: {stage: 0}
do_train: true
"""


@pytest.mark.parametrize(
    "saved", [COMMENTED, "\ufeff" + COMMENTED.replace("\n", "\r\n"), COMMENTED.replace("\n", "\r"), COMMENTED.rstrip()]
)
def test_only_the_changed_lines_are_rewritten(memplan, saved):
    memplan.write("job.yaml", saved)
    kept = "enable_liger_kernel,flash_attn,disable_gradient_checkpointing"
    changes = memplan.json("plan", "job.yaml", *EIGHT_A100, "--keep", kept, "--out", "out")["plans"][0]["changes"]
    batch = changes["per_device_train_batch_size"]
    expected = COMMENTED.replace(": 8 #", f": {batch} #").replace("evaluation_strategy", "eval_strategy")
    expected = expected.replace("deepspeed:", f"deepspeed: {memplan.folder}/out/ds_config.json")
    expected = expected.replace("  train_batch_size: auto\n", "").replace("  zero_optimization: {stage: 0}\n", "")
    expected += f"\n### added by memplan\ngradient_accumulation_steps: {8 // batch}\n"
    assert (memplan.folder / "out" / "train.yaml").read_text() == expected


@pytest.mark.parametrize(
    "text",
    [
        "{model_name_or_path: Qwen3-8B, bf16: true, per_device_train_batch_size: 64, seed: 64}",
        "model_name_or_path: Qwen3-8B\nbf16: true\nper_device_train_batch_size: &n 64\nseed: *n\n",
    ],
)
def test_a_file_that_cannot_be_edited_by_line_keeps_its_meaning(memplan, text):
    changes = memplan.json("plan", memplan.write("job.yaml", text), *A100, "--out", "out")["plans"][0]["changes"]
    assert changes["per_device_train_batch_size"] < 64
    assert written(memplan) == {"model_name_or_path": "Qwen3-8B", "bf16": True, "seed": 64, "do_train": True} | changes


@pytest.mark.parametrize("job", [[FULL, *EIGHT_A100], [LORA, *A100]])
def test_the_deepspeed_json_alone_goes_to_standard_output(memplan, job):
    run = memplan.run("plan", *job, "--print", "deepspeed", "--out", "out")
    assert (run.returncode, run.stdout) == (0, (memplan.folder / "out" / "ds_config.json").read_text())
    assert f"Plan: ZeRO-{json.loads(run.stdout)['zero_optimization']['stage']}" in run.stderr


def test_nothing_is_printed_where_no_plan_fits(memplan):
    run = memplan.run("plan", FULL, "--device", "rtx-4090", "--host-memory", 16, "--print", "deepspeed")
    assert (run.returncode, run.stdout) == (1, "")


@pytest.mark.parametrize("folder", [".", "new/..", "link"])
def test_an_input_is_never_overwritten(memplan, folder):
    config = memplan.write("train.yaml", FULL.read_text())
    (memplan.folder / "link").symlink_to(memplan.folder)
    assert "would overwrite" in memplan.error("plan", "train.yaml", *EIGHT_A100, "--out", folder)
    assert config.read_text() == FULL.read_text()
    assert not (memplan.folder / "ds_config.json").exists()


def test_nothing_is_written_if_one_file_cannot_be(memplan):
    (memplan.folder / "out" / "launch.sh").mkdir(parents=True)
    assert "launch.sh is a folder" in memplan.error("plan", FULL, *EIGHT_A100, "--out", "out")
    assert os.listdir(memplan.folder / "out") == ["launch.sh"]


def test_users_text_survives_in_the_config_and_the_launch_script(memplan):
    values = {"run_name": "no", "default_system": '你好: "a" # b\n$(c)', "hub_revision": "0123", "adam_epsilon": 1e-08}
    config = memplan.write("job.json", yaml.safe_load(FULL.read_text()) | values)
    text = "it's $(touch hit) `touch hit`"
    memplan.json("plan", config, *EIGHT_A100, "--env", f"NOTE={text}", "--out", "out")
    assert written(memplan).items() >= values.items()

    memplan.write("bin/llamafactory-cli", '#!/bin/sh\nprintf "%s\\n" "$NOTE" "$NPROC_PER_NODE" "$@"\n').chmod(0o755)
    path = {"PATH": f"{memplan.folder}/bin:{os.environ['PATH']}"}
    run = subprocess.run(["out/launch.sh"], cwd=memplan.folder, env=path, capture_output=True, text=True, check=True)
    out = memplan.folder / "out"
    assert run.stdout.splitlines() == [text, "8", "train", f"{out}/train.yaml", f"deepspeed={out}/ds_config.json"]
