"""The jobs of a script of one's own."""

from pathlib import Path
from typing import Any

from validation.cases import Case
from validation.random_transformers import draw_own_job

TRACER = "own_script"
LIBRARIES = ()
LENGTH_KEY = "max_length"

draw_job = draw_own_job


def own_keys(case: Case, folder: Path) -> dict[str, Any]:
    return {"model_name_or_path": str(folder / "model"), "output_dir": str(folder / "saves")}


def job_arguments(case: Case, config: Path) -> list[str]:
    return ["--trainer=transformers", str(config), "script=train.py"]


def optional_libraries(case: Case) -> list[str]:
    train = case["train"]
    uses_bitsandbytes = train.get("load_in_4bit") or "bit" in train.get("optim", "")
    return ["liger-kernel"] * bool(train.get("use_liger_kernel")) + ["bitsandbytes"] * bool(uses_bitsandbytes)
