"""Cuts a model's config.json down to a few layers, so that a trace takes seconds and each layer counts for more."""

from typing import Any

Config = dict[str, Any]
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def decoder_of(config: Config) -> Config:
    root = config.get("thinker_config", config)
    return dict(root.get("text_config", root))


def cut_decoder(decoder: Config, layers: int, experts: int) -> Config:
    changes: Config = {"num_hidden_layers": layers}
    changes |= {key: experts for key in EXPERT_COUNTS if (decoder.get(key) or 0) > 32}
    for key, value in decoder.items():  # Such as `layer_types`, or a letter for each layer.
        is_sequence = isinstance(value, list) or key.endswith("pattern") and isinstance(value, str)
        if is_sequence and len(value) == decoder["num_hidden_layers"]:
            changes[key] = value[:layers]
    if "*" not in changes.get("hybrid_override_pattern", "*"):  # A cache takes its length from a layer of attention.
        changes["hybrid_override_pattern"] = changes["hybrid_override_pattern"][:-1] + "*"
    if decoder.get("num_kv_shared_layers"):  # Each kind of layer must come before those that share its keys.
        kinds = [("full_attention", "sliding_attention")[(layers - 1 - i) % 2] for i in range(layers)]
        changes |= {"layer_types": kinds, "num_kv_shared_layers": layers // 2}
    return changes


def cut_tower(tower: Config, blocks: int) -> Config:
    changes: Config = {key: blocks for key in ("depth", "num_hidden_layers", "encoder_layers") if key in tower}
    changes |= {key: [1] for key in ("deepstack_visual_indexes", "fullatt_block_indexes") if tower.get(key)}
    return changes or {"depth": blocks}


def cut_down(config: Config, layers: int, experts: int, blocks: int) -> Config:
    """What to change in the config, section by section."""
    root = config.get("thinker_config", config)
    changes = cut_decoder(decoder_of(config), layers, experts)
    changes = {"text_config": changes} if "text_config" in root else changes
    changes |= {key: cut_tower(root[key], blocks) for key in ("vision_config", "audio_config") if root.get(key)}
    changes = {"thinker_config": changes} if root is not config else changes
    return changes | ({"quantization_config": None} if "quantization_config" in config else {})
