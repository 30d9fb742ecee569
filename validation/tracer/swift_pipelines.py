"""Runs ms-swift's own `sft`, `pt` or `rlhf` pipeline for a few optimizer steps. Nothing here reaches a hub."""

import dataclasses
import importlib
import json
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import PIL.Image
import tokenizers
import transformers
from transformers import AutoConfig

from validation import launch_script
from validation.tracer import training

# The tracer shows one card to each rank, and this tells ms-swift so.
VARIABLES = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "USE_HF": "1", "SWIFT_SINGLE_DEVICE_MODE": "1"}
# ms-swift would otherwise ask ModelScope about the model.
PRIVATE = {"check_model": False, "report_to": "none", "add_version": False}
PROMPT_TOKENS = 2
MODEL_TYPES = {
    "qwen3_vl_moe": "qwen3_moe_vl",
    "glm4": "glm4_0414",
}  # Those of release 3 that differ from transformers' names.


def is_release_4() -> bool:
    return str(importlib.import_module("swift").__version__) >= "4"


def argument_classes() -> dict[str, Any]:
    if is_release_4():
        new = importlib.import_module("swift.arguments")
        return {"sft": new.SftArguments, "pt": new.PretrainArguments, "rlhf": new.RLHFArguments}
    old = importlib.import_module("swift.llm")
    return {"sft": old.TrainArguments, "pt": old.TrainArguments, "rlhf": old.RLHFArguments}


def keys() -> list[str]:
    return [field.name for kind in argument_classes().values() for field in dataclasses.fields(kind) if field.init]


def as_flags(args: dict[str, Any]) -> list[str]:
    """As swift/cli/main.py, parse_yaml_args, passes a config on. Older releases take nothing else."""
    words = []
    for key, value in args.items():
        values = value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]
        words += [f"--{key}", *map(str, values)]
    return words


def read_arguments(words: list[str]) -> dict[str, Any]:
    args: dict[str, list[str]] = {}
    for word in words[1:]:
        if word.startswith("--"):
            values = args[word[2:]] = []
        else:
            values.append(word)
    return {key: values[0] if len(values) == 1 else values for key, values in args.items()}


def stand_in_for_tokenizer(config: Any) -> None:
    special = {"<pad>": 0, "<|im_end|>": 1}
    if has_vision := hasattr(config, "vision_config"):
        special |= {"<|image_pad|>": config.image_token_id, "<|video_pad|>": config.video_token_id}
        special |= {"<|vision_start|>": config.vision_start_token_id, "<|vision_end|>": config.vision_end_token_id}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(special | {"x": 2}, "x"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(list(special))
    is_class_checked = has_vision and transformers.__version__ < "5"
    kind = transformers.Qwen2TokenizerFast if is_class_checked else transformers.PreTrainedTokenizerFast
    processor = kind(tokenizer_object=words, pad_token="<pad>", eos_token="<|im_end|>")
    if has_vision:
        size = {"shortest_edge": 56 * 56, "longest_edge": 1 << 24}
        images = transformers.Qwen2VLImageProcessor(patch_size=config.vision_config.patch_size, size=size)
        processor = transformers.Qwen2VLProcessor(images, processor, transformers.Qwen2VLVideoProcessor())
    for loader in (transformers.AutoTokenizer, transformers.AutoProcessor):
        loader.from_pretrained = lambda *args, **kwargs: processor


def names_of_model(config: Any) -> dict[str, Any]:
    """A real checkpoint's name tells ms-swift these. Without a chat template, a sample is only its own tokens."""
    family = config.model_type
    template = family.removesuffix("_moe") if hasattr(config, "vision_config") else "default"
    model_type = family if is_release_4() else MODEL_TYPES.get(family, family)
    return {"model_type": model_type, "template": template, "use_chat_template": False}


def make_sample(command: str, args: dict[str, Any], words: int, number: int) -> dict[str, Any]:
    """All but a short prompt is the answer, which needs the most logits. ms-swift drops a pair of equal answers."""

    def answer(number: int) -> str:
        return " ".join(["x"] * (words - PROMPT_TOKENS - 1) + [str(number)]) + " <image>" * ("images" in args)

    prompt = {"role": "user", "content": "x " * PROMPT_TOKENS}
    if "num_labels" in args:
        text = "x " * (words + 1) + "<image>" * ("images" in args)
        return {"messages": [{"role": "user", "content": text}], "label": 0}
    if command == "pt":
        return {"messages": [{"role": "assistant", "content": prompt["content"] + answer(number)}]}
    sample = {"messages": [prompt, {"role": "assistant", "content": answer(number)}]}
    if command != "rlhf":
        return sample
    return sample | ({"label": True} if args.get("rlhf_type") == "kto" else {"rejected_response": answer(-1)})


def write_datasets(command: str, args: dict[str, Any], devices: int, tokens: int, folder: Path) -> dict[str, Any]:
    """Each sample has `tokens` tokens, with its picture's and the closing one."""
    words, pictures = tokens - 1, {}
    if side := int(args["dataset"].removeprefix("pixels-")):
        PIL.Image.new("RGB", (side, side)).save(folder / "picture.png")
        pictures["images"] = [str(folder / "picture.png")]
        words -= (side // (2 * AutoConfig.from_pretrained(args["model"]).vision_config.patch_size)) ** 2 + 2

    def write(name: str, rows: int) -> str:
        samples = [make_sample(command, args | pictures, words, number) | pictures for number in range(rows)]
        (folder / name).write_text("".join(json.dumps(sample) + "\n" for sample in samples))
        return str(folder / name)

    batch = devices * int(args.get("per_device_train_batch_size", 1))
    accumulation = int(args.get("gradient_accumulation_steps", math.ceil(16 / batch)))
    settings = {"dataset": write("train.jsonl", batch * accumulation * (training.STEPS + 1)), "split_dataset_ratio": 0}
    if float(args.get("split_dataset_ratio", 0)) > 0:
        settings["val_dataset"] = write("eval.jsonl", 2 * devices * int(args.get("per_device_eval_batch_size", 1)))
        settings |= {"eval_strategy": "steps", "eval_steps": training.STEPS - 1}
    return settings


def parse_plan(command: str, script: Path, devices: int) -> tuple[str, Any]:
    os.environ.update(VARIABLES)
    words = launch_script.command_of(script)
    words = words[words.index(command if words[0] == "swift" else f"swift.cli.{command}") + 1 :]
    if not words[0].startswith("--"):
        importlib.import_module("swift.cli.main").parse_yaml_args(words)
    words += as_flags(PRIVATE | names_of_model(AutoConfig.from_pretrained(read_arguments(["", *words])["model"])))
    parsed, unread = importlib.import_module("swift.utils").parse_args(argument_classes()[command], words)
    if unread:
        raise ValueError(f"nothing reads these arguments: {' '.join(unread)}")
    return parsed.model, parsed.training_args


def train(command: str, args: dict[str, Any], devices: int, tokens: int, mark: training.Mark) -> int:
    """Returns the number of trainable parameters."""
    os.environ.update(VARIABLES | {name: str(value) for name, value in args.pop("ENV", {}).items()})
    training.prepare(args, devices, mark)
    config = AutoConfig.from_pretrained(args["model"])
    stand_in_for_tokenizer(config)
    pipelines = importlib.import_module("swift.pipelines" if is_release_4() else "swift.llm")
    run = getattr(pipelines, "pretrain_main" if command == "pt" and is_release_4() else f"{command}_main")
    importlib.import_module("swift.trainers.seq2seq_trainer" if is_release_4() else "swift.trainers.trainers")
    # The pipelines take no callbacks, and ms-swift's trainers have replaced this list as they were imported.
    transformers.trainer.DEFAULT_CALLBACKS.append(training.StopAfterSteps(mark, needs_flash=False))

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MODELSCOPE_CACHE"] = scratch
        args |= write_datasets(command, args, devices, tokens, Path(scratch)) | PRIVATE | names_of_model(config)
        args.update(output_dir=f"{scratch}/out", save_strategy="no", max_steps=training.STEPS + 1)
        args.update(dataloader_num_workers=0, dataloader_pin_memory=False)
        try:
            run(as_flags(args))
        except training.Finished as finished:
            return int(finished.args[0])
    raise RuntimeError(f"training ended before step {training.STEPS}")
