"""What a plan says of its changes, and of the choices that it leaves to the user."""

import pytest

from tests.jobs import A100, FULL, GIB, H200, TRACED, warning_ids, write_job

RTX = ["--device", "rtx-4090"]
VOCABULARY = 151_936


def lengths(memplan, *runs):
    return ["--lengths", memplan.write("lengths.txt", "".join(f"{tokens}\n" * count for count, tokens in runs))]


def test_a_cutoffs_effect_is_what_the_long_samples_would_have_taken(memplan):
    job = [write_job(memplan, cutoff_len=32768), *RTX, "--keep", "deepspeed,enable_liger_kernel"]
    plan = memplan.json("plan", *job, *lengths(memplan, (2000, 500), (3, 30000)))["plans"][0]
    saved = next(effect["saved_bytes"] for effect in plan["effects"] if "cutoff_len" in effect["keys"])
    assert saved > (30000 - plan["changes"]["cutoff_len"]) * VOCABULARY * 3 * 4 > 20 * GIB  # three fp32 logits


def test_shorter_cutoffs_come_with_what_they_cut(memplan):
    job = [write_job(memplan, cutoff_len=32768), *A100, *lengths(memplan, (1990, 512), (10, 30000))]
    whole, short = memplan.json("plan", *job)["cutoffs"]
    assert (whole["cutoff"], whole["samples_cut"], whole["dropped_token_share"]) == (32768, 0, 0)
    assert (short["cutoff"], short["samples_cut"]) == (512, 10)
    assert short["dropped_token_share"] == pytest.approx(10 * (30000 - 512) / (1990 * 512 + 10 * 30000))
    assert short["epoch_seconds"] == pytest.approx(2000 * 512 / short["settings"]["tokens_per_second"])
    assert short["epoch_seconds"] < whole["epoch_seconds"]
    assert memplan.json("plan", *job, "--keep", "cutoff_len")["cutoffs"] == []


def test_packing_is_shown_and_taken_only_if_allowed(memplan):
    job = [write_job(memplan, gradient_accumulation_steps=16), *H200, *lengths(memplan, (1900, 60), (100, 2000))]
    planning = memplan.json("plan", *job)
    assert not any("packing" in plan["changes"] for plan in planning["plans"])
    assert [prospect["allow"] for prospect in planning["if_allowed"]] == [["packing"]]
    packed = memplan.json("plan", *job, "--allow", "packing")["plans"][0]
    assert (packed["changes"]["packing"], "packing" in packed["changes_learning"]) == (True, True)
    assert packed["report"]["tokens_per_second"] > planning["plans"][0]["report"]["tokens_per_second"]
    assert "needs --lengths" in memplan.error("plan", "job.yaml", *H200, "--allow", "packing")


def test_where_nothing_fits_each_allowance_gives_what_was_shown(memplan):
    job = ["plan", FULL, *RTX, "--host-memory", 32]
    planning = memplan.json(*job)
    shown = {",".join(prospect["allow"]): prospect["settings"] for prospect in planning["if_allowed"]}
    assert (planning["plans"], shown["optimizer"]) == ([], None)
    for allow in ("lora", "lora,quantization"):
        plans = memplan.json(*job, "--allow", allow)["plans"]
        plan = next(plan for plan in plans if plan["changes"] == shown[allow]["changes"])
        assert plan["report"]["tokens_per_second"] == pytest.approx(shown[allow]["tokens_per_second"], rel=0.05)


def test_deepspeeds_stock_keys_take_one_line(memplan):
    job = ["plan", FULL, *A100, "--devices", 4]
    assert "zero_optimization.contiguous_gradients" in memplan.json(*job)["plans"][0]["changes"]
    text = memplan.run(*job).stdout
    assert ("contiguous_gradients" in text, text.count("more of DeepSpeed's keys")) == (False, 1)


def test_on_ascend_a_plan_takes_the_liger_that_check_runs(memplan):
    config = write_job(memplan, "Qwen3-14B", finetuning_type="full", deepspeed="ds_z3_config.json", cutoff_len=32768)
    job = [config, "--device", "ascend-910b3", "--devices", 8, "--host-memory", 1500]
    report = memplan.json(
        "check", *job, "enable_liger_kernel=true", "--env=PYTORCH_NPU_ALLOC_CONF=expandable_segments:True"
    )
    plan = memplan.json("plan", *job)["plans"][0]
    assert (report["verdict"], plan["changes"]["enable_liger_kernel"]) == ("fits", True)
    assert "cutoff_len" not in plan["changes"]
    assert ("triton-ascend" in plan["packages"], "flash-attn" in plan["packages"]) == (True, False)


def test_ligers_loss_on_ascend_holds_whole_logits(memplan):
    job = ["check", write_job(memplan, "Qwen3-0.6B", cutoff_len=32768, enable_liger_kernel=True), "--device"]
    npu, gpu = (memplan.json(*job, name)["peak"]["role_bytes"]["logits"] for name in ("ascend-910b3", "h200"))
    assert npu >= 32768 * VOCABULARY * 2 > gpu


def test_experts_that_lora_leaves_out_are_named(memplan):
    job = ["check", write_job(memplan, "Qwen3-30B-A3B", lora_target="all"), *H200]
    stacked, looped = memplan.json(*job, *TRACED), memplan.json(*job, "--stack", "transformers=4.57.1")
    assert ("experts_not_adapted" in warning_ids(stacked), "experts_not_adapted" in warning_ids(looped)) == (
        True,
        False,
    )
    adapters = 48 * 128 * 3 * 8 * (2048 + 768)  # layers, experts, matrices, rank, and their two sides
    assert adapters <= looped["parameters"]["trainable"] - stacked["parameters"]["trainable"] < 1.01 * adapters


def test_a_plan_undoes_quantization_that_misses_the_experts(memplan):
    config = write_job(memplan, "Qwen3-30B-A3B", quantization_bit=4, cutoff_len=4096)
    job = [config, "--device", "rtx-5090", "--host-memory", 128, "--keep", "stack"]
    assert "experts_not_quantized" in warning_ids(memplan.json("check", *job[:-2]))
    assert memplan.json("plan", *job)["plans"][0]["changes"]["quantization_bit"] is None
    text = memplan.run("plan", *job).stdout
    assert "quantization_bit" in text
    assert "expert" in text
