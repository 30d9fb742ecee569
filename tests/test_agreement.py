"""The figures agree with each other: each expected value is one of those properties."""

import random

import pytest

from tests.jobs import GIB, warning_ids
from validation import agreement

STACK = ["--stack", ",".join(f"{name}={version}" for name, version in agreement.STACK.items())]
LORA = ["stage=sft", "finetuning_type=lora", "bf16=true", "per_device_train_batch_size=1", *STACK]
SMALL = [*LORA, "model_name_or_path=Qwen2.5-3B"]
PACKED = [*LORA, "model_name_or_path=Qwen2.5-7B", "neat_packing=true", "per_device_train_batch_size=2"]
PACKED += ["gradient_accumulation_steps=16", "--device", "a100-80gb"]
FSDP2 = {"distributed_type": "FSDP", "mixed_precision": "bf16", "num_processes": 8}
FSDP2["fsdp_config"] = {
    "fsdp_version": 2,
    "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "fsdp_cpu_ram_efficient_loading": True,
    "fsdp_reshard_after_forward": True,
}


def not_fitting(memplan, job, cutoffs):
    return [cutoff for cutoff in cutoffs if memplan.json("check", *job, f"cutoff_len={cutoff}")["verdict"] != "fits"]


@pytest.mark.parametrize("number", range(len(agreement.KINDS)))
def test_a_seeded_job_of_each_kind_agrees_with_itself(number):
    outcome = agreement.try_job(1, number)
    assert (outcome.kind != "refused", outcome.faults) == (True, [])


def test_max_tokens_fits_whatever_cutoff_it_was_asked_at(memplan):
    job = [*SMALL, "per_device_train_batch_size=4", "gradient_accumulation_steps=16", "--device", "rtx-4090"]
    found = {memplan.json("check", *job, f"cutoff_len={cutoff}")["max_tokens"] for cutoff in (64, 4096, 32768)}
    assert len(found) == 1
    assert not_fitting(memplan, job, found) == []


def test_every_shorter_length_fits_with_an_evaluation_on_ascend(memplan):
    job = [*SMALL, "eval_strategy=steps", "per_device_eval_batch_size=2", "gradient_accumulation_steps=8"]
    job += ["--device", "ascend-910b3"]
    longest = memplan.json("check", *job)["max_tokens"]
    assert not_fitting(memplan, job, range(longest, longest * 3 // 4, -197)) == []


def test_every_shorter_length_fits_under_fsdp2(memplan):
    job = [*LORA, "model_name_or_path=Qwen3-8B", "per_device_train_batch_size=2", "gradient_accumulation_steps=8"]
    job += ["lora_rank=16", "--device", "l40s", "--devices", 8, "--accelerate", memplan.write("fsdp.yaml", FSDP2)]
    longest = memplan.json("check", *job, "cutoff_len=8400")["max_tokens"]
    assert not_fitting(memplan, job, range(longest, longest * 3 // 4, -256)) == []


def test_lengths_whose_mask_is_not_aligned_fit_below_max_tokens(tmp_path):
    """The sliding window brings in a mask, and the chat's peak is in attention."""
    dimensions = {"num_hidden_layers": 11, "num_attention_heads": 56, "head_dim": 64, "hidden_size": 3584}
    dimensions |= {"intermediate_size": 4224, "vocab_size": 32001}
    dimensions |= {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 3}
    case = {"model": "Qwen3-8B", "dimensions": dimensions, "stack": agreement.STACK, "devices": 1}
    case |= {"device": "a100-80gb", "train": {"flash_attn": "sdpa", "infer_backend": "huggingface"}}
    case["env"] = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    job, card = agreement.Job(case, tmp_path, agreement.MEMPLAN), ["--device-memory", 4.345]
    longest = job.check(1024, *card)["max_tokens"]
    verdicts = {job.check(n, *card, "--tokens", n)["verdict"] for n in range(longest - 8, longest + 1)}
    assert verdicts == {"fits"}


def test_a_packed_job_fits_at_shorter_cutoffs(memplan):
    job = [*SMALL, "packing=true", "disable_gradient_checkpointing=true", "--device", "a100-80gb"]
    longest = memplan.json("check", *job)["max_tokens"]
    assert not_fitting(memplan, job, [longest, longest - 8, longest - 56]) == []


@pytest.mark.parametrize("seed", range(3))
def test_a_safe_cutoff_fits(memplan, seed):
    draw = random.Random(seed)
    lengths = memplan.write("lengths.txt", "".join(f"{int(draw.lognormvariate(7, 1)) + 1}\n" for _ in range(2000)))
    job = [*SMALL, "per_device_train_batch_size=2", "--device", "rtx-4090", "--lengths", lengths]
    safe = memplan.json("check", *job, "cutoff_len=16384")["dataset"]["safe_cutoff"]
    assert 0 < safe < 16384
    assert not_fitting(memplan, job, [safe]) == []


def test_the_longest_plan_is_no_shorter_than_the_job_can_be(memplan):
    plan = memplan.json("plan", *PACKED, "cutoff_len=4096", "--goal", "length")["plans"][0]
    assert plan["changes"]["cutoff_len"] >= 0.95 * memplan.json("check", *PACKED, "cutoff_len=4096")["max_tokens"]


def test_queued_masks_that_fill_the_card_leave_shorter_lengths_safe(memplan):
    """16 batches of 2 square masks in 16 bits take 1 TiB at this cutoff."""
    report = memplan.json("check", *PACKED, "cutoff_len=131072")
    assert report["tensors"]["resident_bytes"] > 1024 * GIB
    assert report["max_tokens"] == memplan.json("check", *PACKED, "cutoff_len=4096")["max_tokens"] > 4096


def test_ram_that_only_long_samples_fill_leaves_shorter_ones_safe(memplan):
    """Offloaded checkpoints take 36 layers of 2,048 values in 16 bits, which is 4.5 GiB at this cutoff."""
    job = [*SMALL, "use_unsloth_gc=true", "enable_liger_kernel=true", "--device", "a100-80gb"]
    need = memplan.json("check", *job, "cutoff_len=32768")["host"]["peak_bytes"]
    job += ["--host-memory", need / GIB - 1]
    report = memplan.json("check", *job, "cutoff_len=32768")
    assert report["verdict"] == "host_oom"
    assert 0 < report["max_tokens"] < 32768
    assert not_fitting(memplan, job, [report["max_tokens"]]) == []


def test_the_erratic_range_is_tight_and_expandable_segments_cure_it(memplan):
    job = [*SMALL, "--device", "a100-40gb"]
    job += [f"cutoff_len={memplan.json('check', *job)['max_tokens'] * 101 // 100}"]
    report = memplan.json("check", *job)
    assert (report["verdict"], "fragmentation_risk" in warning_ids(report)) == ("tight", True)
    assert "what the allocator may waste" in memplan.run("check", *job).stdout
    expanded = memplan.json("check", *job, "--env", "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True")
    assert expanded["verdict"] == "fits"
