"""Runs TRL's own script for `sft`, `dpo`, `kto` or `reward` for a few optimizer steps."""

import dataclasses
import importlib
import os
import tempfile
from pathlib import Path
from typing import Any

import accelerate
import datasets
import tokenizers
import torch
import transformers
import yaml

from validation import launch_script
from validation.tracer import inputs, training, trl_launch

COMMANDS = ("sft", "dpo", "kto", "reward")


def stand_in_for_tokenizer() -> None:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1, "x": 2}, "x"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    tokenizer.chat_template = "{{ messages }}"  # Without one, the older script of `kto` adds tokens to the model.
    for loader in (transformers.AutoProcessor, transformers.AutoTokenizer):
        loader.from_pretrained = lambda *args, **kwargs: tokenizer


def stand_in_for_dataset(command: str, tokens: int, rows: dict[str, int], packs: bool) -> None:
    """Each sample has `tokens` tokens, counting the closing one that TRL adds. Two that are packed fill one row.

    A prompt is one token. That is the heaviest split, because DPO and KTO copy the logits of the completions.
    """
    answer = "x " * (tokens - 2)
    texts = ["x " * (length - 1) for length in ([tokens // 2, tokens - tokens // 2] if packs else [tokens])]
    samples: list[dict[str, Any]] = [{"prompt": "x ", "chosen": answer, "rejected": answer}]
    if command == "sft":
        samples = [{"text": text} for text in texts]
    elif command == "kto":
        samples = [{"prompt": "x ", "completion": answer, "label": True}]
    elif command == "reward":
        samples = [{"chosen": texts[0], "rejected": texts[0]}]
    splits = {name: datasets.Dataset.from_list(samples * count) for name, count in rows.items()}
    datasets.load_dataset = lambda *args, **kwargs: datasets.DatasetDict(splits)


def let_dpo_start() -> None:
    """Before TRL 0.27, the trainers of DPO and KTO write to this attribute, which transformers 5 removed."""
    transformers.PreTrainedModel.warnings_issued = {}


def read_arguments(words: list[str]) -> dict[str, Any]:
    flags = {flag.removeprefix("--"): value for flag, value in zip(words[1::2], words[2::2], strict=True)}
    return dict(yaml.safe_load(Path(flags.pop("config")).read_text()) | flags)


def parse_plan(command: str, script: Path, devices: int) -> tuple[str, Any]:
    _, training_args, model_args, _ = trl_launch.parse(command, launch_script.command_of(script), devices)
    return model_args.model_name_or_path, training_args


def keys() -> list[str]:
    parsers = [importlib.import_module(f"trl.scripts.{command}").make_parser() for command in COMMANDS]
    parts = [part for parser in parsers for part in parser.dataclass_types]
    return [field.name for part in parts for field in dataclasses.fields(part) if field.init]


def train(command: str, args: dict[str, Any], devices: int, tokens: int, mark: training.Mark) -> int:
    """Returns the number of trainable parameters."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    torch._dynamo.config.disable = True  # Liger compiles its preference losses, which the hollow device cannot run.
    training.prepare(args, devices, mark)
    step_rows = devices * args.get("per_device_train_batch_size", 8) * args.get("gradient_accumulation_steps", 1)
    rows = {"train": step_rows * (training.STEPS + 1)}
    if args.get("eval_strategy", "no") != "no":
        rows["test"] = 2 * args.get("per_device_eval_batch_size", 8) * devices
        args.update(eval_strategy="steps", eval_steps=training.STEPS - 1)
    stand_in_for_tokenizer()
    stand_in_for_dataset(command, tokens, rows, bool(args.get("packing")))
    inputs.let_model_classes_load()
    inputs.name_architecture(Path(args["model_name_or_path"]))
    if command in ("dpo", "kto") and transformers.__version__ >= "5":
        let_dpo_start()
    if command == "reward":  # The stand-in for the other ranks cannot gather a column of scores, which are only logged.
        accelerate.Accelerator.gather = lambda self, tensor: tensor
    # The scripts take no callbacks of their own.
    transformers.trainer.DEFAULT_CALLBACKS.append(training.StopAfterSteps(mark, needs_flash=False))

    with tempfile.TemporaryDirectory() as scratch:
        args.update(dataset_name="unused", output_dir=f"{scratch}/out", report_to="none", save_strategy="no")
        args.update(max_steps=training.STEPS + 1, dataloader_num_workers=0, dataloader_pin_memory=False)
        config = Path(scratch, "train.yaml")
        config.write_text(yaml.safe_dump(args))
        script = importlib.import_module(f"trl.scripts.{command}")
        try:
            script.main(*script.make_parser().parse_args_and_config(["--config", str(config)]))
        except training.Finished as finished:
            return int(finished.args[0])
    raise RuntimeError(f"training ended before step {training.STEPS}")
