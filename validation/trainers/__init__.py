"""What differs between the trainers on this side of the tracer: a module for each, named as `--trainer` names it."""

import importlib
import pkgutil
from pathlib import Path
from typing import Any, Protocol, cast


class Trainer(Protocol):
    TRACER: str  # The module of validation.tracer that runs it. tracer/interface.py says what that must have.
    LIBRARIES: tuple[str, ...]  # whose versions memplan is told, beside those that all trainers use
    LENGTH_KEY: str

    def draw_job(self, seed: int, number: int) -> dict[str, Any]: ...

    def own_keys(self, case: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Those that name the model in `folder / "model"`, the data and the output."""

    def job_arguments(self, case: dict[str, Any], config: Path) -> list[str]:
        """Names the job to memplan."""

    def optional_libraries(self, case: dict[str, Any]) -> list[str]:
        """Which of `liger-kernel`, `bitsandbytes` and `triton` the job's settings need."""


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def trainer_named(name: str) -> Trainer:
    return cast(Trainer, importlib.import_module(f"{__name__}.{name}"))


def name_of(case: dict[str, Any]) -> str:
    return str(case.get("trainer", "llamafactory"))


def trainer_of(case: dict[str, Any]) -> Trainer:
    return trainer_named(name_of(case))
