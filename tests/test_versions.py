"""The answer holds for the libraries that the user has, or will get."""

import os
import sys

import pytest

from tests.jobs import A100, EIGHT_A100, GIB, H200, TRACED, deepspeed, message_of, warning_ids, write_job

FRESH = {
    "llamafactory": "0.9.5",
    "transformers": "5.6.0",
    "accelerate": "1.11.0",
    "deepspeed": "0.20.4",
    "peft": "0.18.1",
}
ZERO3 = "examples/deepspeed/ds_z3_config.json"
FSDP = "distributed_type: FSDP\nnum_processes: 8\nfsdp_config:\n  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP\n"


def stack_of(memplan, *options, **keys):
    return memplan.json("check", write_job(memplan, "Llama-3.2-1B", **keys), *H200, *options)["stack"]


@pytest.fixture
def install(memplan, monkeypatch):
    def install(*packages):
        for package in packages:
            (memplan.folder / "site" / f"{package}.dist-info").mkdir(parents=True)
        monkeypatch.setenv("PYTHONPATH", str(memplan.folder / "site"))
        monkeypatch.setenv("PATH", os.path.dirname(sys.executable))

    return install


def test_the_default_is_a_fresh_install(memplan):
    assert FRESH.items() <= stack_of(memplan).items()


def test_the_default_is_what_is_installed_if_the_trainer_is(memplan, install):
    install("transformers-4.51.3", "torch-2.6.0+cu124", "flash_attn-2.7.4.post1")
    assert FRESH.items() <= stack_of(memplan).items()
    install("llamafactory-0.9.3")
    found = {"llamafactory": "0.9.3", "transformers": "4.51.3", "torch": "2.6.0+cu124", "flash-attn": "2.7.4.post1"}
    assert found.items() <= stack_of(memplan).items()
    assert (found | {"peft": "0.14.0"}).items() <= stack_of(memplan, "--stack", "peft=0.14.0").items()
    assert FRESH.items() <= stack_of(memplan, "--stack", "llamafactory=0.9.5").items()


def test_a_kernel_that_is_not_installed_does_not_run(memplan, install):
    install("llamafactory-0.9.5", "transformers-5.2.0")
    job = ["check", write_job(memplan, "Llama-3.2-1B"), *H200]
    asked = memplan.json(*job, "flash_attn=fa2")
    assert asked["tensors"] == memplan.json(*job, "flash_attn=sdpa")["tensors"]
    assert "flash_attention_inactive" in warning_ids(asked)
    liger = memplan.json(*job, "enable_liger_kernel=true")
    assert (liger["verdict"], warning_ids(liger)[0]) == ("crash", "package_missing")
    plan = memplan.json("plan", *job[1:], "enable_liger_kernel=true", "--goal", "change")["plans"][0]
    assert (plan["changes"], plan["packages"]) == ({}, ["liger-kernel"])


# The bounds are those of each release's metadata.
@pytest.mark.parametrize(
    ("named", "filled"),
    [
        ("transformers=4.57.1", {"llamafactory": "0.9.4", "peft": "0.17.1", "deepspeed": "0.16.9"}),
        ("transformers=4.57.6", {"llamafactory": "0.9.5", "peft": "0.18.0"}),
        ("transformers=4.48.2", {"llamafactory": "0.9.2", "peft": "0.12.0"}),
        ("transformers=5.0.0", {"llamafactory": "0.9.5", "accelerate": "1.11.0"}),
        ("transformers=5.17.0", {"llamafactory": "0.9.5", "transformers": "5.17.0"}),
        ("llamafactory=0.9.3", {"transformers": "4.52.4", "accelerate": "1.7.0"}),
        ("llamafactory=0.9.2,torch=2.5.1", {"transformers": "4.49.0", "accelerate": "1.2.1"}),
        ("peft=0.15.2", {"llamafactory": "0.9.4", "transformers": "4.57.1", "peft": "0.15.2"}),
    ],
)
def test_versions_that_are_left_out_go_with_those_that_are_named(memplan, named, filled):
    assert filled.items() <= stack_of(memplan, "--stack", named).items()


def test_the_trainer_that_is_filled_in_has_the_configs_keys(memplan):
    old = ["--stack", "transformers=4.41.2"]
    assert stack_of(memplan, *old)["llamafactory"] == "0.7.1"
    assert stack_of(memplan, *old, enable_liger_kernel=True)["llamafactory"] == "0.9.0"


def test_a_verdict_that_depends_on_the_versions_says_so(memplan):
    job = ["check", write_job(memplan, "Qwen2.5-72B", cutoff_len=4096, deepspeed=ZERO3), *EIGHT_A100]
    fresh, older = memplan.json(*job), memplan.json(*job, "--stack", "deepspeed=0.18.4")
    assert (fresh["verdict"], older["verdict"]) == ("oom", "fits")
    assert fresh["peak"]["allocated_bytes"] > 135 * GIB  # All of the frozen weights stay gathered.
    assert "would fit with deepspeed 0.18.4" in message_of(fresh, "verdict_depends_on_versions")
    assert "not safely run with deepspeed 0.20.4" in message_of(older, "verdict_depends_on_versions")
    assert warning_ids(memplan.json("check", write_job(memplan), *H200)) == []


def test_a_plan_changes_the_kind_of_checkpoint_or_pins_a_version(memplan):
    job = ["plan", write_job(memplan, "Qwen2.5-72B", cutoff_len=4096, deepspeed=ZERO3), *EIGHT_A100, "--goal", "change"]
    assert memplan.json(*job)["plans"][0]["changes"] == {"use_reentrant_gc": False}
    pinned = memplan.json(*job, "--keep", "use_reentrant_gc", "--out", "plan")["plans"][0]
    assert pinned["changes"] == {"stack.deepspeed": "0.18.4"}
    assert "deepspeed==0.18.4\n" in (memplan.folder / "plan/requirements.txt").read_text()
    assert memplan.json(*job, "--keep", "use_reentrant_gc,stack")["plans"] == []


@pytest.mark.parametrize(
    ("warning", "model", "keys", "options", "changes"),
    [
        ("flash_attention_crashes", "Qwen3-8B", {"flash_attn": "fa2"}, [], {"stack.transformers": "5.2.0"}),
        (
            "flash_attention_crashes",
            "Qwen3-8B",
            {"flash_attn": "fa2"},
            ["--stack", "transformers=5.6.0"],
            {"flash_attn": "sdpa"},
        ),
        ("model_cannot_load", "openai/gpt-oss-20b", {}, TRACED, {"stack.transformers": "4.57.1"}),
        (
            "model_not_in_version",
            "Qwen3-VL-2B",
            {},
            ["--stack", "transformers=4.55.4"],
            {"stack.transformers": "4.57.1"},
        ),
        (
            "key_not_in_version",
            "Qwen3-8B",
            {"group_by_length": True},
            TRACED,
            {"group_by_length": None, "train_sampling_strategy": "group_by_length"},
        ),
        (
            "key_not_in_version",
            "Qwen3-8B",
            {"evaluation_strategy": "no"},
            TRACED,
            {"evaluation_strategy": None, "eval_strategy": "no"},
        ),
        ("key_not_in_version", "Qwen3-8B", {"fix_vit": True}, TRACED, {"fix_vit": None}),
        (
            "zero3_checkpoint_error",
            "Qwen3-8B",
            {"deepspeed": ZERO3, "use_reentrant_gc": False},
            [*TRACED, "--devices", 2],
            None,
        ),
        ("ddp_reentrant_checkpoints", "Qwen3-0.6B", {"stage": "rm", "finetuning_type": "full"}, ["--devices", 2], None),
        ("precision_missing", "Qwen3-0.6B", {"finetuning_type": "freeze", "bf16": False}, [], {"bf16": True}),
        ("kto_with_pictures", "Qwen3-VL-2B", {"stage": "kto", "template": "qwen3_vl"}, [], None),
        ("model_cannot_load", "DeepSeek-V2-Lite", {"quantization_bit": 4}, [], None),
        (
            "zero3_offload_dtypes",
            "Qwen3-0.6B",
            {
                "stage": "rm",
                "finetuning_type": "full",
                "deepspeed": deepspeed(stage=3, offload_param={"device": "cpu"}),
            },
            ["--devices", 2],
            None,
        ),
        ("ddp_unused_parameters", "Qwen3-VL-2B", {"stage": "pt", "freeze_vision_tower": False}, ["--devices", 2], None),
        ("ddp_unused_parameters", "DeepSeek-V2-Lite", {}, ["--devices", 2], None),
        (
            "ddp_reentrant_checkpoints",
            "Qwen3-0.6B",
            {"ddp_find_unused_parameters": True, "per_device_train_batch_size": 8, "cutoff_len": 4096},
            ["--devices", 2],
            None,
        ),
        (
            "ddp_unused_parameters",
            "Qwen3-0.6B",
            {"stage": "rm", "lora_target": "lm_head,k_proj"},
            ["--devices", 2],
            None,
        ),
        (
            "ddp_unused_parameters",
            "Qwen3-0.6B",
            {"enable_liger_kernel": True, "lora_target": "lm_head,k_proj"},
            ["--devices", 2],
            None,
        ),
        (
            "int32_overflow",
            "Qwen3-8B",
            {"finetuning_type": "full", "deepspeed": deepspeed(stage=2), "optim": "adamw_8bit"},
            [*TRACED, "--devices", 2],
            None,
        ),
        (
            "fsdp_fused_scaler",
            "Llama-3.2-1B",
            {"bf16": False, "fp16": True},
            ["--accelerate", "fsdp.yaml"],
            {"optim": "adamw_torch"},
        ),
        (
            "fsdp_layer_class",
            "gemma-3-1b",
            {},
            ["--accelerate", "fsdp.yaml"],
            {"fsdp_config.fsdp_transformer_layer_cls_to_wrap": "Gemma3DecoderLayer"},
        ),
    ],
)
def test_a_known_crash_is_no_fit_and_a_plan_mends_it(memplan, warning, model, keys, options, changes):
    memplan.write("fsdp.yaml", FSDP)
    job = [write_job(memplan, model, **keys), *H200, *options]
    report = memplan.json("check", *job)
    assert (report["verdict"], memplan.run("check", *job).returncode) == ("crash", 1)
    assert warning in warning_ids(report)
    plan = memplan.json("plan", *job, "--goal", "change")["plans"][0]
    assert plan["changes"] == changes if changes else plan["changes"]
    now_adapts_experts = "experts_not_adapted" in set(warning_ids(report)) - set(warning_ids(plan["report"]))
    assert (plan["report"]["verdict"], plan["changes_learning"]) == (
        "fits",
        ["stack.transformers"] * now_adapts_experts,
    )
    assert warning not in warning_ids(plan["report"])


def test_a_packed_length_has_to_be_a_multiple_of_8(memplan):
    job = [write_job(memplan, "Qwen3-0.6B", packing=True, cutoff_len=1001), *H200]
    assert "packed_length_uneven" in warning_ids(memplan.json("check", *job))
    plan = memplan.json("plan", *job, "--goal", "change")["plans"][0]
    assert (plan["changes"], plan["report"]["verdict"]) == ({"cutoff_len": 1008}, "fits")


def test_a_plan_does_not_drop_neftune_to_mend_a_reward_model(memplan):
    job = [write_job(memplan, "Qwen3-0.6B", stage="rm", neftune_noise_alpha=5), *H200]
    assert "neftune_with_value_head" in warning_ids(memplan.json("check", *job))
    assert memplan.json("plan", *job)["plans"] == []
    assert "no change that ends the crash" in memplan.run("plan", *job).stdout


def test_an_old_name_on_assumed_versions_is_a_warning(memplan):
    report = memplan.json("check", write_job(memplan, evaluation_strategy="no"), *H200)
    assert (report["verdict"], warning_ids(report)) == ("fits", ["key_not_in_version"])


def test_a_plan_uses_only_what_the_versions_have(memplan):
    job = ["plan", write_job(memplan, "Llama-3-8B", cutoff_len=8192, eval_strategy="no"), "--device", "rtx-4090"]
    old = "llamafactory=0.8.3,transformers=4.40.2,torch=2.0.1"
    plans = memplan.json(*job, "--keep", "deepspeed", "--stack", old, "--out", "plan")["plans"]
    assert plans
    for plan in plans:
        assert not {"use_unsloth_gc", "enable_liger_kernel", "use_reentrant_gc"} & set(plan["changes"])
        assert plan["env"] == {}
    assert "evaluation_strategy:" in (memplan.folder / "plan/train.yaml").read_text()


def test_fa2_falls_back_where_the_trainer_finds_no_package(memplan):
    def tensors(model, device, kernel, *more):
        job = write_job(memplan, model, bf16=False, fp16=True, flash_attn=kernel)
        return memplan.json("check", job, "--device", device, *(more or TRACED))["tensors"]

    assert tensors("Llama-3.2-1B", "t4", "fa2") == tensors("Llama-3.2-1B", "t4", "sdpa")
    assert tensors("gemma-2-9b", "ascend-910b3", "fa2") == tensors("gemma-2-9b", "ascend-910b3", "disabled")
    assert tensors("gemma-2-9b", "h200", "auto") == tensors("gemma-2-9b", "h200", "disabled")
    installed = ["--stack", TRACED[1] + ",flash-attn=2.8.3"]
    assert tensors("gemma-2-9b", "h200", "auto", *installed) == tensors("gemma-2-9b", "h200", "fa2")


@pytest.mark.parametrize(
    ("device", "stack", "is_read"),
    [
        ("a100-80gb", "torch=2.9.1", False),
        ("a100-80gb", "torch=2.10.0", True),
        ("ascend-910b3", "torch=2.10.0,torch_npu=2.10.0.post2", False),
    ],
)
def test_the_shared_allocator_variable_counts_only_where_it_is_read(memplan, device, stack, is_read):
    job = ["check", write_job(memplan, "Llama-3.2-1B"), "--device", device, "--stack", stack]
    report = memplan.json(*job, "--env", "PYTORCH_ALLOC_CONF=expandable_segments:True")
    assert (report["peak"] != memplan.json(*job)["peak"]) == is_read
    assert ("allocator_variable_inactive" in warning_ids(report)) != is_read


def test_a_run_that_resumes_in_a_later_epoch_on_transformers_4_goes_on_in_the_first_order(memplan):
    memplan.write("lengths.txt", "100\n" * 39 + "60000\n")
    job = ["check", write_job(memplan, cutoff_len=65536, seed=3), *A100, "--lengths", "lengths.txt"]
    old, new = (["--stack", f"transformers={version}"] for version in ("4.57.1", "5.2.0"))
    first = memplan.json(*job, *old)["oom"]["step"]
    second = memplan.json(*job, *old, "resume_from_checkpoint=saves/checkpoint-40")["oom"]["step"] - 40
    assert min(first, second) > 1 and first != second
    within = "resume_from_checkpoint=saves/checkpoint-41"
    assert [memplan.json(*job, within, *stack)["oom"]["step"] - 40 for stack in (old, new)] == [first, second]
