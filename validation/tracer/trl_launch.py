"""Takes a launch command through the parsers of accelerate and of TRL's script."""

import importlib
from pathlib import Path
from typing import Any

from accelerate.commands.config.config_args import load_config_from_file
from accelerate.commands.launch import launch_command_parser

from validation.tracer import launch


def parse(command: str, words: list[str], devices: int) -> tuple[Any, ...]:
    """Returns the script's arguments. Unlike the script, it refuses those that nothing reads."""
    launched = launch_command_parser().parse_args(words[2:])
    if launched.training_script.removesuffix(".py").replace("/", ".").split(".")[-3:] != ["trl", "scripts", command]:
        raise ValueError(f"the command runs {launched.training_script}, not TRL's {command} script")
    processes = launched.num_processes
    if launched.config_file:
        processes = processes or load_config_from_file(launched.config_file).num_processes
        launch.apply_accelerate_config(Path(launched.config_file), devices)
    if processes not in (None, devices):
        raise ValueError(f"the command starts {processes} processes for {devices} devices")
    parser = importlib.import_module(f"trl.scripts.{command}").make_parser()
    *arguments, unread = parser.parse_args_and_config(launched.training_script_args, return_remaining_strings=True)
    if unread:
        raise ValueError(f"nothing reads these arguments: {' '.join(unread)}")
    return tuple(arguments)
