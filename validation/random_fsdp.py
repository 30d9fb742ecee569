"""Draws FSDP jobs, set up through the Trainer's keys or through an accelerate config."""

import random
from typing import Any

from validation.cases import Case
from validation.random_jobs import draw_job

STRATEGIES = ["FULL_SHARD"] * 4 + ["SHARD_GRAD_OP", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD"]


def draw_settings(draw: random.Random, train: dict[str, Any]) -> dict[str, Any]:
    """In accelerate's names, without their prefix."""
    settings: dict[str, Any] = {"version": draw.choice([1, 2]), "offload_params": draw.random() < 0.2}
    settings["cpu_ram_efficient_loading"] = draw.random() < 0.5
    settings["auto_wrap_policy"] = draw.choice(["TRANSFORMER_BASED_WRAP"] * 7 + ["NO_WRAP"])
    if settings["version"] == 2:
        if settings["offload_params"]:
            settings["cpu_ram_efficient_loading"] = False  # accelerate would load the shards to the device
        train.pop("quantization_bit", None)
        train.pop("use_unsloth_gc", None)
        return settings | {"reshard_after_forward": draw.random() < 0.75}
    settings["sharding_strategy"] = draw.choice(STRATEGIES)
    settings["backward_prefetch"] = draw.choice(["BACKWARD_PRE", "BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH"])
    settings["forward_prefetch"] = draw.random() < 0.3
    settings["use_orig_params"] = draw.random() < 0.7
    return settings


def as_trainer_keys(settings: dict[str, Any]) -> dict[str, Any]:
    words = [settings.pop("sharding_strategy", "full_shard").lower()]
    words += ["offload"] if settings.pop("offload_params") else []
    words += ["auto_wrap"] if settings.pop("auto_wrap_policy") != "NO_WRAP" else []
    return {"fsdp": " ".join(words), "fsdp_config": settings}


def suits_fsdp(case: Case) -> bool:
    """Gemma 3's text model names a tower's classes as its units, which accelerate then fails to find."""
    train = case["train"]
    is_training = "infer_backend" not in train and train["stage"] != "rm"
    return is_training and train["finetuning_type"] != "freeze" and not case["model"].startswith("gemma-3")


def draw_fsdp_job(seed: int, number: int) -> Case:
    draw = random.Random(f"fsdp-{seed}-{number}")
    case = draw_job(seed, number)
    while not suits_fsdp(case):
        case = draw_job(draw.randrange(10**6), number)
    train = case["train"]
    for key in ("ddp_bucket_cap_mb", "ddp_find_unused_parameters", "upcast_layernorm", "use_dora", "additional_target"):
        train.pop(key, None)
    case.pop("deepspeed_sections", None)
    if train.get("quantization_bit"):
        train["quantization_bit"] = 4
    if train["optim"] not in ("adamw_torch", "sgd"):
        train["optim"] = "adamw_torch_fused"
    if not (train.get("bf16") or train.get("fp16") or train.get("pure_bf16")):
        train["bf16"] = True
    case |= {"id": f"fsdp-{seed}-{number}", "deepspeed": None, "devices": draw.choice([2, 2, 3, 4, 8, 16])}
    settings = draw_settings(draw, train)
    if draw.random() < 0.3:
        return case | {"train": train | as_trainer_keys(settings)}
    precision = "bf16" if train.get("bf16") else "fp16" if train.get("fp16") else "no"
    config = {f"fsdp_{key}": value for key, value in settings.items()}
    return case | {"accelerate": {"distributed_type": "FSDP", "mixed_precision": precision, "fsdp_config": config}}
