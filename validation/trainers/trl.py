"""TRL's jobs."""

from pathlib import Path
from typing import Any

from validation.cases import Case, model_config, write_weights_header
from validation.random_trl import draw_trl_job
from validation.stack import newest_stack

TRACER = "trl_scripts"
LIBRARIES = ("trl",)
LENGTH_KEY = "max_length"

draw_job = draw_trl_job


def own_keys(case: Case, folder: Path) -> dict[str, Any]:
    write_weights_header(model_config(case), folder / "model")
    return {"model_name_or_path": str(folder / "model"), "dataset_name": "data", "output_dir": str(folder / "saves")}


def job_arguments(case: Case, config: Path) -> list[str]:
    return ["--", "trl", case["command"], "--config", str(config)]


def optional_libraries(case: Case) -> list[str]:
    train = case["train"]
    uses_bitsandbytes = train.get("load_in_4bit") or train.get("load_in_8bit") or "bit" in train.get("optim", "")
    # PyTorch's CUDA builds bring Triton, in which the kernels of the newest release's loss are written.
    kernels = ["triton"] * (case["stack"] == newest_stack("trl"))
    return kernels + ["liger-kernel"] * bool(train.get("use_liger_kernel")) + ["bitsandbytes"] * bool(uses_bitsandbytes)
