"""What each family's processor makes of one square picture, or of some sound, without the processor's files."""

import math
from typing import Any

import torch
import transformers

Inputs = dict[str, torch.Tensor]
MEL_FRAMES_PER_SECOND = 100


def zeros(*shape: int) -> torch.Tensor:
    """A view of one number, since a dataset reads a picture only when its batch is made."""
    return torch.zeros(()).expand(*shape)


def as_patches(tower: Any, pixels: int) -> tuple[int, Inputs]:
    side = pixels // tower.patch_size
    values = zeros(side**2, 3 * tower.temporal_patch_size * tower.patch_size**2)
    return side**2 // 4, {"pixel_values": values, "image_grid_thw": torch.tensor([[1, side, side]])}


def as_whole(tower: Any, pixels: int) -> tuple[int, Inputs]:
    sizes = torch.tensor([[pixels, pixels]])
    return (pixels // tower.patch_size) ** 2 // 4, {"pixel_values": zeros(1, 3, pixels, pixels), "image_sizes": sizes}


def as_tiles(tower: Any, pixels: int) -> tuple[int, Inputs]:
    tile, patch = (size if isinstance(size, int) else size[0] for size in (tower.image_size, tower.patch_size))
    tiles = math.ceil(pixels / tile) ** 2
    tiles += tiles > 1  # the thumbnail
    return tiles * (tile // patch) ** 2 // 4, {"pixel_values": zeros(tiles, 3, tile, tile)}


def keep_real_tokens(count: int) -> None:
    """Gemma 4's pooler finds its padding in a tensor that is too large to have values here."""
    pooler = transformers.models.gemma4.modeling_gemma4.Gemma4VisionPooler
    forward = pooler.forward

    def with_mask(*args: object, **kwargs: object) -> tuple[torch.Tensor, torch.Tensor]:
        states, mask = forward(*args, **kwargs)
        mask[:, count:] = False
        return states, mask

    pooler.forward = with_mask


def as_padded_patches(tower: Any, pixels: int) -> tuple[int, Inputs]:
    """Gemma 4 scales any square to 16 by 16 tokens, and pads it to 280."""
    side, patches = 16 * tower.pooling_kernel_size, 280 * tower.pooling_kernel_size**2
    keep_real_tokens(16**2)
    places = torch.full((1, patches, 2), -1)
    places[0, : side**2] = torch.cartesian_prod(torch.arange(side), torch.arange(side))
    return 16**2, {"pixel_values": zeros(1, patches, 3 * tower.patch_size**2), "image_position_ids": places}


def picture(config: Any, pixels: int) -> tuple[list[int], Inputs]:
    """Its tokens, and the model's other inputs."""
    forms = {"mistral3": as_whole, "llama4": as_tiles, "internvl": as_tiles, "gemma4": as_padded_patches}
    count, inputs = forms.get(config.model_type, as_patches)(config.vision_config, pixels)
    start = getattr(config, "vision_start_token_id", getattr(config, "image_start_token_id", 0))
    return [start, *[config.image_token_id] * count, getattr(config, "vision_end_token_id", 0)], inputs


def sound(config: Any, seconds: int) -> tuple[list[int], Inputs]:
    frames = seconds * MEL_FRAMES_PER_SECOND
    inputs = {"input_features": zeros(1, config.audio_config.num_mel_bins, frames)}
    inputs["feature_attention_mask"] = torch.ones(1, frames, dtype=torch.int32)
    return [config.audio_start_token_id, *[config.audio_token_id] * (frames // 4), config.audio_end_token_id], inputs


def token_types(config: Any, row: torch.Tensor, has_picture: bool) -> Inputs:
    """Some families' processors also say which tokens are a picture's."""
    places_patches = has_picture and hasattr(config.vision_config, "temporal_patch_size")
    if hasattr(config, "audio_start_token_id") or transformers.__version__.startswith("4"):
        return {}
    if not places_patches and config.model_type != "gemma4":
        return {}
    return {"mm_token_type_ids": (row == config.image_token_id).int()}
