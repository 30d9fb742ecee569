"""Draws jobs for ms-swift's `sft`, `pt` and `rlhf`. The same seed and number give the same job."""

import random
from typing import Any

from validation import stack
from validation.cases import Case, catalog, model_config
from validation.random_jobs import PROJECTIONS, draw_deepspeed
from validation.random_models import DENSE, draw_dimensions, has_experts

FAMILIES = [
    *["llama", "llama", "qwen2", "qwen2", "qwen2", "qwen3", "qwen3", "qwen3", "mistral", "gemma3_text", "glm4"],
    *["qwen3_moe", "qwen2_vl", "qwen2_5_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl", "qwen3_vl_moe"],
]
STOCK_DEEPSPEED = ["zero0", "zero1", "zero2", "zero2", "zero2", "zero3", "zero3", "zero2_offload", "zero3_offload"]
OWN_LOSSES = ("enable_dft_loss", "enable_channel_loss", "sequence_parallel_size")
NOT_FOR_CLASSIFIERS = ("packing", "padding_free", "use_liger_kernel", "fsdp", "modules_to_save")


def some_of(draw: random.Random, choices: dict[str, list[Any]]) -> dict[str, Any]:
    """None leaves a key at its default."""
    return {key: value for key, values in choices.items() if (value := draw.choice(values)) is not None}


def draw_model(draw: random.Random, sees_images: bool) -> tuple[str, dict[str, Any]]:
    family = draw.choice([name for name in FAMILIES if sees_images or "_vl" not in name])
    sizes = {
        name: config
        for name, config in catalog().items()
        if config["model_type"] == family and "quantization_config" not in config
    }
    name = draw.choice(list(sizes))
    dimensions = draw_dimensions(draw, sizes[name])
    dimensions.get("text_config", dimensions)["num_hidden_layers"] = draw.randint(2, 3)
    if family.startswith("qwen3_vl"):  # transformers 4 has no default for this.
        dimensions["text_config"]["rope_scaling"] = {"rope_type": "default", "mrope_section": [24, 20, 20]}
    return name, dimensions


def draw_tuning(draw: random.Random, config: dict[str, Any], key: str) -> dict[str, Any]:
    sees_images = "vision_config" in config
    if draw.random() < 0.4:
        parts: dict[str, list[Any]] = {
            "freeze_vit": [None, False],
            "freeze_aligner": [None, False],
            "freeze_llm": [None],
        }
        names: dict[str, list[Any]] = {
            "freeze_parameters": [None, None, None, ["model.embed_tokens", "model.layers.0."]],
            "freeze_parameters_regex": [None, None, None, "mlp"],
            "trainable_parameters_regex": [None, r"layers\.1\."],
        }
        return {key: "full"} | some_of(draw, parts if sees_images else names if config["model_type"] in DENSE else {})
    train = some_of(draw, {key: [None, "lora"], "lora_rank": [None, 16, 64, 256], "lora_dropout": [None, None, 0.0]})
    if sees_images:
        train |= some_of(draw, {"freeze_vit": [None, None, False]})
        return train | draw.choice([{}, {}, {key: "lora_llm" if key == "tuner_type" else "lora"}])  # It came in 4.0.
    if config["model_type"] in DENSE:
        train |= some_of(
            draw,
            {
                "target_modules": [None, "all-linear", draw.sample(PROJECTIONS, draw.randint(1, 4))],
                "modules_to_save": [None] * 7 + [["embed_tokens", "lm_head"]],
            },
        )
    if "modules_to_save" not in train and not has_experts(config) and draw.random() < 0.25:
        train |= {"quant_method": "bnb", "quant_bits": 4}
    return train


def draw_kernels(draw: random.Random, case: Case, config: dict[str, Any]) -> dict[str, Any]:
    train = some_of(
        draw,
        {
            "attn_impl": [None, None, "sdpa", "eager", "flash_attn", "flash_attn", "flash_attention_2"],
            "gradient_checkpointing": [None, None, None, False],
            "use_logits_to_keep": [None] * 5 + [False],
        },
    )
    objective = case["train"].get("rlhf_type")
    if train.get("attn_impl", "").startswith("flash") and objective != "rm":
        train |= draw.choice([{}, {"padding_free": True}, {"packing": True}])
    # With Liger, KTO takes a loss that does not read ms-swift's batches, and a reward model looks for lm_head.
    if objective not in ("kto", "rm") and draw.random() < 0.25:
        train["use_liger_kernel"] = True
    if not objective:
        train |= draw.choice([{}] * 8 + [{"enable_dft_loss": True}, {"enable_channel_loss": True}])
        if has_experts(config) and draw.random() < 0.5:
            train["router_aux_loss_coef"] = 0.001
    if "vision_config" in config:
        train |= some_of(draw, {"vit_gradient_checkpointing": [None, None, False]})
    return train


def uses_zero3(case: Case) -> bool:
    return bool(case["train"].get("deepspeed", "").startswith("zero3") or (case["deepspeed"] or {}).get("stage") == 3)


def draw_back_end(draw: random.Random, case: Case) -> None:
    train = case["train"]
    is_quantized = "quant_bits" in train
    kind = draw.choice(["plain", "plain", "plain", "stock", "stock", "own", "fsdp"])
    case["devices"] = draw.choice([1, 1, 2, 4] if kind == "plain" else [2, 4, 8])
    case["deepspeed"] = draw_deepspeed(draw) if kind == "own" and not is_quantized else None
    if kind == "stock":
        train["deepspeed"] = draw.choice([name for name in STOCK_DEEPSPEED if not (is_quantized and "3" in name)])
    if uses_zero3(case):
        train.pop("modules_to_save", None)  # ZeRO-3 confuses the copies' hooks with their wrappers'.
    if "full" not in train.values() and case["stack"]["ms-swift"] >= "4":
        # This DeepSpeed offloads parameters only if all have one dtype, and adapters are fp32.
        (case["deepspeed"] or {}).pop("offload_param", None)
        if train.get("deepspeed") == "zero3_offload":
            train["deepspeed"] = "zero3"
    trains_whole_modules = "modules_to_save" in train or "lora_llm" in train.values()
    if kind == "fsdp" and case["command"] != "rlhf" and not is_quantized and not trains_whole_modules:
        own = {"fsdp_version": 2, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "cpu_ram_efficient_loading": True}
        own |= {"reshard_after_forward": draw.random() < 0.75, "activation_checkpointing": draw.random() < 0.5}
        has_stock = case["stack"]["ms-swift"] >= "4"
        train["fsdp"] = "fsdp2" if has_stock and draw.random() < 0.6 else {"fsdp_config": own}


def draw_precision(draw: random.Random, case: Case) -> dict[str, Any]:
    """float16 and float32 weights both turn fp16 on, whose scaler unscales only fp32 gradients."""
    train = case["train"]
    is_full = "full" in (train.get("tuner_type"), train.get("train_type"))
    is_scaled_by_torch = not case["deepspeed"] and "deepspeed" not in train
    widens_flash_tower = "lora_llm" in train.values() and train.get("attn_impl", "").startswith("flash")
    dtypes = ["bfloat16"] * 6 + ([] if (is_full or widens_flash_tower) and is_scaled_by_torch else ["float16"])
    if is_scaled_by_torch and not train.get("attn_impl", "").startswith("flash"):
        dtypes.append("float32")
    return {"torch_dtype": "bfloat16" if "fsdp" in train else draw.choice(dtypes)}


def draw_batches(draw: random.Random, case: Case) -> int:
    train = case["train"]
    tokens = draw.choice([1024, 2048, draw.randint(600, 2048), draw.randint(600, 2048)])
    train |= {"max_length": tokens, "gradient_accumulation_steps": draw.choice([1, 2, 2, 3])}
    train["dataloader_num_workers"] = 0  # The tracer cannot see into other processes.
    # KTO scores each prompt with the answer of another sample of its batch.
    sizes = [2, 3] if train.get("rlhf_type") == "kto" else [None, None, 2, 3]
    train |= some_of(draw, {"per_device_train_batch_size": sizes})
    if draw.random() < 0.25:
        train |= {"split_dataset_ratio": 0.1} | some_of(draw, {"per_device_eval_batch_size": sizes})
    return tokens


def draw_swift_job(seed: int, number: int) -> Case:
    draw = random.Random(f"swift-{seed}-{number}")
    objective = draw.choice(["sft"] * 6 + ["pt", "dpo", "dpo", "kto", "rm"])
    model, dimensions = draw_model(draw, sees_images=objective in ("sft", "dpo", "rm"))
    is_newest = draw.random() < 0.65
    case: Case = {"id": f"swift-{seed}-{number}", "trainer": "swift", "model": model, "dimensions": dimensions}
    case["command"] = objective if objective in ("sft", "pt") else "rlhf"
    case["stack"] = stack.named_stacks("swift")["swift-4.6" if is_newest else "swift-3.12"]
    config = model_config(case)
    train = case["train"] = {"rlhf_type": objective} if case["command"] == "rlhf" else {}
    train |= draw_tuning(draw, config, "tuner_type" if is_newest else "train_type")
    train |= draw_kernels(draw, case, config)
    draw_back_end(draw, case)
    train |= draw_precision(draw, case)
    case["tokens"] = draw_batches(draw, case)
    is_plain = case["command"] == "sft" and config["model_type"] in DENSE
    if is_plain and train.keys().isdisjoint(NOT_FOR_CLASSIFIERS) and draw.random() < 0.3:
        train |= {"task_type": "seq_cls", "num_labels": draw.choice([2, 20])}
    elif is_plain and case["devices"] > 1 and "use_logits_to_keep" not in train and draw.random() < 0.4:
        train["sequence_parallel_size"] = 2  # These models have an even number of key-value heads, so it is Ulysses.
        train |= draw.choice([{}, {"model_kwargs": {"celoss_parallel_size": 256}}])
        if train.get("attn_impl") == "eager":
            train["attn_impl"] = "sdpa"  # ms-swift does not split the other.
    adapts_all = train.get("target_modules") == "all-linear" and "modules_to_save" not in train
    if adapts_all and objective != "rm" and "fsdp" not in train and not uses_zero3(case) and "num_labels" not in train:
        train["target_modules"] = draw.choice(["all-linear", ["all-linear", "all-embedding"]])
    if (objective == "rm" or "num_labels" in train) and uses_zero3(case) and not is_newest:
        train["train_type"] = "full"  # This ZeRO-3 fails on the adapter's copy of the head.
        train.pop("quant_method", None)
    if "fsdp" in train and is_newest and ("full" not in train.values() or "vision_config" in config):
        train.pop("use_liger_kernel", None)  # Its loss would find the head still sharded.
    if not train.keys().isdisjoint(OWN_LOSSES) and "split_dataset_ratio" in train:
        train.pop("use_liger_kernel", None)  # It would be told to skip the logits, and get no labels.
    # Without DeepSpeed, the newest release shows Qwen3-VL's tower no blank picture, and DDP stops if that trains.
    trains_tower = (
        train.get("freeze_vit") is False or train.get("freeze_aligner") is False or "lora_llm" in train.values()
    )
    needs_picture = is_newest and config["model_type"].startswith("qwen3_vl") and trains_tower and case["devices"] > 1
    if "vision_config" in config and (draw.random() < 0.75 or needs_picture):
        case["image"] = 2 * config["vision_config"]["patch_size"] * draw.randint(8, 22)
    return case
