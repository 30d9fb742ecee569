"""Draws jobs from everything that memplan models. The same seed and number give the same job."""

import random
from typing import Any

from validation.cases import Case, model_config
from validation.random_methods import OLD_STACKS, STAGES, as_chat, draw_methods
from validation.random_models import DENSE, DrawnModel, draw_model
from validation.stack import DEFAULT_STACK, named_stacks

KEEP_CACHE_IN_TRAINING = ("4.41", "4.46")
CRASH_WITH_FLASH = ("5.6", "newest")  # transformers 5.6.0 casts attention sinks that these models do not have
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
MOST_BATCH_TOKENS = 32768
MOST_MASK_ELEMENTS = 2**26  # the tracer holds no values for larger tensors


def draw_tuning(draw: random.Random, family: str) -> dict[str, Any]:
    kind = draw.choice(["lora", "lora", "full", "full", "freeze"])
    train: dict[str, Any] = {"finetuning_type": kind}
    if kind == "lora":
        targets = ",".join(draw.sample([*PROJECTIONS, "lm_head"], draw.randint(2, 5)))
        train |= {
            "lora_rank": draw.choice([8, 16, 64, 256]),
            "lora_target": draw.choice(["all", targets]) if family in DENSE else "all",
        }
        train["lora_dropout"] = draw.choice([0, 0, 0.05])
        if draw.random() < 0.1:
            train["loraplus_lr_ratio"] = 16.0
    if kind == "freeze":
        train["freeze_trainable_layers"] = draw.choice([1, 2, 4, -1, -2])
        train["freeze_trainable_modules"] = draw.choice(["all", "all", "mlp", "self_attn"])
        if draw.random() < 0.25:
            train["freeze_extra_modules"] = draw.choice(["embed_tokens", "norm"])
    return train


def draw_deepspeed(draw: random.Random) -> dict[str, Any]:
    stage = draw.choice([0, 1, 2, 2, 2, 3, 3, 3, 3])
    zero: dict[str, Any] = {"stage": stage}
    if stage == 0:
        return zero
    zero["overlap_comm"] = draw.random() < 0.5
    zero["contiguous_gradients"] = draw.random() < 0.85
    zero["reduce_scatter"] = draw.random() < 0.85
    zero["reduce_bucket_size"] = draw.choice(["auto", 5e7, 2e8, 5e8])
    if draw.random() < 0.4:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": draw.random() < 0.7}
    if stage < 3:
        return zero | {"round_robin_gradients": draw.random() < 0.5}
    if draw.random() < (0.6 if "offload_optimizer" in zero else 0.1):
        zero["offload_param"] = {"device": "cpu", "pin_memory": draw.random() < 0.7}
    return zero | {
        "sub_group_size": draw.choice([1e9, 1e8]),
        "stage3_prefetch_bucket_size": draw.choice(["auto", "auto", 0, 5e7, 5e8]),
        "stage3_param_persistence_threshold": draw.choice(["auto", "auto", 0, 1e6, 1e7]),
        "stage3_max_live_parameters": draw.choice([1e9, 1e8]),
        "stage3_max_reuse_distance": draw.choice([1e9, 1e8, 0]),
    }


def draw_precision(draw: random.Random, case: Case, checkpoint: str) -> dict[str, Any]:
    """Only what runs: without autocast, fp32 layers cannot follow 16-bit ones, and fp16 needs fp32 to train."""
    kinds: list[dict[str, Any]] = [{"bf16": True}] * 5 + [{"fp16": True}] * 2
    if case["train"]["finetuning_type"] != "freeze" and case["train"]["flash_attn"] != "fa2":
        kinds.append({})
    if not case["deepspeed"] and checkpoint == "bfloat16":
        kinds.append({"pure_bf16": True})
    return draw.choice(kinds)


def draw_batches(draw: random.Random, train: dict[str, Any]) -> int:
    longest = 2048 if train["flash_attn"] == "disabled" else 8192 if train["stage"] in ("sft", "pt") else 4096
    tokens = draw.choice([512, 1024, 2048, longest, draw.randint(300, longest), draw.randint(300, longest)])
    if train["stage"] == "sft" and train.get("packing"):
        tokens -= tokens % 8  # the collator pads the tokens of a packed row, and not its positions
    rows = 2 if train["stage"] in ("dpo", "rm") else 1
    sizes = [
        size
        for size in ((1,) if train.get("neat_packing") and train["flash_attn"] == "fa2" else (1, 1, 2, 3, 4, 8))
        if rows * size * tokens <= MOST_BATCH_TOKENS and rows * size * (tokens + 16) ** 2 <= MOST_MASK_ELEMENTS
    ] or [1]
    train |= {"cutoff_len": tokens, "per_device_train_batch_size": draw.choice(sizes)}
    train["gradient_accumulation_steps"] = draw.choice([1, 2, 2, 3])
    if draw.random() < 0.25:
        train |= {"eval_strategy": "steps", "per_device_eval_batch_size": draw.choice(sizes)}
    return tokens


def draw_rare_settings(draw: random.Random, case: Case) -> None:
    train, zero = case["train"], case["deepspeed"]
    if not zero and draw.random() < 0.2:
        train["ddp_bucket_cap_mb"] = draw.choice([5, 200])
    if not zero and train["disable_gradient_checkpointing"] and draw.random() < 0.3:
        train["ddp_find_unused_parameters"] = draw.random() < 0.5
    if zero and "offload_optimizer" in zero and "deepspeed_sections" not in case and draw.random() < 0.15:
        case["deepspeed_sections"] = {"zero_force_ds_cpu_optimizer": False}
    if zero and zero["stage"] == 3 and draw.random() < 0.15:
        zero["stage3_model_persistence_threshold"] = 5e6
    if train.get("bf16") and not (zero and zero["stage"] == 3) and draw.random() < 0.1:
        train["pure_bf16"] = True


def draw_job(seed: int, number: int, stack: str = DEFAULT_STACK, drawn: DrawnModel | None = None) -> Case:
    """`stack` names a row of stacks/llamafactory.tsv."""
    draw = random.Random(f"{seed}-{number}")
    model, dimensions = drawn or draw_model(draw, stack)
    config = model_config({"model": model, "dimensions": dimensions})
    family = config["model_type"]
    train = {"stage": draw.choice(STAGES)} | draw_tuning(draw, family)
    train["flash_attn"] = draw.choice(
        ["auto", "sdpa", *([] if stack in CRASH_WITH_FLASH else ["fa2", "fa2"]), "disabled"]
    )
    train["disable_gradient_checkpointing"] = draw.random() < 0.35
    train["optim"] = draw.choice(["adamw_torch", "adamw_torch_fused"])
    for key, value in {"neftune_noise_alpha": 5, "upcast_lmhead_output": True, "packing": True}.items():
        if draw.random() < 0.08:
            train[key] = value
    if train["stage"] not in ("sft", "pt") or "vision_config" in config:
        train.pop("packing", None)
    elif train["stage"] == "sft" and stack not in OLD_STACKS and draw.random() < 0.08:
        train |= {"packing": True, "neat_packing": True}
    case: Case = {"id": f"{stack}-{seed}-{number}", "model": model, "dimensions": dimensions, "train": train}
    case["stack"] = named_stacks()[stack]
    case["deepspeed"] = draw_deepspeed(draw) if draw.random() < 0.6 else None
    if case["deepspeed"] and "loraplus_lr_ratio" not in train and draw.random() < 0.15:
        case["deepspeed_sections"] = {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
    train |= draw_precision(draw, case, config.get("torch_dtype") or config["text_config"]["torch_dtype"])
    case["devices"] = draw.choice([1, 2, 3, 4, 8, 16, 64] if case["deepspeed"] else [1, 1, 2, 8])
    case["tokens"] = draw_batches(draw, train)
    draw_rare_settings(draw, case)
    if stack in KEEP_CACHE_IN_TRAINING and train["flash_attn"] == "fa2" and family != "llama":
        train["disable_gradient_checkpointing"] = False  # with a cache, these models refuse padded batches
    draw_methods(draw, case)
    return as_chat(draw, case) if draw.random() < 0.06 else case
