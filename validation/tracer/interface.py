"""What the tracer needs of the module that runs a trainer."""

import argparse
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, cast


class Runner(Protocol):
    def train(self, command: str, args: dict[str, Any], devices: int, tokens: int, mark: Callable[[str], None]) -> int:
        """Runs a few optimizer steps on samples of one length. Returns the number of trainable parameters."""

    def read_arguments(self, words: list[str]) -> dict[str, Any]:
        """The settings of a rank that a launcher starts with these words: its script, and then its arguments."""

    def parse_plan(self, command: str, script: Path, devices: int) -> tuple[str, Any]:
        """Puts a plan's launch.sh through the trainer's parser. Returns the model's path and the TrainingArguments."""

    def keys(self) -> list[str]:
        """All that the installed release takes, in the commands that memplan reads."""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runner", default="training", help="the module that runs the trainer (LLaMA-Factory's)")
    parser.add_argument("--command", default="", help="of that trainer")


def runner_of(options: argparse.Namespace) -> Runner:
    """Call this after the kernels have been skipped, since the libraries look for those as they are imported."""
    return cast(Runner, importlib.import_module(f"validation.tracer.{options.runner}"))
