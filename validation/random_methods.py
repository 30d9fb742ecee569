"""Adds the methods beyond plain supervised tuning to a drawn job, where the real stack runs them."""

import random

from validation.cases import LINEAR_ATTENTION_KERNELS, Case, model_config, sees_images
from validation.random_models import has_experts
from validation.stack import stack_name

STAGES = ["sft"] * 8 + ["pt", "dpo", "dpo", "kto", "rm"]
OPTIMIZERS = ["adamw_8bit", "adafactor", "sgd"]  # paged state is no tensor, so the tracer cannot see it
OLD_STACKS = ("4.41", "4.46", "4.51")  # The tracer's bitsandbytes and Liger do not run on them.


def is_recent(case: Case) -> bool:
    return stack_name(case) not in OLD_STACKS


def zero_stage(case: Case) -> int:
    return int(case["deepspeed"]["stage"]) if case["deepspeed"] else 0


def draw_adapters(draw: random.Random, case: Case) -> None:
    train = case["train"]
    if draw.random() < 0.12:
        train["use_dora"] = True
    if draw.random() < 0.15 and "lm_head" not in train["lora_target"]:
        train["additional_target"] = draw.choice(["embed_tokens,lm_head", "lm_head", "norm"])
        # Older DeepSpeed's hooks crash on a copied module whose input needs a gradient.
        if zero_stage(case) == 3 and not case["stack"]["deepspeed"].startswith("0.20"):
            train["additional_target"] = "embed_tokens"
    if not (train.get("bf16") or train.get("fp16")):
        return
    if "additional_target" in train and case["stack"]["deepspeed"].startswith("0.20"):
        (case["deepspeed"] or {}).pop("offload_param", None)  # Offloaded parameters must have one dtype.
    if draw.random() < 0.15:
        train["upcast_layernorm"] = True
    if draw.random() < 0.3 and is_recent(case) and "use_dora" not in train:
        train["quantization_bit"] = 4 if zero_stage(case) == 3 else draw.choice([4, 4, 8])
        train["double_quantization"] = draw.random() < 0.7


def draw_pictures(draw: random.Random, case: Case, patch: int) -> None:
    train = case["train"]
    side = 2 * patch * draw.randint(4, min(24, int((case["tokens"] - 8) ** 0.5)))
    if draw.random() < 0.7:
        case["image"] = side
        train["image_resolution" if case["stack"]["llamafactory"] == "0.9.1" else "image_max_pixels"] = side**2
    if draw.random() < 0.5:
        train["freeze_vision_tower"] = False
    if draw.random() < 0.4 and is_recent(case):
        train["freeze_multi_modal_projector"] = False
    if not any(train.get(key) for key in ("bf16", "fp16", "pure_bf16")) and train["finetuning_type"] == "full":
        for key in ("freeze_vision_tower", "freeze_multi_modal_projector"):
            train.pop(key, None)  # Without autocast, the two need one dtype.


def draw_methods(draw: random.Random, case: Case) -> None:
    train, config = case["train"], model_config(case)
    if train["stage"] == "kto" and sees_images(config) and case["stack"]["transformers"] == "5.6.0":
        train["stage"] = "dpo"  # KTO passes no positions, and the model then wants token types that it does not get.
    if train["stage"] == "dpo":
        train["pref_loss"] = draw.choice(["sigmoid", "sigmoid", "simpo", "orpo"])
    if train["stage"] in ("dpo", "kto") and train["finetuning_type"] != "lora":
        case.pop("deepspeed_sections", None)  # the reference model would get an optimizer
    if config["model_type"] == "deepseek_v2" and zero_stage(case) == 3:
        case["deepspeed"] = {"stage": 2}
    if train["stage"] == "rm" and train["finetuning_type"] != "lora" and not case["deepspeed"]:
        train["disable_gradient_checkpointing"] = True  # DDP's search for unused parameters fails with it
    if train["finetuning_type"] == "lora":
        if has_experts(config) and stack_name(case) == "newest":
            train["lora_target"] = "o_proj"  # adapters on stacked experts are refused
        draw_adapters(draw, case)
        if train["stage"] == "rm":
            train.pop("neftune_noise_alpha", None)  # the value head's wrapper hides a PEFT model's embeddings
        if config["model_type"] == "deepseek_v2" and train.get("quantization_bit"):
            train["quantization_bit"] = 8  # the model reads its router's packed weight as a matrix
    elif train["stage"] == "rm" and case["stack"]["deepspeed"].startswith("0.20"):
        (case["deepspeed"] or {}).pop("offload_param", None)  # The value head is in another dtype.
    if not train["disable_gradient_checkpointing"] and draw.random() < 0.3 and is_recent(case):
        # Before DeepSpeed 0.19.3, ZeRO-3 releases frozen weights before a non-reentrant checkpoint has checked them.
        must_reenter = zero_stage(case) == 3 and train["finetuning_type"] != "full" and stack_name(case) == "5.2"
        train |= draw.choice([{"use_unsloth_gc": True}, {"use_reentrant_gc": must_reenter}])
    if draw.random() < 0.2 and "offload_optimizer" not in (case["deepspeed"] or {}):
        train["optim"] = draw.choice(OPTIMIZERS if is_recent(case) else OPTIMIZERS[1:])
    is_ddp = not case["deepspeed"] and case["devices"] > 1
    if draw.random() < 0.2 and is_recent(case):
        train["enable_liger_kernel"] = True
        if is_ddp and "lm_head" in train.get("lora_target", ""):
            train["lora_target"] = "all"  # Liger's loss passes over the head's adapter, for which DDP then waits.
    adapts_head = "lm_head" in train.get("lora_target", "") + train.get("additional_target", "")
    leaves_head = train["stage"] == "rm" and (adapts_head or train["finetuning_type"] == "full")
    leaves_router = config["model_type"] == "deepseek_v2" and train.get("lora_target") == "all"
    if is_ddp and (leaves_head or leaves_router):
        # A weight gets no gradient, so DDP has to search for it, which fails under reentrant checkpoints.
        train |= {"ddp_find_unused_parameters": True, "disable_gradient_checkpointing": True}
        train.pop("use_unsloth_gc", None)
    if sees_images(config) and train["stage"] != "pt":
        draw_pictures(draw, case, config["vision_config"].get("patch_size", 14))
    if "linear_key_head_dim" in config.get("text_config", config):
        if train["flash_attn"] == "fa2" or draw.random() < 0.5:
            case["kernels"] = LINEAR_ATTENTION_KERNELS
        if train.get("freeze_trainable_modules") == "self_attn":
            train["freeze_trainable_modules"] = "linear_attn"  # LLaMA-Factory knows only the first layers' names
            train["freeze_trainable_layers"] *= 2  # a lone layer may be one that has no such module
    if "moe" in config["model_type"] and draw.random() < 0.2:
        train["moe_aux_loss_coef"] = 0.01


def as_chat(draw: random.Random, case: Case) -> Case:
    kept = {key: value for key, value in case["train"].items() if key in ("flash_attn", "quantization_bit")}
    if model_config(case).get("torch_dtype") == "float32":
        kept["flash_attn"] = "sdpa"
    train = kept | {"infer_backend": "huggingface", "infer_dtype": draw.choice(["auto", "float16"])}
    job = {key: value for key, value in case.items() if key not in ("deepspeed_sections", "image")}
    return job | {"train": train, "deepspeed": None, "devices": 1}
