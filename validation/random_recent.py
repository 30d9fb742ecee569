"""Draws jobs over the recent families, and over the methods that LLaMA-Factory has a switch for."""

import random
from typing import Any

from validation import random_jobs, stack
from validation.cases import Case, catalog, model_config
from validation.cut_down import cut_down, decoder_of
from validation.random_models import DrawnModel, draw_dense_dimensions, has_experts

FAMILIES = [
    *["gemma4", "gemma4", "llama4", "mistral3", "glm4v", "glm4_moe_lite", "glm_moe_dsa", "minimax_m2", "mimo_v2_flash"],
    *["nemotron_h", "internvl", "qwen2_5_omni", "granite", "olmo2", "olmo3", "seed_oss"],
]
PICTURE_SIDES = {"llama4": [336, 672], "internvl": [448, 896]}


def draw_model(draw: random.Random, families: list[str]) -> DrawnModel:
    family = draw.choice(families)
    name = draw.choice([name for name, config in catalog().items() if config["model_type"] == family])
    dimensions = cut_down(catalog()[name], draw.randint(4, 7), draw.choice([16, 32]), draw.randint(2, 4))
    if family == "llama4":  # Every token goes through every expert.
        dimensions["text_config"] |= {"num_local_experts": 4, "attention_chunk_size": draw.choice([512, 8192])}
    if family == "qwen2_5_omni":
        dimensions["talker_config"] = {"num_hidden_layers": 1}
    return name, dimensions


def draw_llamafactory_job(draw: random.Random, seed: int, number: int) -> Case:
    """As any of its jobs, with the names that these families have."""
    drawn = draw_model(draw, [family for family in FAMILIES if family != "mimo_v2_flash"])  # It came after 5.6.
    case = random_jobs.draw_job(seed, number, "5.6", drawn)
    train, family = case["train"], model_config(case)["model_type"]
    for key in ("freeze_extra_modules", "additional_target", "enable_liger_kernel", "moe_aux_loss_coef"):
        train.pop(key, None)
    if "freeze_trainable_modules" in train:
        train["freeze_trainable_modules"] = "all"
    if family in ("glm_moe_dsa", "glm4v") and not case["deepspeed"]:
        case["devices"] = 1  # DDP would wait for the gradients of the indexer, or of an idle tower.
    if decoder_of(model_config(case)).get("hidden_size_per_layer_input"):
        train.pop("use_unsloth_gc", None)  # It would go backward through the per-layer embeddings twice.
    if family == "gemma4" and train.get("freeze_trainable_layers", 0) < 0:
        train.pop("use_unsloth_gc", None)
        train["use_reentrant_gc"] = False  # Otherwise every batch leaks its shared keys.
    if family == "nemotron_h":
        train.pop("neat_packing", None)  # Its Mamba layers cannot take the square mask.
    if family == "qwen2_5_omni":
        train.pop("packing", None)
        train.pop("neat_packing", None)
        train["stage"] = "sft" if train["stage"] == "rm" else train["stage"]  # It cannot be given a value head.
        if (case["deepspeed"] or {}).get("stage") == 3:  # The speech decoder cannot be built under ZeRO-3.
            case["dimensions"]["enable_audio_output"] = False
    return case


def draw_method(draw: random.Random, case: Case) -> None:
    train = case["train"]
    method = draw.choice(["muon", "galore", "apollo", "dft", "eaft", "asft", "pissa", "tokens", "generation"])
    if method in ("muon", "galore", "apollo"):
        case["deepspeed"] = None
        train |= {f"use_{method}": True, "finetuning_type": "full", "pure_bf16": draw.random() < 0.6}
    if method in ("galore", "apollo"):
        # memplan takes every step for one that renews the projectors.
        train |= {f"{method}_rank": draw.choice([16, 128, 512]), f"{method}_update_interval": 1}
        if draw.random() < 0.4:
            train |= {f"{method}_layerwise": True, "gradient_accumulation_steps": 1}
            case["devices"] = 1
    if method in ("dft", "eaft", "asft"):
        train |= {f"use_{method}_loss": True} | ({"finetuning_type": "full"} if method == "asft" else {})
    if method == "pissa":
        train |= {"pissa_init": True, "pissa_iter": draw.choice([-1, 16]), "finetuning_type": "lora"}
    if method == "tokens":
        train["add_special_tokens"] = "<a>,<b>"
    if method == "generation":
        train |= {"predict_with_generate": True, "max_new_tokens": 2, "eval_strategy": "steps"}
        train["generation_max_length"] = train["cutoff_len"] + 2
        train["per_device_eval_batch_size"] = draw.choice([1, 4])
        case["devices"] = 1  # The stand-in for the other ranks cannot gather texts.


def draw_method_job(draw: random.Random, seed: int, number: int) -> Case:
    name = draw.choice(["Llama-3.2-3B", "Qwen2.5-1.5B", "Qwen3-4B"])
    tokens = draw.choice([256, 1024, 8 * draw.randint(40, 256)])
    train = {"finetuning_type": draw.choice(["lora", "full"]), "bf16": True, "optim": "adamw_torch"}
    train |= {"cutoff_len": tokens, "per_device_train_batch_size": draw.choice([1, 2, 4])}
    train |= {"gradient_accumulation_steps": draw.choice([1, 2]), "disable_gradient_checkpointing": draw.random() < 0.3}
    case: Case = {"id": f"method-{seed}-{number}", "model": name, "train": train, "tokens": tokens}
    case["dimensions"] = draw_dense_dimensions(draw, catalog()[name]) | {"torch_dtype": "bfloat16"}
    case |= {"stack": stack.named_stacks()["5.6"], "devices": draw.choice([1, 2, 8])}
    case["deepspeed"] = draw.choice([None, None, {"stage": 2}])
    draw_method(draw, case)
    return case


def draw_media(draw: random.Random, case: Case, family: str) -> None:
    case["train"]["freeze_vision_tower"] = draw.random() < 0.5
    if family == "qwen2_5_omni":
        case["dimensions"]["enable_audio_output"] = False  # The script loads the thinker alone.
        case["audio"] = draw.choice([2, 8])
    if family == "llama4":
        case["train"]["bf16"] = True  # Its tower does not cast the processor's float32 pixels.
    case["image"] = draw.choice(PICTURE_SIDES.get(family, [448, 672]))
    case["tokens"] = case["train"]["max_length"] = case["tokens"] + 1300
    case["command"] = f"{case['image']},{case.get('audio', '')}"


def draw_script_job(draw: random.Random, seed: int, number: int) -> Case:
    """On the newer releases of transformers, and with pictures, which the tracer makes for such a script."""
    model, dimensions = draw_model(draw, FAMILIES)
    tokens = draw.choice([512, 1024, draw.randint(300, 1500)])
    train: dict[str, Any] = {"max_length": tokens, "dtype": "bfloat16", "bf16": draw.random() < 0.8}
    train |= {"per_device_train_batch_size": draw.choice([1, 2]), "gradient_accumulation_steps": draw.choice([1, 2])}
    train |= {"gradient_checkpointing": draw.random() < 0.6, "optim": draw.choice(["adamw_torch_fused", "sgd"])}
    train["attn_implementation"] = draw.choice([None, None, "eager"])
    case: Case = {"id": f"script-{seed}-{number}", "trainer": "transformers", "model": model, "train": train}
    versions = stack.named_stacks("transformers")[draw.choice(["transformers-5.16", "transformers-5.27"])]
    case |= {"dimensions": dimensions, "tokens": tokens, "stack": versions, "devices": 1, "deepspeed": None}
    config = model_config(case)
    if "vision_config" in config or "thinker_config" in config:
        draw_media(draw, case, config["model_type"])
    elif draw.random() < 0.3:
        train |= {"eval_strategy": "steps", "per_device_eval_batch_size": 1, "compute_metrics": True}
        train["eval_samples"] = draw.choice([2, 6])
    if draw.random() < 0.5:
        targets = ["q_b_proj" if "kv_lora_rank" in decoder_of(config) else "q_proj", "o_proj"]
        targets = (
            ["in_proj"] if config["model_type"] == "nemotron_h" else targets
        )  # Its first layers have no attention.
        train |= {"use_lora": True, "lora_dropout": 0 if has_experts(config) else 0.05, "lora_target_modules": targets}
        if "image" in case:
            train["freeze_vision_tower"] = True  # PEFT cannot adapt Gemma 4's clipped layers.
    return case


def draw_recent_job(seed: int, number: int) -> Case:
    draw = random.Random(f"recent-{seed}-{number}")
    return (draw_llamafactory_job, draw_script_job, draw_method_job)[number % 3](draw, seed, number)
