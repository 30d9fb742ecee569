"""Draws FSDP jobs, set up through the Trainer's keys or through an accelerate config."""

import random
from typing import Any

from validation.cases import Case, model_config
from validation.random_jobs import draw_job
from validation.stack import DEFAULT_STACK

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
    if settings["sharding_strategy"] == "HYBRID_SHARD":
        settings["auto_wrap_policy"] = "TRANSFORMER_BASED_WRAP"
    settings["backward_prefetch"] = draw.choice(["BACKWARD_PRE", "BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH"])
    settings["forward_prefetch"] = draw.random() < 0.3
    settings["use_orig_params"] = draw.random() < 0.7
    return settings


def as_trainer_keys(settings: dict[str, Any]) -> dict[str, Any]:
    words = [settings.pop("sharding_strategy", "full_shard").lower()]
    words += ["offload"] if settings.pop("offload_params") else []
    words += ["auto_wrap"] if settings.pop("auto_wrap_policy") != "NO_WRAP" else []
    return {"fsdp": " ".join(words), "fsdp_config": settings}


def avoid_crashes(case: Case, settings: dict[str, Any]) -> None:
    train, config = case["train"], model_config(case)
    if config["model_type"] in ("deepseek_v3", "glm4_moe") and settings["version"] == 2:
        settings["cpu_ram_efficient_loading"] = False  # accelerate takes the router's buffer for a parameter
    if config["model_type"].startswith("qwen3_5"):  # the model names a class that it does not have
        stem = "Qwen3_5Moe" if "moe" in config["model_type"] else "Qwen3_5"
        settings["transformer_layer_cls_to_wrap"] = f"{stem}DecoderLayer,{stem}VisionBlock"
    if settings["version"] == 1 and "vision_config" in config and train["finetuning_type"] == "full":
        train |= {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}  # a unit has one dtype
    if train.get("fp16") and settings["version"] == 1 and train["optim"] == "adamw_torch_fused":
        train["optim"] = "adamw_torch"  # the sharded gradient scaler upsets the fused kernel
    if train.get("quantization_bit") and (
        train.get("fp16")
        or settings["version"] == 2
        or config.get("torch_dtype") != "bfloat16"
        or config["model_type"] == "deepseek_v2"
    ):
        del train["quantization_bit"]
    if train.get("quantization_bit") and settings["sharding_strategy"] == "SHARD_GRAD_OP":
        settings["use_orig_params"] = False  # FSDP takes the gathered 4-bit weights for changed ones
    if settings["version"] == 2:
        if "lm_head" in train.get("lora_target", "") and config.get("tie_word_embeddings", True):
            settings["cpu_ram_efficient_loading"] = False  # accelerate cannot tie a head that has an adapter
        return
    is_lora = train["finetuning_type"] == "lora"
    if is_lora and settings["sharding_strategy"] == "NO_SHARD" and config.get("tie_word_embeddings", True):
        settings["use_orig_params"] = False  # FSDP fails on a frozen weight that is tied
    reenters = not train["disable_gradient_checkpointing"] and train.get("use_reentrant_gc", True)
    stays_gathered = settings["sharding_strategy"] == "SHARD_GRAD_OP"
    if is_lora and train["stage"] == "dpo" and stays_gathered and (not reenters or "lm_head" in train["lora_target"]):
        settings["use_orig_params"] = False  # PEFT cannot freeze the adapters' views for the reference
    if is_lora and train["stage"] in ("dpo", "kto") and settings["use_orig_params"]:
        settings["forward_prefetch"] = False  # the reference's pass would leave some adapters frozen
    is_unwrapped = settings["auto_wrap_policy"] == "NO_WRAP"
    if not is_lora and is_unwrapped:
        settings["use_orig_params"] |= "vision_config" in config  # the model asks its tower's parameters for a dtype
    if not is_lora and (is_unwrapped or train["stage"] == "kto"):
        train.pop("use_unsloth_gc", None)
        train["use_reentrant_gc"] = False  # a backward pass inside a checkpoint would miss the gathered weights


def suits_fsdp(case: Case) -> bool:
    """Gemma 3's text model names a tower's classes as its units, which accelerate then fails to find."""
    train = case["train"]
    is_training = "infer_backend" not in train and train["stage"] != "rm"
    return is_training and train["finetuning_type"] != "freeze" and not case["model"].startswith("gemma-3")


def draw_fsdp_job(seed: int, number: int, stack: str = DEFAULT_STACK) -> Case:
    draw = random.Random(f"fsdp-{seed}-{number}")
    case = draw_job(seed, number, stack)
    while not suits_fsdp(case):
        case = draw_job(draw.randrange(10**6), number, stack)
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
    case |= {"id": f"fsdp-{stack}-{seed}-{number}", "deepspeed": None, "devices": draw.choice([2, 2, 3, 4, 8, 16])}
    settings = draw_settings(draw, train)
    avoid_crashes(case, settings)
    if draw.random() < 0.3 and "transformer_layer_cls_to_wrap" not in settings:
        return case | {"train": train | as_trainer_keys(settings)}
    precision = "bf16" if train.get("bf16") else "fp16" if train.get("fp16") else "no"
    config = {f"fsdp_{key}": value for key, value in settings.items()}
    return case | {"accelerate": {"distributed_type": "FSDP", "mixed_precision": precision, "fsdp_config": config}}
