"""ms-swift's jobs."""

from pathlib import Path
from typing import Any

from validation.cases import Case
from validation.random_swift import draw_swift_job

TRACER = "swift_pipelines"
LIBRARIES = ("ms-swift",)
LENGTH_KEY = "max_length"

draw_job = draw_swift_job


def own_keys(case: Case, folder: Path) -> dict[str, Any]:
    """The tracer makes the dataset up. Its name gives the side of each sample's picture, or 0 for none."""
    return {
        "model": str(folder / "model"),
        "dataset": f"pixels-{case.get('image', 0)}",
        "output_dir": str(folder / "saves"),
    }


def job_arguments(case: Case, config: Path) -> list[str]:
    return ["--", "swift", case["command"], str(config)]


def optional_libraries(case: Case) -> list[str]:
    train = case["train"]
    uses_bitsandbytes = train.get("quant_method") == "bnb" or "bit" in train.get("optim", "")
    return ["liger-kernel"] * bool(train.get("use_liger_kernel")) + ["bitsandbytes"] * bool(uses_bitsandbytes)
