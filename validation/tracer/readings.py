"""Says how the real launchers and parsers read each line of a file, and stops before any training."""

import argparse
import dataclasses
import enum
import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

from validation.tracer import hollow_cuda  # noqa: F401  # isort: skip

from validation.tracer import kernels


def plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    return [plain(item) for item in value] if isinstance(value, (list, tuple)) else value


def parse(words: list[str]) -> list[Any]:
    """Returns the trainer's dataclasses."""
    sys.argv = words
    if not words[0].removesuffix(".py").replace("/", ".").endswith(("trl.scripts.sft", "trl.scripts.dpo")):
        from llamafactory.hparams import get_train_args

        return list(get_train_args())
    parser = importlib.import_module("trl.scripts." + words[0].removesuffix(".py")[-3:]).make_parser()
    return list(parser.parse_args_and_config(return_remaining_strings=True)[:-1])


def read(line: str, cards: int, variables: dict[str, str]) -> dict[str, Any]:
    from validation.tracer import launchers, ranks

    started = launchers.start(line, cards, variables)
    if started.nodes:
        ranks.join_job_of(started.ranks)
    parsed = parse(started.words)
    settings = {field.name: plain(getattr(part, field.name)) for part in parsed for field in dataclasses.fields(part)}
    if isinstance(settings["deepspeed"], str):
        settings["deepspeed"] = json.loads(Path(settings["deepspeed"]).read_text())
    return {
        "ranks": started.ranks,
        "nodes": max(started.nodes, 1),
        "allocator": os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", "")),
        "settings": settings,
        "words": started.words,
        "environment": started.environment,
    }


def read_in_child(folder: Path) -> None:
    """The parsers leave state behind, so each line gets a process of its own."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    os.chdir(folder)
    asked = json.loads(Path("asked.json").read_text())
    try:
        reading = read(asked["line"], asked["cards"], asked.get("variables", {}))
    except BaseException as error:  # A parser may also exit.
        reading = {"error": f"{type(error).__name__}: {error}"[:200]}
    (folder / "reading.json").write_text(json.dumps(reading, default=str))
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m validation.tracer.readings", description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="each has asked.json, and gets reading.json")
    options = parser.parse_args()

    kernels.skip_kernels(uses_flash_attention=False)
    from validation.tracer import training

    training.make_llamafactory_importable()
    for name in (
        "llamafactory.train.tuner",
        "trl.cli",
        "accelerate.commands.accelerate_cli",
        "deepspeed.launcher.runner",
    ):
        importlib.import_module(name)
    for folder in options.folders:
        read_in_child(folder.resolve())
    os._exit(0)


main()
