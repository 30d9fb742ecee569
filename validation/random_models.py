"""Draws a small model of any family that the tracer can build."""

import random
from typing import Any

from validation.cases import catalog
from validation.cut_down import EXPERT_COUNTS, cut_down, decoder_of

DrawnModel = tuple[str, dict[str, Any]]

DENSE = ["llama", "mistral", "qwen2", "qwen3"]
FAMILIES_SINCE = {
    "4.41": ["llama", "mistral", "qwen2", "mixtral", "phi3", "qwen2_moe", "gemma"],
    "4.46": ["gemma2", "qwen2_vl"],
    "4.51": ["qwen3", "qwen3_moe", "qwen2_5_vl", "gemma3_text", "glm4"],
    "5.2": [
        *["qwen3_vl", "qwen3_vl_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe"],
        *["glm4_moe", "deepseek_v2", "deepseek_v3", "smollm3"],
    ],
}


def has_experts(config: dict[str, Any]) -> bool:
    return any(decoder_of(config).get(key) for key in EXPERT_COUNTS)


def families_of(stack: str) -> list[str]:
    names = list(FAMILIES_SINCE)
    return [
        family
        for name in names[: names.index(stack) + 1 if stack in names else None]
        for family in FAMILIES_SINCE[name]
    ]


def draw_dense_dimensions(draw: random.Random, config: dict[str, Any]) -> dict[str, Any]:
    """Few layers keep a trace short, and make each one count for more."""
    layers = draw.randint(2, 12)
    dimensions: dict[str, Any] = {"num_hidden_layers": layers}
    if draw.random() < 0.5:
        kv_heads, group, head_dim = draw.choice([2, 4, 8]), draw.choice([1, 2, 4, 7]), draw.choice([64, 128])
        dimensions |= {
            "num_key_value_heads": kv_heads,
            "num_attention_heads": kv_heads * group,
            "head_dim": head_dim,
            "hidden_size": kv_heads * group * head_dim,
            "intermediate_size": 128 * draw.randint(16, 160),
            "vocab_size": draw.choice([8000, 32001, 64000, 151936]),
            "tie_word_embeddings": draw.random() < 0.3,
            "torch_dtype": draw.choice(["bfloat16", "bfloat16", "float16", "float32"]),
        }
    if config["model_type"] == "mistral":
        dimensions["sliding_window"] = draw.choice([None, 512, 4096])
    elif config["model_type"] == "llama":
        dimensions |= {"attention_bias": draw.random() < 0.15, "mlp_bias": draw.random() < 0.15}
    elif draw.random() < 0.15:
        dimensions |= {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": draw.randrange(layers)}
    if draw.random() < 0.1:
        dimensions["attention_dropout"] = 0.1
    return dimensions


def draw_dimensions(draw: random.Random, config: dict[str, Any]) -> dict[str, Any]:
    if config["model_type"] in DENSE:
        return draw_dense_dimensions(draw, config)
    return cut_down(config, layers=draw.randint(4, 7), experts=draw.choice([16, 32]), blocks=draw.randint(2, 6))


def draw_model(draw: random.Random, stack: str) -> DrawnModel:
    """A name from the catalog, and what to change in its config.json."""
    families = families_of(stack)
    family = draw.choice([name for name in families if name in DENSE] if draw.random() < 0.35 else families)
    sizes = {name: config for name, config in catalog().items() if config["model_type"] == family}
    name = draw.choice([name for name, config in sizes.items() if "quantization_config" not in config] or list(sizes))
    return name, draw_dimensions(draw, sizes[name])
