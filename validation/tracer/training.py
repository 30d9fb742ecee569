"""Runs LLaMA-Factory for a few optimizer steps, and says when each phase starts."""

import dataclasses
import importlib.machinery
import importlib.util
import itertools
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers

from validation.tracer import inputs, ranks

STEPS = 3
Mark = Callable[[str], None]


class Finished(Exception):  # noqa: N818
    pass


class StopAfterSteps(transformers.TrainerCallback):
    def __init__(self, mark: Mark, needs_flash: bool, steps: int = STEPS) -> None:
        self.steps = steps
        self.mark = mark
        self.needs_flash = needs_flash
        self.trainable = 0

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: object) -> None:
        self.trainable = sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters() if p.requires_grad)

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: object) -> None:
        if self.needs_flash and model.config._attn_implementation != "flash_attention_2":
            raise RuntimeError("LLaMA-Factory found no flash-attn, and fell back to SDPA")
        self.mark("step_end")
        if state.global_step == self.steps:
            self.mark("finished")
            raise Finished(self.trainable)


def mark_phases(mark: Mark, uses_deepspeed: bool) -> None:
    def around(owner: type, name: str, phase: str) -> None:
        original = getattr(owner, name)

        def marked(*args: object, **kwargs: object) -> object:
            mark(phase)
            result = original(*args, **kwargs)
            mark("optimizer_step")
            return result

        setattr(owner, name, marked)

    around(accelerate.Accelerator, "backward", "backward")
    around(transformers.Trainer, "training_step", "forward")
    around(transformers.Trainer, "evaluate", "eval")
    if uses_deepspeed:
        import deepspeed

        around(deepspeed.DeepSpeedEngine, "step", "optimizer_step")


def let_older_deepspeed_drop_groups() -> None:
    """It removes empty parameter groups behind the scheduler's back, which the PyTorch of its time allowed."""
    torch.optim.lr_scheduler.zip = lambda *lists, strict=False: zip(*lists, strict=False)


def make_llamafactory_importable() -> None:
    if importlib.util.find_spec("torchaudio") is None:  # imported, and never called
        sys.modules["torchaudio"] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("torchaudio", None))
    os.environ.update(DISABLE_VERSION_CHECK="1", HF_HUB_OFFLINE="1")


def skip_text_metrics() -> None:
    """They score the generated text on the host, with packages that the stack lacks."""
    from llamafactory.hparams import parser
    from llamafactory.train.sft import metric

    parser._check_extra_dependencies = lambda *args, **kwargs: None
    metric.ComputeSimilarity.__call__ = lambda *args, **kwargs: {}


def generate_with_cache() -> None:
    """A published model's generation_config.json leaves the cache on, and the stand-in has no such file."""
    generate = transformers.GenerationMixin.generate
    transformers.GenerationMixin.generate = lambda *args, **kwargs: generate(*args, **kwargs | {"use_cache": True})


def skip_random_generators() -> None:
    """APOLLO seeds a generator on the device for each projector, and no such generator can be made without a GPU."""
    from apollo_torch import random_projector

    random_projector.stable_randn = lambda shape, seed, device, dtype: torch.empty(shape, device=device, dtype=dtype)


def prepare(args: dict[str, Any], devices: int, mark: Mark) -> None:
    """Does what every trainer needs: stands in for the other ranks and the checkpoint, and marks the phases."""
    uses_deepspeed = bool(args.get("deepspeed") or os.environ.get("ACCELERATE_USE_DEEPSPEED"))
    if devices > 1 or uses_deepspeed:
        ranks.join_job_of(devices)
    inputs.build_without_weights()
    mark_phases(mark, uses_deepspeed)
    if uses_deepspeed:
        ranks.trust_tensor_parallel_batches()
    let_older_deepspeed_drop_groups()


def read_arguments(words: list[str]) -> dict[str, Any]:
    make_llamafactory_importable()
    from llamafactory.hparams import read_args

    sys.argv = words
    return dict(read_args())


def parse_plan(command: str, script: Path, devices: int) -> tuple[str, Any]:
    make_llamafactory_importable()
    from llamafactory.hparams import get_train_args

    sys.argv = ["llamafactory-cli", str(script.with_name("train.yaml"))]
    model_args, _, training_args, _, _ = get_train_args()
    return model_args.model_name_or_path, training_args


def keys() -> list[str]:
    make_llamafactory_importable()
    from llamafactory.hparams import parser

    return [field.name for part in parser._TRAIN_ARGS for field in dataclasses.fields(part) if field.init]


def train(
    args: dict[str, Any], devices: int, lengths: list[int], image_side: int, mark: Mark, steps: int = STEPS
) -> int:
    """Every rank gets the same samples, with `lengths` repeated in order. Returns the trainable parameters."""
    prepare(args, devices, mark)
    make_llamafactory_importable()
    from llamafactory.train.tuner import run_exp

    if args.get("predict_with_generate"):
        skip_text_metrics()
        generate_with_cache()
    if args.get("use_apollo"):
        skip_random_generators()
    config = transformers.AutoConfig.from_pretrained(args["model_name_or_path"])
    endless = itertools.cycle(lengths)
    micro_steps = args.get("gradient_accumulation_steps", 1) * (steps + 1)
    batches = [list(itertools.islice(endless, args.get("per_device_train_batch_size", 8))) for _ in range(micro_steps)]
    evaluated = 0
    if args.get("eval_strategy", "no") != "no":
        evaluated = 2 * args.get("per_device_eval_batch_size", 8) * devices
        args.update(eval_strategy="steps", eval_steps=(steps + 1) // 2, eval_dataset="unused", val_size=0)

    with tempfile.TemporaryDirectory() as scratch:
        rows = [length for batch in batches for length in batch * devices]
        inputs.write_dataset(Path(scratch, "data"), args, rows, evaluated, config, image_side)
        args.update(tokenized_path=f"{scratch}/data", dataset="unused", template=inputs.stand_in_for_tokenizer(config))
        args.update(
            output_dir=f"{scratch}/out", report_to="none", save_strategy="no", do_train=True, max_steps=steps + 1
        )
        args.update(dataloader_num_workers=0, dataloader_pin_memory=False)
        if len(set(lengths)) > 1:
            args["disable_shuffling"] = True
        try:
            run_exp(args, callbacks=[StopAfterSteps(mark, args.get("flash_attn") == "fa2", steps)])
        except Finished as finished:
            return int(finished.args[0])
    raise RuntimeError(f"training ended before step {steps}")
