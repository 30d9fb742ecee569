"""A plain script on transformers' Trainer, as people write them, which runs for a few optimizer steps."""

import dataclasses
import re
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from validation import launch_script
from validation.tracer import launch, pictures, training

TOWERS = r".*(visual|vision_tower|vision_model|audio_tower|multi_modal_projector|embed_vision|embed_audio).*"
TOKEN = 2


@dataclasses.dataclass
class ScriptArguments:
    model_name_or_path: str
    max_length: int
    dtype: str = "float32"
    attn_implementation: str | None = None
    use_lora: bool = False
    lora_r: int = 64
    lora_dropout: float = 0.05
    lora_target_modules: list[str] | None = None
    modules_to_save: list[str] | None = None
    use_dora: bool = False
    load_in_4bit: bool = False
    double_quant: bool = False
    freeze_vision_tower: bool = False
    pad_to_multiple_of: int = 1
    image_side: int = 0  # of the one picture in each sample
    audio_seconds: int = 0
    compute_metrics: bool = False
    eval_samples: int = 0


def parser() -> Any:
    return transformers.HfArgumentParser((ScriptArguments, transformers.TrainingArguments))


def load_model(script: ScriptArguments, settings: Any) -> Any:
    config = transformers.AutoConfig.from_pretrained(script.model_name_or_path)
    has_tower = hasattr(config, "vision_config")
    options: dict[str, Any] = {"dtype": script.dtype, "attn_implementation": script.attn_implementation}
    if script.load_in_4bit:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=script.double_quant,
            bnb_4bit_compute_dtype=torch.float16 if settings.fp16 else torch.bfloat16 if settings.bf16 else None,
        )
    kind = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    if hasattr(config, "thinker_config"):
        kind, options["config"] = transformers.Qwen2_5OmniThinkerForConditionalGeneration, config.thinker_config
        config.thinker_config._attn_implementation = script.attn_implementation
    model = kind.from_pretrained(script.model_name_or_path, **options)
    for name, parameter in model.named_parameters():
        if script.freeze_vision_tower and re.fullmatch(TOWERS, name):
            parameter.requires_grad_(False)
    if script.load_in_4bit:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    if settings.gradient_checkpointing and script.use_lora:
        model.enable_input_require_grads()
    return add_adapters(model, script) if script.use_lora else model


def add_adapters(model: Any, script: ScriptArguments) -> Any:
    names = script.lora_target_modules or ["all-linear"]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=script.lora_r,
        lora_dropout=script.lora_dropout,
        target_modules="all-linear" if names == ["all-linear"] else names,
        exclude_modules=TOWERS if script.freeze_vision_tower else None,
        modules_to_save=script.modules_to_save,
        use_dora=script.use_dora,
    )
    return peft.get_peft_model(model, config)


def sample(script: ScriptArguments, config: Any, tokens: int) -> dict[str, torch.Tensor]:
    """One row of a batch, with its padding."""
    ids: list[int] = []
    media: pictures.Inputs = {}
    for make, size in ((pictures.picture, script.image_side), (pictures.sound, script.audio_seconds)):
        own_ids, inputs = make(config, size) if size else ([], {})
        ids, media = ids + own_ids, media | inputs
    padding = -tokens % script.pad_to_multiple_of
    row = torch.tensor([ids + [TOKEN] * (tokens + padding - len(ids))])
    media |= pictures.token_types(config, row, bool(script.image_side))
    mask = torch.tensor([[1] * tokens + [0] * padding])
    return {"input_ids": row, "attention_mask": mask, "labels": torch.full_like(row, TOKEN)} | media


def collate(samples: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    return {key: torch.cat([row[key] for row in samples]) for key in samples[0]}


def parse_flags(words: list[str]) -> dict[str, Any]:
    """The flags that are given, with their types."""
    parsed = vars(parser().parse_args(words))
    return {key: value for key, value in parsed.items() if f"--{key}" in words}


def read_arguments(words: list[str]) -> dict[str, Any]:
    return parse_flags(words[1:])


def parse_plan(command: str, script: Path, devices: int) -> tuple[str, Any]:
    words = launch_script.command_of(script)
    launch.apply_accelerate_config(script.with_name("accelerate.yaml"), devices)
    first = next(index for index, word in enumerate(words) if word.endswith(".py")) + 1
    own, settings = parser().parse_args_into_dataclasses(words[first:])
    return own.model_name_or_path, settings


def keys() -> list[str]:
    return [field.name for field in dataclasses.fields(transformers.TrainingArguments) if field.init]


def train(command: str, args: dict[str, Any], devices: int, tokens: int, mark: training.Mark) -> int:
    """`command` is a picture's side, a comma and the seconds of sound. Returns the number of trainable parameters."""
    training.prepare(args, devices, mark)
    if args.get("eval_strategy", "no") != "no":
        args.update(eval_strategy="steps", eval_steps=training.STEPS - 1)
    with tempfile.TemporaryDirectory() as scratch:
        args.update(output_dir=scratch, report_to="none", save_strategy="no", max_steps=training.STEPS + 1)
        args.update(dataloader_pin_memory=False, remove_unused_columns=False)
        args.update(zip(("image_side", "audio_seconds"), map(int, filter(None, command.split(","))), strict=False))
        script, settings = parser().parse_dict(args)
        model = load_model(script, settings)
        rows = [sample(script, model.config, tokens)] * devices
        step = settings.per_device_train_batch_size * settings.gradient_accumulation_steps
        trainer = transformers.Trainer(
            model,
            settings,
            data_collator=collate,
            train_dataset=rows * step * settings.max_steps,
            eval_dataset=rows * (script.eval_samples // devices or 2 * settings.per_device_eval_batch_size),
            compute_metrics=(lambda predictions: {}) if script.compute_metrics else None,
            callbacks=[training.StopAfterSteps(mark, script.attn_implementation == "flash_attention_2")],
        )
        try:
            trainer.train()
        except training.Finished as finished:
            return int(finished.args[0])
    raise RuntimeError(f"training ended before step {training.STEPS}")
