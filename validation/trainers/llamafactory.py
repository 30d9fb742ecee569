"""LLaMA-Factory's jobs."""

from pathlib import Path
from typing import Any

from validation import random_fsdp, random_jobs
from validation.cases import Case, model_config, sees_images
from validation.stack import DEFAULT_STACK

TRACER = "training"
LIBRARIES = ("llamafactory",)
LENGTH_KEY = "cutoff_len"


def draw_job(seed: int, number: int) -> Case:
    return (random_fsdp.draw_fsdp_job if number % 3 == 0 else random_jobs.draw_job)(seed, number, DEFAULT_STACK)


def own_keys(case: Case, folder: Path) -> dict[str, Any]:
    keys: dict[str, Any] = {"model_name_or_path": str(folder / "model")}
    keys["template"] = "qwen2_vl" if sees_images(model_config(case)) else "default"
    if "infer_backend" not in case["train"]:
        keys |= {"do_train": True, "dataset": "data", "output_dir": str(folder / "saves")}
    if case["train"].get("eval_strategy", "no") != "no":
        keys["val_size"] = 0.1
    return keys


def job_arguments(case: Case, config: Path) -> list[str]:
    return [str(config)]


def optional_libraries(case: Case) -> list[str]:
    train = case["train"]
    uses_liger = train.get("enable_liger_kernel") or train.get("use_liger_kernel")
    uses_bitsandbytes = train.get("quantization_bit") or "bit" in train.get("optim", "")
    projects = train.get("use_galore") or train.get("use_apollo")  # Their packages import bitsandbytes.
    wanted = {"liger-kernel": uses_liger, "bitsandbytes": uses_bitsandbytes or projects, "galore-torch": projects}
    return [name for name, is_wanted in wanted.items() if is_wanted]
