"""Takes a shell line through a real shell and the real launchers, and stops where the ranks would start."""

import contextlib
import importlib
import importlib.metadata
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

PROGRAMS = ("llamafactory-cli", "trl", "swift", "megatron", "axolotl", "torchrun", "deepspeed", "accelerate", "python")
STAND_IN = """#!/bin/sh
here=$(dirname "$0")
test -e "$here/words" && : >"$here/twice"
printf '%s\\0' "$(basename "$0")" "$@" >"$here/words"
env -0 >"$here/environment"
"""


class Started(Exception):  # noqa: N818
    """What each rank would get. It is raised in place of starting them."""

    def __init__(self, ranks: int, nodes: int, words: list[str], environment: dict[str, str]) -> None:
        self.ranks = ranks
        self.nodes = nodes  # 0 for a process that no launcher has started.
        self.words = words  # The script, and then its arguments.
        self.environment = environment


class ShellCall(NamedTuple):
    words: list[str]
    environment: dict[str, str]


def run_shell(line: str, variables: dict[str, str]) -> ShellCall:
    with tempfile.TemporaryDirectory() as scratch:
        for name in PROGRAMS:
            Path(scratch, name).write_text(STAND_IN)
            Path(scratch, name).chmod(0o755)
        environment = variables | {"PATH": scratch + os.pathsep + os.defpath, "HOME": scratch}
        run = subprocess.run(["bash", "-c", line + "\nwait"], env=environment, capture_output=True, text=True)
        if run.stderr.replace("nohup: ignoring input", "").strip() or not Path(scratch, "words").exists():
            raise ValueError(f"the shell says: {run.stderr.strip() or 'no launcher ran'}")
        if Path(scratch, "twice").exists():
            raise ValueError("the line starts two jobs")
        given = dict(entry.split("=", 1) for entry in Path(scratch, "environment").read_text().split("\0")[:-1])
        return ShellCall(Path(scratch, "words").read_text().split("\0")[:-1], given)


def script_of(words: list[str]) -> list[str]:
    """Without Python and its options."""
    rest = words[1:]
    while rest[0] in ("-u", "-m"):
        rest = rest[1:]
    return rest


def run_torchrun(arguments: Any) -> None:
    from torch.distributed.run import config_from_args

    config, program, words = config_from_args(arguments)
    ranks = config.nproc_per_node * config.max_nodes
    raise Started(ranks, config.max_nodes, script_of([str(program), *words]), dict(os.environ))


def run_deepspeed_ranks(words: list[str]) -> None:
    """Its second stage starts one process after another, and then waits for them."""
    from deepspeed.launcher import launch

    with (
        mock.patch("sys.argv", words),
        mock.patch.object(launch.subprocess, "Popen") as start,
        mock.patch.object(launch.signal, "signal", side_effect=StopIteration),
        contextlib.suppress(StopIteration),
    ):
        launch.main()
    first = start.call_args_list[0]
    raise Started(int(first.kwargs["env"]["WORLD_SIZE"]), 1, script_of(first.args[0]), first.kwargs["env"])


def start_process(words: list[str], env: dict[str, str] | None = None, **_: object) -> None:
    name = Path(words[0]).name
    if not name.startswith(PROGRAMS):
        raise FileNotFoundError(name)
    os.environ.update(env or {})
    dispatch([name, *words[1:]])


def run_alone() -> None:
    raise Started(1, 0, ["llamafactory-cli", *sys.argv[1:]], dict(os.environ))


def dispatch(words: list[str]) -> None:
    sys.argv = list(words)
    name = words[0]
    if name.startswith("python"):
        script = script_of(words)
        if script[0] == "deepspeed.launcher.launch":
            run_deepspeed_ranks(script)
        if script[0] != "torch.distributed.run":
            raise Started(1, 0, script, dict(os.environ))
        name, sys.argv = "torchrun", script
    if name == "torchrun":
        run_torchrun(importlib.import_module("torch.distributed.run").parse_args(sys.argv[1:]))
    elif name == "deepspeed":
        importlib.import_module("deepspeed.launcher.runner").main()
    elif name == "llamafactory-cli":
        importlib.import_module("llamafactory.launcher").launch()
    else:
        next(iter(importlib.metadata.entry_points(group="console_scripts", name=name))).load()()


@contextlib.contextmanager
def on_node_of(cards: int) -> Iterator[None]:
    """Nothing is started, and no port is opened or looked at."""
    import deepspeed

    def count_devices(*_: object) -> int:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return cards if visible is None else len([device for device in visible.split(",") if device])

    with (
        mock.patch.object(torch.cuda, "device_count", count_devices),
        mock.patch.object(type(deepspeed.get_accelerator()), "device_count", count_devices),
        mock.patch("accelerate.utils.launch.is_port_in_use", return_value=False),
        mock.patch("torch.distributed.run.run", run_torchrun),
        mock.patch("accelerate.commands.launch.is_rich_available", return_value=False),
        mock.patch("subprocess.run", start_process),
        mock.patch("subprocess.Popen", start_process),
        contextlib.ExitStack() as patches,
    ):
        if "llamafactory" in sys.modules:
            patches.enter_context(mock.patch("llamafactory.extras.misc.get_device_count", count_devices))
            patches.enter_context(mock.patch("llamafactory.extras.misc.find_available_port", return_value=29500))
            patches.enter_context(mock.patch("llamafactory.train.tuner.run_exp", run_alone))
        yield


def start(line: str, cards: int, variables: dict[str, str]) -> Started:
    """It changes this process's variables and folder to the job's."""
    call = run_shell(line, variables)
    os.environ.update({name: value for name, value in call.environment.items() if name not in ("PATH", "HOME")})
    os.chdir(call.environment["PWD"])
    try:
        with on_node_of(cards):
            dispatch(call.words)
    except Started as started:
        os.environ.update(started.environment)
        return started
    raise ValueError(f"{call.words[0]} started nothing")
