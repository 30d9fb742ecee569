"""What `plan --out` writes starts the planned job, and harms nothing."""

import json
import subprocess

import pytest

from tests.jobs import A100, EIGHT_A100, H200, deepspeed, warning_ids, write_job

SMALL = "Qwen3-0.6B"
SECRET = "not-a-real-one"


def launched(memplan, folder="plan", **variables):
    """The variables that the trainer would get, and its arguments under ARGS."""
    memplan.write("bin/llamafactory-cli", '#!/bin/sh\nenv; echo "ARGS=$*"; test -e "$2"\n').chmod(0o755)
    environment = {"PATH": f"{memplan.folder}/bin:/usr/bin:/bin"} | variables
    run = subprocess.run(
        ["sh", f"{folder}/launch.sh"], capture_output=True, text=True, env=environment, cwd=memplan.folder
    )
    return dict(line.split("=", 1) for line in run.stdout.splitlines()) if run.returncode == 0 else run.stderr


def plan(memplan, *options):
    return memplan.json("plan", "job.yaml", "--goal", "change", "--out", "plan", *options)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_nodes_meet_at_one_port_and_each_needs_its_rank(memplan):
    write_job(memplan, SMALL)
    plan(memplan, *H200, "--devices", 12)
    seen = launched(memplan, NODE_RANK="1", MASTER_ADDR="first")
    assert [seen[name] for name in ("NNODES", "NPROC_PER_NODE", "MASTER_PORT")] == ["2", "6", "29500"]
    assert launched(memplan, NODE_RANK="1", MASTER_ADDR="first", MASTER_PORT="7")["MASTER_PORT"] == "7"
    assert "NODE_RANK" in launched(memplan, MASTER_ADDR="first")
    assert "do not divide" in memplan.error("plan", "job.yaml", *H200, "--devices", 9, "--out", "nine")


def test_the_callers_variables_do_not_change_the_job(memplan):
    write_job(memplan, SMALL)
    plan(memplan, *H200)
    stale = {"FORCE_TORCHRUN": "1", "USE_MCA": "1", "PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:32", "NODE_RANK": "3"}
    seen = launched(memplan, CUDA_VISIBLE_DEVICES="4,5", **stale)
    assert seen["CUDA_VISIBLE_DEVICES"] == "4" and not set(stale) & set(seen)


def test_the_devices_and_the_allocator_of_a_pasted_command_stay(memplan):
    write_job(memplan, SMALL)
    line = "CUDA_VISIBLE_DEVICES=2,3,5 PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:64"
    line += " torchrun --nproc_per 2 src/train.py job.yaml"
    memplan.json("plan", *H200, "--out", "plan", "--", line)
    seen = launched(memplan)
    assert [seen[name] for name in ("CUDA_VISIBLE_DEVICES", "NPROC_PER_NODE", "OPTIM_TORCH")] == ["2,3", "2", "0"]
    assert seen["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64"


def test_a_folder_with_a_space_reaches_the_trainer_under_a_plain_name(memplan):
    job = write_job(memplan, SMALL, deepspeed=deepspeed(stage=2))
    memplan.json("plan", job, *H200, "--devices", 2, "--out", "run #2")
    command, config, override = launched(memplan, "run #2")["ARGS"].split()
    with open(override.removeprefix("deepspeed=")) as file:
        assert "zero_optimization" in json.load(file)
    assert (command, config.rsplit("/")[-1]) == ("train", "train.yaml")


@pytest.mark.parametrize("name", ["train.yaml", "launch.sh", "requirements.txt"])
def test_a_file_that_memplan_did_not_write_stays(memplan, name):
    mine = memplan.write(f"plan/{name}", "# mine\n")
    assert "did not write" in memplan.error("plan", write_job(memplan, SMALL), *H200, "--out", "plan")
    assert (mine.read_text(), names_in(mine.parent)) == ("# mine\n", [name])


@pytest.mark.parametrize("option", ["--html", "--dot", "--snapshot"])
def test_a_picture_replaces_only_an_earlier_one(memplan, option):
    job = ["check", write_job(memplan, SMALL), *H200, option]
    assert [memplan.run(*job, "picture").returncode for _ in range(2)] == [0, 0]
    mine = memplan.write("notes", "mine")
    assert "did not write" in memplan.error(*job, "notes") and mine.read_text() == "mine"


def test_a_new_plan_removes_stale_files_and_keeps_a_copy_of_edits(memplan):
    folder = memplan.folder / "plan"
    write_job(memplan, SMALL, deepspeed=deepspeed(stage=2))
    plan(memplan, *H200)
    memplan.write("plan/accelerate.yaml", "# mine\n")
    write_job(memplan, SMALL)
    plan(memplan, *H200)
    assert names_in(folder) == ["accelerate.yaml", "launch.sh", "requirements.txt", "train.yaml"]
    edited = (folder / "train.yaml").read_text() + "template: qwen3\n"
    memplan.write("plan/train.yaml", edited)
    assert "train.yaml.bak" in memplan.run("plan", "job.yaml", *H200, "--out", "plan").stdout
    assert (folder / "train.yaml.bak").read_text() == edited


def test_a_folder_of_the_first_release_is_replaced_and_nothing_of_it_is_lost(memplan):
    opening = "#!/bin/sh\n# Run this from the folder that the config's relative paths start in.\n"
    old = {"launch.sh": opening + "set -eu\n", "train.yaml": "stage: sft\n", "ds_config.json": "{}\n"}
    for name, text in old.items():
        memplan.write(f"plan/{name}", text)
    write_job(memplan, SMALL)
    plan(memplan, *H200)
    assert {name: (memplan.folder / "plan" / f"{name}.bak").read_text() for name in old} == old
    assert not (memplan.folder / "plan/ds_config.json").exists()


def test_a_secret_stays_with_its_owner_and_out_of_reports(memplan):
    job = write_job(memplan, SMALL, hf_hub_token=SECRET, my_api_key=SECRET)
    variables = ["--env", f"HF_TOKEN={SECRET}", "--env", f"https_proxy=http://me:{SECRET}@proxy"]
    for more in (["--json"], ["--html", "page.html"], ["--stack", "llamafactory=0.9.5"], [f"hub_token:{SECRET}"]):
        run = memplan.run("plan", job, *more, *H200, *variables, "--out", "plan")
        assert SECRET not in run.stdout + run.stderr
    assert SECRET not in (memplan.folder / "page.html").read_text()
    for name in ("train.yaml", "launch.sh"):
        path = memplan.folder / "plan" / name
        assert SECRET in path.read_text() and path.stat().st_mode & 0o077 == 0


def test_a_copy_is_no_more_readable_than_its_original(memplan):
    (memplan.folder / write_job(memplan, SMALL)).chmod(0o600)
    plan(memplan, *H200)
    assert (memplan.folder / "plan/train.yaml").stat().st_mode & 0o777 == 0o600


def test_a_checkpoint_in_the_output_folder_pins_what_resuming_needs(memplan):
    job = write_job(memplan, finetuning_type="full", cutoff_len=8192, deepspeed="ds_z2_config.json")

    def stages(*more):
        plans = memplan.json("plan", job, *more, "--device", "a100-40gb", "--devices", 8)["plans"]
        return {plan["changes"].get("zero_optimization.stage", 2) for plan in plans}

    assert 3 in stages()
    memplan.write("saves/checkpoint-500/trainer_state.json", "{}")
    assert stages() <= {2} and 3 in stages("overwrite_output_dir=true")
    assert "resumes_from_checkpoint" in warning_ids(memplan.json("check", job, *EIGHT_A100))


def test_a_shorter_cutoff_does_not_leave_the_saved_tokens_in_use(memplan):
    write_job(memplan, cutoff_len=131072, tokenized_path="tokens")
    changes = plan(memplan, "--device", "rtx-4090", "--keep", "deepspeed")["plans"][0]["changes"]
    assert changes["cutoff_len"] < 131072 and changes["tokenized_path"] is None
    assert "\ntokenized_path" not in (memplan.folder / "plan/train.yaml").read_text()


def test_megatron_is_planned_only_for_its_models_and_with_its_real_source(memplan):
    def plans(model):
        job = write_job(memplan, model, finetuning_type="full", gradient_accumulation_steps=8)
        return memplan.json("plan", job, *A100, "--devices", 16, "--allow", "megatron")["plans"]

    assert not any("USE_MCA" in plan["env"] for plan in plans("Qwen1.5-MoE-A2.7B"))
    packages = next(plan["packages"] for plan in plans("Qwen3-8B") if "USE_MCA" in plan["env"])
    assert packages[0].startswith("mcore_adapter @ git+https://github.com/alibaba/ROLL.git")
