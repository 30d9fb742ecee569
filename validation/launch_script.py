"""Finds the command that a plan's launch.sh ends in, by running it with stand-ins for the launchers."""

import os
import subprocess
import tempfile
from pathlib import Path

LAUNCHERS = ("trl", "swift", "megatron", "axolotl", "accelerate", "torchrun", "deepspeed", "python")
STAND_IN = """#!/bin/sh\nprintf '%s\\0' "$(basename "$0")" "$@" >"$(dirname "$0")/command"\n"""
# A script for several nodes expects these from its user.
FIRST_NODE = {"NODE_RANK": "0", "MASTER_ADDR": "localhost"}


def command_of(script: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        for name in LAUNCHERS:
            Path(scratch, name).write_text(STAND_IN)
            Path(scratch, name).chmod(0o755)
        environment = os.environ | FIRST_NODE | {"PATH": scratch + os.pathsep + os.defpath}
        subprocess.run(["sh", script], env=environment, check=True)
        written = Path(scratch, "command")
        if not written.exists():
            raise ValueError(f"{script} starts none of {', '.join(LAUNCHERS)}")
        return written.read_text().split("\0")[:-1]
