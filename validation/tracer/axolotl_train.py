"""Runs `axolotl.cli.train` for a few optimizer steps."""

import gc
import importlib
import importlib.machinery
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import tokenizers
import torch
import transformers
import yaml

from validation.launch_script import FIRST_NODE
from validation.tracer import inputs, launchers, training
from validation.tracer.hollow_cuda import returning

# Axolotl imports these, and the traced jobs never call them. Without the first, no telemetry can leave.
UNUSED = ["posthog", "evaluate", "wandb", "zstandard", "fastcore", "fastcore.parallel", "numba"]
UNUSED += ["axolotl.utils.mistral", "axolotl.utils.mistral.mistral3_processor"]
QUIET = {"AXOLOTL_DO_NOT_TRACK": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}


def make_importable() -> None:
    os.environ.update(QUIET)
    torch.compile = lambda function=None, **options: function or (lambda later: later)
    for name in UNUSED:
        sys.modules[name] = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None), __version__="0")
    vars(sys.modules["numba"])["njit"] = lambda function: function
    vars(sys.modules["axolotl.utils.mistral"])["HFMistralTokenizer"] = type("Unused", (), {})


def stand_in_for_tokenizer() -> None:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1, "x": 2}, "x"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    transformers.AutoTokenizer.from_pretrained = transformers.AutoProcessor.from_pretrained = returning(tokenizer)


def preprocess_in_this_process() -> None:
    def alone(method: Any) -> Any:
        return lambda *args, **kwargs: method(*args, **kwargs | {"num_proc": None})

    for name in ("map", "save_to_disk"):
        setattr(datasets.Dataset, name, alone(getattr(datasets.Dataset, name)))


def stand_in_for_other_ranks() -> None:
    """They would report the same numbers of batches as this one."""
    for name in ("axolotl.utils.trainer", "axolotl.utils.samplers.multipack"):
        vars(importlib.import_module(name))["reduce_and_broadcast"] = lambda own, reduce: reduce([own()])


def skip_compiled_optimizer() -> None:
    """torchao's AdamW updates each tensor with kernels that torch.compile makes."""
    vars(importlib.import_module("torchao.optim.adam"))["single_param_adam"] = returning(None)


def samples_of(args: dict[str, Any], tokens: int) -> list[dict[str, Any]]:
    """Those of one row. A pair's prompt is one token, which is the heaviest split."""
    answer = "x " * (tokens - 2)
    if args.get("rl") == "kto":
        return [{"prompt": "x ", "completion": answer, "label": True}]
    if args.get("rl"):
        return [{"prompt": "x ", "chosen": answer, "rejected": answer}]
    if args.get("reward_model"):
        return [{"chosen": "x " + answer, "rejected": "x " + answer}]
    length = tokens // 2 - 1 if args.get("sample_packing") else tokens  # A packed row is seldom quite full.
    return [{"input_ids": [2] * length, "attention_mask": [1] * length, "labels": [2] * length}] * (tokens // length)


def write_dataset(path: Path, samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    return [{"path": str(path), "ds_type": "json", "split": "train"}]


def leave_preferences_to_trl() -> None:
    """Axolotl's formats for these need a chat template. TRL's trainers tokenize plain text to as many tokens."""

    def read_splits(config: Any, *args: object, **kwargs: object) -> list[Any]:
        sources = (config.datasets, config.test_datasets)
        return [source and datasets.Dataset.from_json(source[0]["path"]) for source in sources]

    module = vars(importlib.import_module("axolotl.common.datasets"))
    module["prepare_preference_datasets"] = read_splits
    module["prepare_datasets"] = lambda config, *args, **kwargs: (*read_splits(config), config.max_steps, [])


def with_data(args: dict[str, Any], devices: int, tokens: int, folder: Path) -> dict[str, Any]:
    row = samples_of(args, tokens)
    batch = args.get("micro_batch_size", 1)
    rows = devices * batch * args.get("gradient_accumulation_steps", 1) * (training.STEPS + 2)
    args = args | {"datasets": write_dataset(folder / "train.jsonl", row * rows), "max_steps": training.STEPS + 1}
    if args.pop("val_set_size", 0):
        rows = 2 * devices * max(batch, args.get("eval_batch_size", 1))
        args |= {"test_datasets": write_dataset(folder / "test.jsonl", row * rows), "eval_steps": training.STEPS - 1}
        args.pop("evals_per_epoch", None)
    args |= {"dataset_prepared_path": str(folder / "prepared"), "dataset_num_proc": 1, "output_dir": str(folder)}
    args.setdefault("seed", 42)  # Without one, rank 0 would send its own to the others.
    return args | {"save_strategy": "no", "dataloader_num_workers": 0, "dataloader_pin_memory": False}


def read_arguments(words: list[str]) -> dict[str, Any]:
    if words[0] != "axolotl.cli.train":
        raise ValueError(f"the command runs {words[0]}, not axolotl.cli.train")
    flags = {flag.removeprefix("--"): value for flag, value in zip(words[2::2], words[3::2], strict=True)}
    return dict(yaml.safe_load(Path(words[1]).read_text()) | flags)


def parse_plan(command: str, script: Path, devices: int) -> tuple[str, Any]:
    """Axolotl makes its TrainingArguments only after it has loaded the model, so those for DeepSpeed are made here."""
    make_importable()
    args = read_arguments(launchers.start(f"sh {script}", devices, FIRST_NODE).words)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "train.yaml").write_text(yaml.safe_dump(args | {"output_dir": scratch}))
        with mock.patch("transformers.utils.is_flash_attn_2_available", returning(True)):
            config = importlib.import_module("axolotl.cli.config").load_cfg(f"{scratch}/train.yaml")
    return config.base_model, transformers.TrainingArguments(
        per_device_train_batch_size=config.micro_batch_size,
        gradient_accumulation_steps=config.gradient_accumulation_steps,
        bf16=bool(config.bf16),
        fp16=bool(config.fp16),
        deepspeed=args.get("deepspeed"),
        report_to="none",
    )


def keys() -> list[str]:
    make_importable()
    schemas = [importlib.import_module("axolotl.utils.schemas.config").AxolotlInputConfig]
    schemas.append(importlib.import_module("axolotl.integrations.liger.args").LigerArgs)
    schemas.append(importlib.import_module("axolotl.integrations.cut_cross_entropy.args").CutCrossEntropyArgs)
    return [
        key for schema in schemas for name, field in schema.model_fields.items() for key in {name, field.alias or name}
    ]


def train(command: str, args: dict[str, Any], devices: int, tokens: int, mark: training.Mark) -> int:
    """Returns the number of trainable parameters."""
    make_importable()
    training.prepare(args, devices, mark)
    stand_in_for_tokenizer()
    preprocess_in_this_process()
    stand_in_for_other_ranks()
    if args.get("rl") or args.get("reward_model"):
        leave_preferences_to_trl()
        inputs.name_architecture(Path(args["base_model"]))
        inputs.let_model_classes_load()
    if args.get("optimizer") in ("adamw_torch_8bit", "adamw_torch_4bit"):
        skip_compiled_optimizer()
    transformers.trainer.DEFAULT_CALLBACKS.append(training.StopAfterSteps(mark, needs_flash=False))
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "train.yaml")
        config.write_text(yaml.safe_dump(with_data(args, devices, tokens, Path(scratch))))
        sys.argv = ["axolotl.cli.train"]
        importlib.import_module("axolotl.train")
        gc.freeze()  # Axolotl collects garbage often, and need not look through all that was imported.
        try:
            importlib.import_module("axolotl.cli.train").do_cli(str(config))
        except training.Finished as finished:
            return int(finished.args[0])
    raise RuntimeError(f"training ended before step {training.STEPS}")
