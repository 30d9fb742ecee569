"""Draws jobs for a plain script on the Trainer, over all families. The same seed and number give the same job."""

import random
from typing import Any

from validation import stack
from validation.cases import Case, model_config, sees_images
from validation.random_jobs import PROJECTIONS, draw_deepspeed
from validation.random_models import DENSE, draw_model, has_experts

STACKS = ["transformers-5.27"] * 4 + ["transformers-5.16", "transformers-4.57"]
NEEDS_TRANSFORMERS_5 = ("qwen3_5", "qwen3_5_moe")


def draw_keys(draw: random.Random, choices: dict[str, list[Any]]) -> dict[str, Any]:
    """None leaves a key out."""
    return {key: value for key, values in choices.items() if (value := draw.choice(values)) is not None}


def draw_lora(draw: random.Random, config: dict[str, Any]) -> dict[str, Any]:
    is_dense = config["model_type"] in DENSE
    targets = [None, ["all-linear"], *[draw.sample(PROJECTIONS, draw.randint(2, 5))] * is_dense]
    choices: dict[str, list[Any]] = {"lora_r": [None, 8, 256], "lora_dropout": [None, 0.0, 0.0]}
    if has_experts(config):
        choices["lora_dropout"] = [0.0]  # PEFT refuses dropout on stacked experts.
    return {"use_lora": True} | draw_keys(draw, choices | {"lora_target_modules": targets})


def draw_back_end(draw: random.Random, case: Case, config: dict[str, Any]) -> None:
    train = case["train"]
    kind = draw.choice(["alone", "alone", "ddp", "deepspeed", "deepspeed", "fsdp"])
    case["devices"] = 1 if kind == "alone" else draw.choice([2, 4, 8])
    case["deepspeed"] = zero = draw_deepspeed(draw) if kind == "deepspeed" else None
    is_partitioned = bool(zero and zero["stage"] == 3)
    if is_partitioned and (has_experts(config) or "vision_config" in config):
        case["deepspeed"] = {"stage": 2}  # Only code of the script's own could keep the ranks' gathers in step.
    elif is_partitioned and train.get("use_lora"):
        # ZeRO-3 releases frozen weights before a non-reentrant checkpoint has checked them.
        train["gradient_checkpointing_kwargs"] = {"use_reentrant": True}
    # accelerate 1.14 fails on tied embeddings, and later releases on Liger's loss beside adapters.
    can_shard = case["stack"]["accelerate"] != "1.14.0" and not (train.get("use_lora") and "use_liger_kernel" in train)
    if kind == "fsdp" and can_shard and not config["model_type"].startswith("gemma3"):
        train["fsdp"] = draw.choice(["full_shard auto_wrap", "full_shard auto_wrap", "shard_grad_op auto_wrap"])
    elif kind in ("ddp", "fsdp"):
        train["ddp_find_unused_parameters"] = False
    quantizes = train.get("use_lora") and kind in ("alone", "ddp") and not has_experts(config) and draw.random() < 0.4
    if quantizes and case["stack"]["transformers"] >= "5" and "vision_config" not in config:
        train |= {"load_in_4bit": True, "double_quant": draw.random() < 0.5}


def draw_own_job(seed: int, number: int) -> Case:
    draw = random.Random(f"transformers-{seed}-{number}")
    model, dimensions = draw_model(draw, "newest")
    config = model_config({"model": model, "dimensions": dimensions})
    name = draw.choice(STACKS[:-1] if config["model_type"] in NEEDS_TRANSFORMERS_5 else STACKS)
    tokens = draw.choice([512, 1024, 2048, draw.randint(400, 2048), draw.randint(400, 2048)])
    train: dict[str, Any] = {"max_length": tokens, "bf16": True}
    train["per_device_train_batch_size"] = draw.choice([1, 1, 2, 3])
    train |= draw_keys(
        draw,
        {
            "dtype": [None, "bfloat16", "bfloat16"],
            "attn_implementation": [None, None, "eager", "flash_attention_2"],
            "gradient_accumulation_steps": [None, 2, 2],
            "gradient_checkpointing": [None, True],
            "gradient_checkpointing_kwargs": [None, None, None, {"use_reentrant": True}, {"use_reentrant": False}],
            "pad_to_multiple_of": [None, None, 8, 64],
            "optim": [None, None, "adamw_torch"],
            "use_liger_kernel": [None] * 4 + [True] * (config["model_type"] in DENSE),
        },
    )
    if draw.random() < 0.5:
        train |= draw_lora(draw, config)
    if draw.random() < 0.2:
        train |= {"eval_strategy": "steps", "per_device_eval_batch_size": draw.choice([1, 2, 4])}
        train["prediction_loss_only"] = True  # The script has no metrics, and memplan has to be told so.
    case: Case = {"id": f"transformers-{seed}-{number}", "trainer": "transformers", "model": model, "train": train}
    case |= {"dimensions": dimensions, "tokens": tokens, "stack": stack.named_stacks("transformers")[name]}
    if sees_images(config):
        case["image"] = 448
        case["command"] = "448"
        train["freeze_vision_tower"] = draw.random() < 0.5
    draw_back_end(draw, case, config)
    return case
