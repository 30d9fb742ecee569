"""Draws jobs for `axolotl train`. The same seed and number give the same job."""

import random
from typing import Any

from validation.cases import Case, catalog
from validation.random_jobs import PROJECTIONS, draw_deepspeed
from validation.random_models import draw_dimensions
from validation.stack import named_stacks

FAMILIES = ["llama", "llama", "llama", "qwen2", "qwen3", "qwen3", "mistral", "gemma2", "gemma3_text", "qwen3_moe"]
CUT_CROSS_ENTROPY = "axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"
LIGER = "axolotl.integrations.liger.LigerPlugin"
LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel")
REWARD_MODEL = {"reward_model": True, "model_type": "AutoModelForSequenceClassification", "num_labels": 1}
NAMED_PRECISION = {"bf16": {"enabled": True}, "fp16": {"enabled": False}}
Keys = dict[str, Any]


def some_of(draw: random.Random, choices: dict[str, list[Any]]) -> Keys:
    """None leaves the key to its default."""
    return {key: value for key, values in choices.items() if (value := draw.choice(values)) is not None}


def draw_model(draw: random.Random) -> tuple[str, Keys]:
    family = draw.choice(FAMILIES)
    sizes = {name: config for name, config in catalog().items() if config["model_type"] == family}
    name = draw.choice([name for name, config in sizes.items() if "quantization_config" not in config])
    dimensions = draw_dimensions(draw, sizes[name]) | {"num_hidden_layers": draw.randint(2, 3)}
    return name, dimensions | ({"num_experts": 8} if family == "qwen3_moe" else {})


def draw_adapter(draw: random.Random, has_experts: bool) -> Keys:
    train: Keys = draw.choice(
        [{"adapter": "lora"}] * 3
        + [{"adapter": "qlora", "load_in_4bit": True}] * 3
        + [{"adapter": "lora", "load_in_8bit": True}]
    ) | {"lora_r": draw.choice([8, 16, 32, 128]), "lora_alpha": 16}
    if has_experts or draw.random() < 0.3:
        train["lora_target_modules"] = PROJECTIONS[:4] if has_experts else draw.sample(PROJECTIONS, draw.randint(2, 7))
    else:
        train["lora_target_linear"] = True
    train |= some_of(draw, {"lora_dropout": [None, 0.0, 0.0, 0.05]})
    if "load_in_8bit" not in train and draw.random() < 0.3:
        train |= {key: draw.random() < 0.5 for key in LORA_KERNELS}
    return train


def draw_kernels(draw: random.Random) -> Keys:
    loss = draw.choice([None, None, "cut", "cut", "liger_fused_linear_cross_entropy"])
    train: Keys = {"plugins": [CUT_CROSS_ENTROPY]} if loss == "cut" else {loss: True} if loss else {}
    if draw.random() < 0.3:
        train |= {key: draw.random() < 0.75 for key in ("liger_rope", "liger_rms_norm", "liger_glu_activation")}
    if any(key.startswith("liger") for key in train):
        train["plugins"] = [*train.get("plugins", []), LIGER]
    return train


def draw_checkpointing(draw: random.Random, is_newest: bool) -> Keys:
    """The TRL of the older stack offloads by addresses that only a real allocator gives."""
    if draw.random() < 0.2:
        return {}
    more: list[Keys] = [{}, {}, {}, {"activation_offloading": is_newest}]
    more += [{"gradient_checkpointing_kwargs": {"use_reentrant": reenters}} for reenters in (True, False)]
    return {"gradient_checkpointing": True} | draw.choice(more)


def draw_batches(draw: random.Random, case: Case) -> Keys:
    cutoff = draw.choice([512, 1024, 2048, 2048, draw.randint(300, 2048)])
    train = some_of(draw, {"micro_batch_size": [1, 1, 2, 2, 4], "gradient_accumulation_steps": [1, 2, 2]})
    case["tokens"] = cutoff
    if draw.random() < 0.55 and "rl" not in case["train"] and "reward_model" not in case["train"]:
        train["sample_packing"] = True
        cutoff = case["tokens"] = cutoff - cutoff % 64
    elif draw.random() < 0.5:
        train["pad_to_sequence_len"] = draw.random() < 0.5
        case["tokens"] = draw.randint(cutoff // 2, cutoff)
    elif case["train"].get("flash_attention"):
        train["batch_flattening"] = "auto"
    if draw.random() < 0.25:
        train |= {"val_set_size": 0.1, "evals_per_epoch": 2} | some_of(draw, {"eval_batch_size": [None, 1, 4]})
    return train | {"sequence_len": cutoff}


def draw_fsdp(draw: random.Random, train: Keys) -> Keys:
    config: Keys = {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "state_dict_type": "FULL_STATE_DICT"}
    config |= some_of(draw, {"reshard_after_forward": [None, True, False], "offload_params": [None, False, True]})
    if "load_in_4bit" not in train:
        config |= some_of(draw, {"cpu_ram_efficient_loading": [None, True]})
    if "gradient_checkpointing" not in train:
        config["activation_checkpointing"] = True
    return {"fsdp_version": 2, "fsdp_config": config}


def draw_back_end(draw: random.Random, case: Case) -> None:
    train = case["train"]
    kinds = ["plain", "plain", "deepspeed"] + ["fsdp"] * ("rl" not in train and "reward_model" not in train)
    kind = "plain" if "load_in_8bit" in train else draw.choice(kinds)
    case["devices"] = draw.choice([1, 1, 2, 8] if kind == "plain" else [2, 4, 8])
    case["deepspeed"] = draw_deepspeed(draw) if kind == "deepspeed" else None
    if case["deepspeed"] and draw.random() < 0.6:
        case["deepspeed_sections"] = NAMED_PRECISION
    if kind == "fsdp":
        train |= draw_fsdp(draw, train)
    # The tracer skips torchao's compiled step, so it is drawn where the tensors that train are small.
    optimizers = [None, "adamw_torch"]
    if kind == "plain":
        optimizers += ["adamw_bnb_8bit"] + ["adamw_torch_8bit", "adamw_torch_4bit"] * (train.get("lora_r", 128) < 128)
    train |= some_of(draw, {"optimizer": optimizers})


def steer_round_crashes(case: Case, is_newest: bool) -> None:
    train = case["train"]
    if train.get("rl") == "kto":
        train["micro_batch_size"] = 2  # KTO pairs each prompt with another's answer.
        train["sequence_len"] += 2  # The older TRL cuts a sample that leaves no room for two special tokens.
    if "reward_model" in train:
        # The tracer's loader would build the decoder under the head in the dtype of config.json.
        case["dimensions"]["torch_dtype"] = "bfloat16"
    if ("rl" in train or "reward_model" in train) and not is_newest:
        train |= dict.fromkeys(LORA_KERNELS, False)  # Axolotl refuses them.
    if "rl" in train and "adapter" in train and case["devices"] > 1 and not case["deepspeed"]:
        train.pop("gradient_checkpointing_kwargs", None)  # DDP's search for unused parameters fails on reentry.
    if case["deepspeed"] and case["deepspeed"]["stage"] == 3:
        if "reward_model" in train and "adapter" in train and not is_newest:
            case["deepspeed"] = {"stage": 2}  # This ZeRO-3 fails on the adapter's copy of the head.
        if "reward_model" in train and "load_in_4bit" not in train and is_newest:
            case["deepspeed"] = {"stage": 2}  # Axolotl reads the head, which ZeRO-3 has sharded.
        if train.get("rl") == "kto" and "adapter" not in train and not is_newest:
            train["rl"] = "dpo"  # The older TRL cannot copy a sharded policy.
        train["plugins"] = [plugin for plugin in train.get("plugins", []) if plugin != CUT_CROSS_ENTROPY]
        if train.get("flash_attention") or train.get("attn_implementation") == "flash_attention_2":
            case["deepspeed_sections"] = NAMED_PRECISION  # The model would be built in float32.
        if "rl" in train and "adapter" in train and not is_newest:
            case["deepspeed_sections"] = NAMED_PRECISION  # This ZeRO-3 fails on float32 weights in the reference pass.
        if not is_newest and train.get("gradient_checkpointing"):
            train.pop("unfrozen_parameters", None)  # This ZeRO-3 fails on frozen weights in these checkpoints.
        if "adapter" in train and train.get("gradient_checkpointing") and not is_newest:
            train["gradient_checkpointing_kwargs"] = {"use_reentrant": True}
    if "rl" in train and "load_in_4bit" in train and case["devices"] > 1:
        train.pop("gradient_checkpointing_kwargs", None)  # Axolotl refuses reentrant ones here.
        if not is_newest and case["deepspeed"]:
            train.pop("gradient_checkpointing", None)  # The older ZeRO-3 fails on the other kind.
    if "fsdp_config" in train and case["model"].startswith("gemma-3") and not is_newest:
        train["fsdp_config"]["transformer_layer_cls_to_wrap"] = "Gemma3DecoderLayer"  # Its own list names a tower's.
    if "fsdp_config" in train and "load_in_4bit" in train and not is_newest:
        # Its patch for 4-bit weights rewrites the source of FSDP 2 in an older PyTorch than the tracer's.
        train["adapter"] = "lora"
        del train["load_in_4bit"]


def draw_axolotl_job(seed: int, number: int) -> Case:
    draw = random.Random(f"axolotl-{seed}-{number}")
    model, dimensions = draw_model(draw)
    older, newest = named_stacks("axolotl").values()
    case: Case = {"id": f"axolotl-{seed}-{number}", "trainer": "axolotl", "command": "train", "model": model}
    case |= {"dimensions": dimensions, "stack": draw.choice([older, newest, newest])}
    train = draw_adapter(draw, "num_experts" in dimensions) if draw.random() < 0.65 else {}
    kernel = draw.choice([None, "sdpa", "eager", *["flash_attention_2"] * 4])
    if kernel == "flash_attention_2" and (case["stack"] == older or draw.random() < 0.3):
        train["flash_attention"] = True
    elif kernel:
        train["attn_implementation"] = kernel
    objectives: list[Keys] = [{"rl": "dpo"}] * 2 + [
        {"rl": "kto", "remove_unused_columns": False},
        REWARD_MODEL,
    ]
    train |= draw.choice(objectives) if draw.random() < 0.25 else draw_kernels(draw)
    case["train"] = train | draw_checkpointing(draw, case["stack"] == newest)
    case["train"] |= draw_batches(draw, case)
    reenters = case["train"].get("gradient_checkpointing_kwargs", {}).get("use_reentrant")
    if not reenters and case["train"].keys().isdisjoint({"adapter", "rl", "reward_model"}) and draw.random() < 0.25:
        names = ["^lm_head.weight$", "^model.embed_tokens.weight$[:100]", "model.layers.[1-9]+.self_attn"]
        case["train"] |= {} if "num_experts" in dimensions else {"unfrozen_parameters": names}
    draw_back_end(draw, case)
    steer_round_crashes(case, case["stack"] == newest)
    return case
