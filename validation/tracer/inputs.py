"""Stands in for a checkpoint, a tokenizer and a dataset, so that a config.json is all that a job needs."""

import contextlib
import importlib
import importlib.util
import inspect
import json
import sys
import types
from pathlib import Path
from typing import Any

import datasets
import tokenizers
import torch
import transformers
from transformers.models.auto import modeling_auto


def quantize_experts(model: Any) -> None:
    """Axolotl's `quantize_moe_experts` patches a function of the loader, which the stand-in never calls."""
    patch = sys.modules.get("axolotl.monkeypatch.moe_quant")
    if not patch or not patch._moe_load_state["patched"]:
        return
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    for name in [name for name, weight in model.named_parameters() if weight.dim() == 3 and "expert" in name]:
        path, _, leaf = name.rpartition(".")
        owner = model.get_submodule(path)
        setattr(owner, leaf, torch.nn.Parameter(getattr(owner, leaf).data.cuda()))
        if hasattr(patch, "record_quantized_expert"):
            patch.record_quantized_expert(path, owner)
        replace_parameter_4bit(owner, leaf, compress_statistics=patch._moe_load_state["compress_statistics"])


def quantize(model: Any, settings: Any) -> Any:
    """With transformers' own quantizer, one weight at a time, as its loader does."""
    quantizer = transformers.quantizers.AutoHfQuantizer.from_config(settings, pre_quantized=False)
    weights = {name: parameter.data for name, parameter in model.named_parameters()}
    quantizer.preprocess_model(model, device_map={"": "cuda"})
    for name, weight in weights.items():
        if quantizer.param_needs_quantization(model, name) and transformers.__version__ < "5":
            quantizer.create_quantized_param(model, weight, name, "cuda")
            continue
        if quantizer.param_needs_quantization(model, name):
            loaded = quantizer.get_quantize_ops().convert({name: [weight.cuda()]}, full_layer_name=name, model=model)[
                name
            ]
        elif model.get_parameter(name).is_meta:
            loaded = torch.nn.Parameter(weight)
        else:
            continue
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, loaded)
    quantize_experts(model)
    torch.nn.Module.to(model, "cuda")
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)
    return model


def dtype_at_load(path: str, config: Any, requested: Any) -> Any:
    """Follows PreTrainedModel.from_pretrained and _get_dtype, in transformers' modeling_utils.py."""
    requested = requested or (torch.float32 if transformers.__version__ < "5" else "auto")
    if requested != "auto":
        return getattr(torch, requested) if isinstance(requested, str) else requested
    if stated := config.torch_dtype or config.get_text_config().torch_dtype:
        return stated
    # An Auto class that is given dtype=None erases the config's dtype. The real loader then reads the dtype of the
    # checkpoint's weights, for which the config.json on disk stands in.
    return transformers.AutoConfig.from_pretrained(path).torch_dtype


def warm_up_allocator(model: Any, device: str) -> None:
    """Since transformers 4.50 the loader first takes one segment for all the weights, and later tensors reuse it."""
    if warm_up := getattr(transformers.modeling_utils, "caching_allocator_warmup", None):
        quantizer = [None] if "hf_quantizer" in inspect.signature(warm_up).parameters else []
        warm_up(model, dict.fromkeys(dict(model.named_parameters()), device), *quantizer)


def load_weights(model: Any, device: str | None) -> None:
    """Without a device, the weights stay where they were made. measure/worker.py replaces this for real devices."""
    for parameter in model.parameters():  # Stray NaNs in the small ones would make fp16 skip its steps.
        getattr(parameter, "ds_tensor", parameter).data.zero_()
    if device:
        warm_up_allocator(model, device)
        model.to(device)


def build_without_weights() -> None:
    def from_pretrained(cls: Any, /, *args: object, config: Any, device_map: object = None, **kwargs: Any) -> Any:
        dtype = dtype_at_load(config.name_or_path, config, kwargs.get("dtype") or kwargs.get("torch_dtype"))
        home = importlib.import_module(
            "transformers." + ("modeling_utils" if transformers.__version__ < "5" else "initialization")
        )
        quantization = kwargs.get("quantization_config")
        loading = transformers.modeling_utils.set_quantized_state if quantization else contextlib.nullcontext
        with home.no_init_weights(), loading():
            model = cls._from_config(
                config,
                torch_dtype=dtype,
                attn_implementation=kwargs.get("attn_implementation") or config._attn_implementation_internal,
            )
        model.tie_weights()
        model.eval()
        load_weights(model, "cuda" if device_map not in (None, "cpu") and not quantization else None)
        return quantize(model, quantization) if quantization else model

    transformers.PreTrainedModel.from_pretrained = classmethod(from_pretrained)
    if importlib.util.find_spec("transformers.models.qwen2_5_omni"):  # Its own loader also reads the speakers' voices.
        transformers.Qwen2_5OmniForConditionalGeneration.from_pretrained = classmethod(from_pretrained)


def let_model_classes_load() -> None:
    """Newer trainers call a model's own class, where the older scripts call an Auto class that reads the config."""
    load = transformers.PreTrainedModel.from_pretrained.__func__

    def from_pretrained(cls: Any, path: str, /, *args: object, **kwargs: Any) -> Any:
        if "config" not in kwargs:
            attention = kwargs.get("attn_implementation")
            kwargs["config"] = transformers.AutoConfig.from_pretrained(path, attn_implementation=attention)
        if transformers.__version__ < "5" and not kwargs.get("dtype"):
            kwargs["config"].dtype = None  # transformers 4 then loads float32, whatever the config says.
        return load(cls, path, *args, **kwargs)

    transformers.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def name_architecture(folder: Path) -> None:
    """A real config.json names the model's class, which the newer trainers look up. A drawn one does not."""
    config = json.loads((folder / "config.json").read_text())
    for classes in (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ):
        if config["model_type"] in classes:
            config["architectures"] = [classes[config["model_type"]]]
    (folder / "config.json").write_text(json.dumps(config))


def stand_in_for_tokenizer(config: Any) -> str:
    """Gives LLaMA-Factory a tiny tokenizer and, for Qwen's vision models, an image processor. Returns the template."""
    from llamafactory.model import loader

    has_vision = config.model_type.startswith("qwen") and hasattr(config, "vision_config")
    special = {"<pad>": 0, "<|im_end|>": 1}
    if has_vision:
        special |= {"<|image_pad|>": config.image_token_id, "<|video_pad|>": config.video_token_id}
        special |= {"<|vision_start|>": config.vision_start_token_id, "<|vision_end|>": config.vision_end_token_id}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(special | {"x": 2}, "x"))
    words.add_special_tokens(list(special))
    is_class_checked = has_vision and transformers.__version__ < "5"
    kind = transformers.Qwen2TokenizerFast if is_class_checked else transformers.PreTrainedTokenizerFast
    tokenizer = kind(tokenizer_object=words, pad_token="<pad>", eos_token="<|im_end|>")
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    missing = config.get_text_config().vocab_size - len(tokenizer)  # Added tokens then outgrow the embedding.
    kind.__len__ = lambda self: missing + len(self.get_vocab())
    processor = tokenizer
    if has_vision:
        from_numpy = torch.from_numpy
        torch.from_numpy = lambda array: from_numpy(array).clone()  # so that the host's count sees the pixels
        size = {"shortest_edge": 56 * 56, "longest_edge": 1 << 24}
        images = transformers.Qwen2VLImageProcessor(patch_size=config.vision_config.patch_size, size=size)
        videos = [transformers.Qwen2VLVideoProcessor()] if hasattr(transformers, "Qwen2VLVideoProcessor") else []
        processor = transformers.Qwen2VLProcessor(images, tokenizer, *videos)
    loader.AutoTokenizer = types.SimpleNamespace(from_pretrained=lambda *args, **kwargs: tokenizer)
    loader.AutoProcessor = types.SimpleNamespace(from_pretrained=lambda *args, **kwargs: processor)
    return "qwen2_vl" if has_vision else "default"


def write_dataset(
    folder: Path, args: dict[str, Any], lengths: list[int], evaluated: int, config: Any, image_side: int
) -> None:
    stage = args.get("stage", "sft")
    media: dict[str, Any] = dict.fromkeys(["images", "videos", "audios"]) if stage != "sft" else {}
    image_ids: list[int] = []
    if image_side:
        import PIL.Image  # The bundle of `make measure` has no pictures, and no Pillow.

        media["images"] = [str(folder.with_suffix(".png"))]
        PIL.Image.new("RGB", (image_side, image_side)).save(media["images"][0])
        tokens = (image_side // (2 * config.vision_config.patch_size)) ** 2
        image_ids = [config.vision_start_token_id, *[config.image_token_id] * tokens, config.vision_end_token_id]

    def text(length: int, prefix: str = "") -> dict[str, Any]:
        ids = image_ids + [2] * (length - len(image_ids))
        return {f"{prefix}input_ids": ids, f"{prefix}attention_mask": [1] * length, f"{prefix}labels": [2] * length}

    def sample(length: int) -> dict[str, Any]:
        if stage == "pt":
            return {"input_ids": [2] * length, "attention_mask": [1] * length}
        if stage in ("dpo", "rm"):
            return text(length, "chosen_") | text(length, "rejected_") | media
        if stage == "kto":
            return text(length) | text(length, "kl_") | {"kto_tags": True} | media
        if args.get("packing"):
            return text(length) | media | {"position_ids": list(range(length))}
        return text(length) | media

    splits = {"train": datasets.Dataset.from_list([sample(length) for length in lengths])}
    if evaluated:
        splits["validation"] = datasets.Dataset.from_list([sample(max(lengths))] * evaluated)
    datasets.DatasetDict(splits).save_to_disk(str(folder))
