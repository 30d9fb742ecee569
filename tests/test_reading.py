"""The job that is simulated is the one that the trainer would read."""

import json
import resource
import subprocess

import pytest

from tests.jobs import A100, EIGHT_A100, GIB, H200, QWEN_PARAMETERS, deepspeed, warning_ids, write_job, write_model
from validation import differential
from validation.cases import ROOT, read_cases
from validation.compare import MEMPLAN

BARE = ["model_name_or_path=Qwen3-8B", "bf16=true", "per_device_train_batch_size=1"]


def test_a_report_says_what_was_simulated_and_what_was_assumed(memplan):
    job = memplan.json("check", *BARE, *H200)["job"]
    assumed = job.pop("assumed")
    assert job == {
        "trainer": "llamafactory",
        "objective": "sft",
        "tuning": "lora",
        "max_length": 2048,
        "micro_batch": 1,
        "backend": "none",
    }
    assert {"stage", "finetuning_type", "cutoff_len", "lora_rank"} <= set(assumed)
    assert not {"bf16", "per_device_train_batch_size", "model_name_or_path"} & set(assumed)
    first = memplan.run("check", *BARE, *H200).stdout.splitlines()[0]
    assert (
        first
        == "Job: LLaMA-Factory sft* of Qwen3-8B, LoRA*, 2,048 tokens*, batch 1, 1 device*, no DeepSpeed (* assumed)"
    )


def test_every_command_opens_with_the_job(memplan):
    job = write_job(memplan, "Qwen3-0.6B", finetuning_type="full", cutoff_len=512, deepspeed=deepspeed(stage=2))
    memplan.write("log", "torch.OutOfMemoryError: CUDA out of memory.\n")
    for command in (["check", job], ["plan", job], ["compare", job], ["diagnose", "log", "--config", job]):
        words = [*command, *H200, "--devices", 2]
        line = "Job: LLaMA-Factory sft of Qwen3-0.6B, full tuning, 512 tokens, batch 1, 2 devices, ZeRO-2"
        assert memplan.run(*words).stdout.splitlines()[0] == line
        assert memplan.json(*words)["job"]["backend"] == "deepspeed"
    assert memplan.json("diagnose", "log")["job"] is None


def test_compare_shows_the_jobs_warnings(memplan):
    job = write_job(memplan, "Qwen3-0.6B", fix_vit=True)
    assert "fix_vit" in memplan.run("compare", job, *H200).stdout
    assert warning_ids(memplan.json("compare", job, *H200)) == ["unknown_key"]


@pytest.mark.parametrize(("written", "meant"), [("8_192", 8192), ("02000", 1024), ("0x400", 1024), ("+512", 512)])
def test_a_number_is_read_as_yaml_1_1_has_it(memplan, written, meant):
    job = write_job(memplan, "Qwen3-0.6B", f"cutoff_len: {written}\n")
    assert memplan.json("check", job, *H200)["job"]["max_length"] == meant


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        ('run_name: "x\ncutoff_len: 32768\n', "quote"),
        ("---\ncutoff_len: 32768\n", "second YAML document"),
        ("cutoff_len:32768\n", "a space"),
        ("cutoff_len： 32768\n", "colon"),
        ("cutoff_len:\t32768\n", "tab"),
        ("cutoff_length: 32768\n", "did you mean cutoff_len"),
        ("Lora_target: all\n", "did you mean lora_target"),
        ('cutoff_len: "8192"\n', "without quotes"),
        ("cutoff_len: 8e3\n", "whole number"),
        ("cutoff_len: 08192\n", "text"),
        ('disable_gradient_checkpointing: "false"\n', "without quotes"),
        ("freeze_vision_tower:\n", "no value"),
        ("save_strategy: no\n", "in quotes"),
        ("stage: sft\n", "set twice"),
        ("lora_r: 64\n", "is for TRL"),
        ("sequence_len: 32768\n", "is for Axolotl"),
        ("model_max_length: 32768\n", "a script of one's own"),
        ("use_mca: true\n", "USE_MCA"),
        ("use_liger_kernel: true\nliger_kernel_config: {fused_linear_cross_entropy: false}\n", "liger_kernel_config"),
        ("optim: sgd\noptim_args: momentum=0.9\n", "optim_args"),
    ],
)
def test_what_the_trainer_would_read_otherwise_is_refused(memplan, tail, cause):
    assert cause in memplan.error("check", write_job(memplan, tail=tail), *H200)


def test_settings_that_may_be_another_trainers_are_refused(memplan):
    memplan.write("job.yaml", "model_name_or_path: Qwen2.5-7B\nbf16: true\nmax_length: 16384\n")
    assert "another trainer's" in memplan.error("check", "job.yaml", *H200)
    assert memplan.json("check", "job.yaml", *H200, "--trainer", "llamafactory")["job"]["max_length"] == 2048
    assert memplan.json("check", "job.yaml", *H200, "--", "trl", "sft")["job"]["max_length"] == 16384
    script = "accelerate launch sft.py --model_name_or_path Qwen3-8B --bf16"
    assert "sft.py" in memplan.error("check", *H200, "--", script)
    assert "TRL's settings" in memplan.error("check", *H200, "--", script + " --dataset_name x --max_seq_length 16384")


def test_no_refusal_advises_taking_a_setting_away():
    for folder in ("trainers", "model_specs", "support"):
        for path in (ROOT / folder).rglob("*.cpp"):
            assert "leave it out" not in path.read_text() and "leave the key out" not in path.read_text(), path


def test_aliases_cannot_multiply_a_file(memplan):
    memplan.write("job.yaml", "a: &a " + "x" * 500_000 + "\nb: [" + ",".join(["*a"] * 90_000) + "]\n")
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    run = subprocess.run([MEMPLAN, "check", "job.yaml", *H200], capture_output=True, text=True, cwd=memplan.folder)
    assert "4 MiB" in run.stderr
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss < max(before + 1, 2**20)


def test_a_dotted_override_changes_one_key_of_a_section(memplan):
    zero = deepspeed(stage=3, reduce_bucket_size=1000)
    overridden = write_job(memplan, finetuning_type="full", deepspeed=zero)
    report = memplan.json("check", overridden, "deepspeed.zero_optimization.stage=2", *EIGHT_A100)
    written = write_job(memplan, finetuning_type="full", deepspeed=deepspeed(stage=2, reduce_bucket_size=1000))
    assert report == memplan.json("check", written, *EIGHT_A100)


def test_the_trainers_own_arguments_choose_the_kind_of_checkpoint_only_if_it_turns_them_on(memplan):
    def tensors(**keys):
        return memplan.json("check", write_job(memplan, "Qwen3-0.6B", **keys), *H200)["tensors"]

    arguments = {"gradient_checkpointing_kwargs": {"use_reentrant": False}}
    assert tensors(**arguments) == tensors() != tensors(use_reentrant_gc=False)
    assert tensors(**arguments, gradient_checkpointing=True) == tensors(use_reentrant_gc=False)
    assert tensors(use_reentrant_gc=False, gradient_checkpointing=True) == tensors()


@pytest.mark.parametrize(
    ("version", "name", "other"), [("0.9.5", "bnb", "bitsandbytes"), ("0.9.2", "bitsandbytes", "bnb")]
)
def test_each_release_has_one_name_for_bitsandbytes(memplan, version, name, other):
    job = ["check", write_job(memplan, quantization_bit=4), *H200, "--stack", f"llamafactory={version}"]
    packed, unpacked = (memplan.json(*job, f"quantization_method={method}") for method in (name, other))
    assert (packed["job"]["tuning"], unpacked["job"]["tuning"]) == ("qlora", "lora")
    assert unpacked["tensors"]["resident_bytes"] > 2 * QWEN_PARAMETERS > packed["tensors"]["resident_bytes"]
    assert "quantization_inactive" in warning_ids(unpacked)


def test_megatrons_optimizer_is_not_set_up_by_additional_configs(memplan):
    def check(**keys):
        job = write_job(memplan, finetuning_type="full", **keys)
        return memplan.json("check", job, *EIGHT_A100, "--env", "USE_MCA=1")

    inside = check(additional_configs={"use_distributed_optimizer": True})
    assert inside["tensors"] == check()["tensors"] != check(use_distributed_optimizer=True)["tensors"]
    assert "megatron_key_inactive" in warning_ids(inside)


@pytest.mark.parametrize("variable", ["USE_MEGATRON_BRIDGE=1", "USE_RAY=true", "ACCELERATE_USE_DEEPSPEED=true"])
def test_a_variable_that_may_choose_a_back_end_is_refused(memplan, variable):
    assert variable.split("=")[0] in memplan.error("check", write_job(memplan), *H200, "--env", variable)


def test_config_json_can_choose_the_attention_kernel(memplan):
    def tensors(model, *more):
        return memplan.json("check", write_job(memplan, model), *more, *H200)["tensors"]

    plain = write_model(memplan)
    eager = tensors(plain, "flash_attn=disabled")
    private = write_model(memplan, "private", _attn_implementation="eager")
    public = write_model(memplan, "public", attn_implementation="eager")
    assert tensors(private) == tensors(public) == eager != tensors(plain)
    assert tensors(private, "flash_attn=sdpa") == tensors(plain)
    older = ["--stack", "transformers=5.2.0"]
    assert tensors(public, *older) == tensors(plain, *older)


def test_a_checkpoints_own_code_is_refused_where_it_would_run(memplan):
    job = write_job(memplan, write_model(memplan, auto_map={"AutoModelForCausalLM": "own.Model"}))
    assert memplan.json("check", job, *H200)["verdict"] == "fits"
    assert "its own code" in memplan.error("check", job, "trust_remote_code=true", *H200)
    assert "its own code" in memplan.error("check", job, *H200, "--stack", "llamafactory=0.9.1")
    assert "its own code" in memplan.error("check", write_job(memplan, "Phi-3-mini-4k", trust_remote_code=True), *H200)


@pytest.mark.parametrize("block", [{"num_local_experts": 16}, {"vision_config": {"depth": 2}}, {"mamba_d_state": 16}])
def test_a_family_is_not_assumed_for_a_model_with_other_blocks(memplan, block):
    job = write_job(memplan, write_model(memplan, model_type="new", **block))
    assert "--assume-family" not in memplan.error("check", job, *H200)
    assert next(iter(block)) in memplan.error("check", job, *H200, "--assume-family", "llama")


def test_a_size_in_mib_is_refused(memplan):
    assert "GiB" in memplan.error("check", write_job(memplan), *A100, "--device-memory", 81920)
    card = memplan.write("card.yaml", "like: a100-80gb\nmemory_gib: 24564\n")
    assert "memory_gib" in memplan.error("check", write_job(memplan), "--device", card)
    assert memplan.json("check", write_job(memplan), *A100, "--device-memory", 288)["capacity_bytes"] > 287 * GIB


def test_recorded_inputs_are_read_as_the_real_launchers_and_parsers_read_them(tmp_path):
    cases = read_cases(ROOT / "tests" / "data" / "readings.jsonl")
    outcomes = {case["id"]: differential.judge(case, tmp_path / case["id"]) for case in cases}
    assert {name: outcome for name, outcome in outcomes.items() if outcome not in differential.GOOD} == {}
    started = [outcomes[case["id"]] for case in cases if "error" not in case["real"]]
    assert started.count("alike") > 0.7 * len(started) > 30


def test_the_comparison_of_readings_can_fail(tmp_path):
    case = next(
        case
        for case in read_cases(ROOT / "tests" / "data" / "readings.jsonl")
        if differential.judge(case, tmp_path / case["id"]) == "alike"
    )
    other = json.loads(json.dumps(case))
    other["real"]["settings"]["per_device_train_batch_size"] += 1
    for wrong in (other, case | {"real": {"error": "ValueError"}}):
        assert differential.judge(wrong, tmp_path / "wrong") not in differential.GOOD


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("llamafactory-cli train --no_bf16", "--bf16 false"),
        ("trl sft --bf16", "--bf16 true"),
        ("llamafactory-cli train job.yaml output_dir=no", "put it in quotes"),
    ],
)
def test_a_flag_that_the_parser_does_not_take_is_refused(memplan, line, reason):
    write_job(memplan)
    assert reason in memplan.error("check", *H200, "--", line)


def test_the_newer_name_of_bitsandbytes_holds_where_the_release_is_a_guess(memplan):
    job = ["check", write_job(memplan, "Llama-3.1-8B", quantization_bit=4), *H200, "--stack", "transformers=4.46.1"]
    assert memplan.json(*job, "quantization_method=bnb")["tensors"] == memplan.json(*job)["tensors"]
