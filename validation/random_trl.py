"""Draws jobs for TRL's scripts. The same seed and number give the same job."""

import random
from typing import Any

from validation.cases import Case, catalog
from validation.random_jobs import PROJECTIONS, draw_deepspeed
from validation.random_models import draw_dimensions
from validation.stack import named_stacks

FAMILIES = ["llama", "llama", "qwen2", "qwen2", "qwen3", "qwen3", "mistral", "gemma2", "qwen3_moe"]
STACKS = ["trl-1.21"] * 7 + ["trl-1.9", "trl-1.9", "trl-0.26", "trl-0.24", "trl-0.24-4.57"]


def since(case: Case, *release: int) -> bool:
    return tuple(map(int, case["stack"]["trl"].split("."))) >= release


def is_on_transformers_4(case: Case) -> bool:
    return bool(case["stack"]["transformers"] < "5")


def passes_model_keys(case: Case) -> bool:
    """The older scripts of `kto` and `reward` drop the dtype, the attention and the quantization."""
    return case["command"] in ("sft", "dpo") or since(case, 1, 8)


def draw_model(draw: random.Random) -> tuple[str, dict[str, Any]]:
    family = draw.choice(FAMILIES)
    sizes = {
        name: config
        for name, config in catalog().items()
        if config["model_type"] == family and "quantization_config" not in config
    }
    name = draw.choice(list(sizes))
    dimensions = draw_dimensions(draw, sizes[name]) | {"num_hidden_layers": draw.randint(2, 3)}
    return name, dimensions


def draw_lora(draw: random.Random, family: str) -> dict[str, Any]:
    train: dict[str, Any] = {"use_peft": True}
    named = draw.sample(PROJECTIONS[:4] if family == "qwen3_moe" else PROJECTIONS, draw.randint(2, 4))
    choices: dict[str, list[Any]] = {
        "lora_r": [None, 8, 64, 256],
        "lora_target_modules": [named] if family == "qwen3_moe" else [named, "all-linear", None],
        "lora_dropout": [None, 0.0, 0.1],
    }
    return train | {key: value for key, values in choices.items() if (value := draw.choice(values)) is not None}


def draw_precision(draw: random.Random, case: Case) -> dict[str, Any]:
    """Draws only what runs. With no key, TRL turns bf16 on."""
    train = case["train"]
    if not passes_model_keys(case):
        return {}
    if any(key.startswith("load_in") for key in train):
        return {"dtype": "bfloat16"}
    kind = draw.choice([{}, {}, {"bf16": True}, {"fp16": True}, {"bf16": False}])
    dtype = draw.choice([None, None, "bfloat16", "bfloat16", "float32"])
    if "fp16" in kind and not case["deepspeed"] and (not train.get("use_peft") or case["command"] == "reward"):
        dtype = "float32"  # The gradient scaler unscales only fp32 gradients.
    if kind == {"bf16": False} and case["deepspeed"]:
        dtype = "float32"  # Without a 16-bit mode, DeepSpeed expects fp32 weights.
    if kind == {"bf16": False} and train.get("attn_implementation") == "flash_attention_2":
        return {"dtype": "bfloat16"} | ({} if case["deepspeed"] else kind)  # flash-attn has no fp32 kernels.
    return kind | ({"dtype": dtype} if dtype else {})


def draw_batches(draw: random.Random, case: Case) -> int:
    train = case["train"]
    tokens = draw.choice([512, 1024, 2048, draw.randint(300, 2048), draw.randint(300, 2048)])
    train |= {"max_length": tokens, "per_device_train_batch_size": draw.choice([1, 1, 2, 3, 4])}
    if case["command"] == "kto":
        train["per_device_train_batch_size"] = draw.choice([2, 3])
    train["gradient_accumulation_steps"] = draw.choice([1, 2, 2, 3])
    if draw.random() < 0.25:
        train |= {"eval_strategy": "steps", "per_device_eval_batch_size": draw.choice([2, 4])}
    if (case["command"] in ("sft", "reward") or since(case, 1, 7)) and draw.random() < 0.2:
        train["pad_to_multiple_of"] = draw.choice([8, 64, 256])
    return tokens


def draw_fsdp(draw: random.Random, train: dict[str, Any]) -> dict[str, Any]:
    """Returns a config for accelerate, like those that TRL ships."""
    settings: dict[str, Any] = {"version": draw.choice([1, 2]), "auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    settings["cpu_ram_efficient_loading"] = draw.random() < 0.5
    if settings["version"] == 2:
        settings["reshard_after_forward"] = draw.random() < 0.75
    else:
        settings["sharding_strategy"] = draw.choice(["FULL_SHARD", "FULL_SHARD", "SHARD_GRAD_OP"])
        settings |= {"backward_prefetch": "BACKWARD_PRE", "use_orig_params": True}
    precision = "no" if train.get("bf16") is False else "bf16"
    config = {f"fsdp_{key}": value for key, value in settings.items()}
    return {"distributed_type": "FSDP", "mixed_precision": precision, "fsdp_config": config}


def recomputes_reentrantly(case: Case) -> bool:
    train = case["train"]
    is_on = train.get("gradient_checkpointing") is not False
    is_left_to_peft = "load_in_4bit" in train and not since(case, 0, 26)
    return is_on and (is_on_transformers_4(case) or is_left_to_peft or "gradient_checkpointing_kwargs" in train)


def draw_kernels(draw: random.Random, case: Case, family: str) -> dict[str, Any]:
    train: dict[str, Any] = draw.choice(
        [{}, {}, {"gradient_checkpointing": False}, {"gradient_checkpointing_kwargs": {"use_reentrant": True}}]
    )
    attention = draw.choice([None, None, "sdpa", "eager", "flash_attention_2"])
    if attention and (family != "gemma2" or not since(case, 1, 21)):  # transformers 5.21 leaves Gemma 2 only `eager`.
        train["attn_implementation"] = attention
    # From 0.25 to 1.14, the switch also chooses Liger's compiled preference losses.
    has_own_loss = case["command"] in ("dpo", "kto") and since(case, 0, 25) and not since(case, 1, 15)
    # Liger gives a reward model the forward pass of a language model, which fails.
    if draw.random() < 0.2 and not has_own_loss and case["command"] != "reward":
        train["use_liger_kernel"] = True
    return train


def draw_methods(draw: random.Random, case: Case) -> dict[str, Any]:
    """What only some commands, releases and back ends take."""
    train: dict[str, Any] = {}
    is_sharded = "accelerate" in case or (case["deepspeed"] or {}).get("stage") == 3
    if case["command"] == "sft":
        wrapped = {"packing": True, "packing_strategy": "wrapped"}
        train |= draw.choice([{}, {}, {}, {"packing": True}, {"packing": True}, wrapped])
        if not train and not since(case, 1, 0) and draw.random() < 0.3:
            train["padding_free"] = True
    stays_on_host = case["deepspeed"] and not since(case, 1, 21)  # Older releases then score with a model on the host.
    if case["command"] in ("dpo", "kto") and not is_sharded and not stays_on_host and draw.random() < 0.2:
        train["precompute_ref_log_probs"] = True
    if case["command"] == "kto" and not since(case, 0, 27):
        train["max_prompt_length"] = 1  # An answer is cut to what the longest prompt would leave.
    # From 0.25 to 1.7, what is offloaded depends on the allocator's addresses.
    if since(case, 1, 8) and not is_sharded and draw.random() < 0.12:
        train["activation_offloading"] = True
    return train


def draw_quantization(draw: random.Random, case: Case) -> dict[str, Any]:
    """The tracer quantizes with the loader of transformers 5."""
    if is_on_transformers_4(case) or not passes_model_keys(case) or (case["deepspeed"] or {}).get("stage") == 3:
        return {}
    nested = {"load_in_4bit": True, "use_bnb_nested_quant": True}
    return dict(draw.choice([{}, {}, {}, {"load_in_4bit": True}, nested]))


def draw_trl_job(seed: int, number: int) -> Case:
    draw = random.Random(f"trl-{seed}-{number}")
    model, dimensions = draw_model(draw)
    family = catalog()[model]["model_type"]
    command = draw.choice(["sft", "sft", "sft", "dpo", "dpo", "kto", "reward"])
    train = draw_lora(draw, family) if draw.random() < 0.5 else {}
    case: Case = {"id": f"trl-{seed}-{number}", "trainer": "trl", "command": command}
    case |= {"model": model, "dimensions": dimensions, "train": train}
    case["stack"] = named_stacks("trl")[draw.choice(STACKS)]
    case["deepspeed"] = draw_deepspeed(draw) if draw.random() < 0.35 else None
    case["devices"] = draw.choice([2, 4, 8] if case["deepspeed"] else [1, 1, 2, 4, 8])
    train |= draw_kernels(draw, case, family)
    if train.get("use_peft"):
        train |= draw_quantization(draw, case) | ({"lora_task_type": "SEQ_CLS"} if command == "reward" else {})
    train |= draw_precision(draw, case)
    case["tokens"] = draw_batches(draw, case)
    is_replicated = case["devices"] > 1 and not case["deepspeed"]
    may_shard = (command == "sft" or since(case, 1, 21)) and not train.get("fp16") and "load_in_4bit" not in train
    if is_replicated and may_shard and draw.random() < 0.6:
        case["accelerate"] = draw_fsdp(draw, train)
    elif is_replicated and train.get("use_peft") and recomputes_reentrantly(case):
        # For a PEFT model the Trainer has DDP look for unused parameters, which reentrant checkpoints break.
        train["ddp_find_unused_parameters"] = False
    stage = (case["deepspeed"] or {}).get("stage")
    if stage == 3 and train.get("use_peft") and not since(case, 1, 9):
        # ZeRO-3 releases frozen weights before a non-reentrant checkpoint has checked them.
        train["gradient_checkpointing_kwargs"] = {"use_reentrant": True}
    if command == "reward" and train.get("use_peft") and stage == 3 and not since(case, 1, 21):
        case["deepspeed"] = {"stage": 2}  # This ZeRO-3 fails on the adapter's copy of the head.
    if command == "sft" and "eval_strategy" in train and since(case, 0, 26) and not since(case, 0, 27):
        train.pop("use_liger_kernel", None)  # This release then reads an accuracy that is not there.
    train |= draw_methods(draw, case)
    return case
