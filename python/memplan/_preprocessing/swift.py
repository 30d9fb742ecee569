"""ms-swift's pipeline prepares its datasets with the tokenizer alone. `megatron sft` shares that code."""

from __future__ import annotations

import dataclasses
import importlib
import json
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from memplan._preprocessing import HAS_SOUND, Job, dropped_above, lines_of_splits, with_cut

FOR_DATA = (
    "model|model_type|model_revision|use_hf|hub_token|check_model|seed|packing.*|lazy_tokenize|cached_.*dataset|"
    "custom_register_path|external_plugins|new_special_tokens|task_type|num_labels|max_model_len|model_kwargs|"
    "rlhf_type|per_device_.*|gradient_accumulation_steps"
)
SIDES = {"input_ids": "tokens", "chosen_input_ids": "chosen", "rejected_input_ids": "rejected"}
KTO_SIDES = {"chosen_input_ids": "tokens", "rejected_input_ids": "kl"}


def _as_flags(settings: dict[str, Any]) -> list[str]:
    """As swift/cli/main.py, parse_yaml_args, passes a config on."""
    words = []
    for key, value in settings.items():
        values = value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]
        words += [] if value is None else [f"--{key}", *map(str, values)]
    return words


def _pipeline(job: Job, scratch: str) -> Any:
    is_release_4 = importlib.import_module("swift").__version__ >= "4"
    train = "swift.pipelines.train" if is_release_4 else "swift.llm.train"
    arguments = importlib.import_module("swift.arguments.base_args" if is_release_4 else "swift.llm.argument.base_args")
    parts = [arguments.data_args.DataArguments, arguments.template_args.TemplateArguments]
    keys = [
        field.name for part in parts for field in dataclasses.fields(part) if field.name != "sequence_parallel_size"
    ]
    # Packing insists on FlashAttention, which is never loaded here.
    own = {"output_dir": scratch, "report_to": "none", "use_cpu": True, "attn_impl": "flash_attn"}
    settings = job.only("|".join([FOR_DATA, *keys])) | own | {"torch_dtype": "float32", "bf16": False, "fp16": False}

    command = (job.command.split() or ["rlhf" if "rlhf_type" in settings else "sft"])[-1].removesuffix(".py")
    module = {"pt": "pretrain" if is_release_4 else "pt"}.get(command, command)
    name = {"sft": "SwiftSft", "rlhf": "SwiftRLHF", "pretrain": "SwiftPretrain", "pt": "SwiftPt"}[module]
    kind = getattr(importlib.import_module(f"{train}.{module}"), name)

    def load_tokenizer(pipeline: Any) -> None:
        pipeline.model, pipeline.processor = pipeline.args.get_model_processor(load_model=False)

    skipped = {step: mock.DEFAULT for step in ["_prepare_callbacks"] if hasattr(kind, step)}
    with mock.patch.multiple(kind, _prepare_model_tokenizer=load_tokenizer, **skipped):
        return kind(_as_flags(settings))


def lines(job: Job, scratch: str) -> Iterator[str]:
    for name, value in (job.settings.get("ENV") or {}).items():
        os.environ.setdefault(name, str(value))
    pipeline = _pipeline(job, scratch)
    args = pipeline.args
    cutoff = pipeline.template.max_length
    sides = KTO_SIDES if getattr(args, "rlhf_type", "") == "kto" else SIDES

    def entry_of(row: Any) -> dict[str, Any]:
        samples = row if isinstance(row, list) else [row]
        if any(sample.get("input_features") is not None for sample in samples):
            raise ValueError(HAS_SOUND)
        pictures = {"images": any("pixel_values" in key for sample in samples for key in sample)}
        if args.packing:
            return {"tokens": getattr(args, "packing_length", None) or cutoff} | pictures
        return with_cut({side: len(row[key]) for key, side in sides.items() if key in row}, cutoff) | pictures

    train, evaluated = pipeline._prepare_dataset()
    yield from lines_of_splits(train, evaluated, entry_of)
    if args.truncation_strategy == "delete" and cutoff:
        yield dropped_above(cutoff)
