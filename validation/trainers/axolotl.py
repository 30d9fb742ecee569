"""Axolotl's jobs."""

from pathlib import Path
from typing import Any

from validation.cases import Case
from validation.random_axolotl import draw_axolotl_job

TRACER = "axolotl_train"
LIBRARIES = ("axolotl",)
LENGTH_KEY = "sequence_len"

draw_job = draw_axolotl_job


def own_keys(case: Case, folder: Path) -> dict[str, Any]:
    keys = {"base_model": str(folder / "model"), "datasets": [{"path": "data", "type": "chat_template"}]}
    return keys | {"output_dir": str(folder / "saves"), "learning_rate": 0.0001}


def job_arguments(case: Case, config: Path) -> list[str]:
    return ["--", "axolotl", "train", str(config)]


def optional_libraries(case: Case) -> list[str]:
    """Axolotl imports these whatever the job is. Its stacks have their own bitsandbytes."""
    return ["liger-kernel", "triton"]
