"""Runs a case on the installed real stack."""

import functools
import json
import os
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from validation.cases import ESTIMATES, ROOT, Case, accelerate_options, asks_for_flash_attention, read_table, write_job
from validation.trainers import name_of, trainer_named, trainer_of

PREFIX = Path(os.environ.get("MEMPLAN_STACK", Path.home() / ".cache" / "memplan-stack"))
PYTHON = PREFIX / "bin" / "python"
WORKERS = int(os.environ.get("MEMPLAN_TRACERS", os.cpu_count() or 1))  # that run at once
NAMED_TO_MEMPLAN = ("transformers", "deepspeed", "peft", "accelerate")
DEFAULT_STACK = "5.6"  # What `pip install llamafactory deepspeed` resolves, apart from PyTorch.
INSTALLED_STACK = "5.2"  # The environment itself, which needs no overlay.


class StackError(Exception):
    pass


@functools.cache
def named_stacks(trainer: str = "llamafactory") -> dict[str, dict[str, str]]:
    """The versions that memplan is told, for each row of the trainer's table in stacks/."""
    stacks = {}
    for row in read_table(ROOT / "validation" / "stacks" / f"{trainer}.tsv"):
        versions = dict(package.split("==") for package in row["packages"].split() if "==" in package)
        stacks[row["name"]] = {name: versions[name] for name in NAMED_TO_MEMPLAN + trainer_named(trainer).LIBRARIES}
        stacks[row["name"]] |= {"torch": "2.13", "liger-kernel": row["liger-kernel"]}
    return stacks


def newest_stack(trainer: str) -> dict[str, str]:
    return [*named_stacks(trainer).values()][-1]


def stack_name(case: Case) -> str | None:
    """None for real runs, whose stacks are in no table."""
    return next((name for name, versions in named_stacks(name_of(case)).items() if versions == case.get("stack")), None)


def overlays_for(case: Case) -> list[Path]:
    name = stack_name(case)
    overlays = [] if name in (None, INSTALLED_STACK) else [PREFIX / "overlays" / str(name)]
    return overlays + [PREFIX / "optional" / library for library in optional_libraries(case)]


def optional_libraries(case: Case) -> list[str]:
    """Those that the job's settings need, and those among the `packages` that its plan asks the user to install."""
    wanted = trainer_of(case).optional_libraries({"train": {}} | case) + case.get("packages", [])
    names = list(case.get("kernels", {}))
    if "liger-kernel" in wanted:
        names.append(f"liger-kernel-{case['stack']['liger-kernel']}")
    if names or "triton" in wanted:
        names.append("triton")
    return names + [name for name in ("bitsandbytes", "galore-torch") if name in wanted]


def trainer_options(case: Case) -> list[str]:
    return ["--runner", trainer_of(case).TRACER, "--command", case.get("command", "")]


def environment_of(overlays: tuple[Path, ...]) -> dict[str, str]:
    if not all(path.exists() for path in (PYTHON, *overlays)):
        raise StackError(f"this stack is not in {PREFIX}: `validation/setup.sh TRAINER` installs a trainer's stacks")
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, *overlays])), "PYTHONUNBUFFERED": "1"}


def raise_last_error(log: Path) -> NoReturn:
    lines = log.read_text(errors="replace").strip().splitlines() or ["it ended without a message"]
    errors = [line for line in lines if "Error" in line or ": error: " in line]
    raise StackError((errors or lines)[-1][:300])


def run_module(module: str, arguments: list[Any], case: Case, log: Path) -> None:
    environment = environment_of(tuple(overlays_for(case)))
    with log.open("w") as output:
        run = subprocess.run(
            [PYTHON, "-m", module, *map(str, arguments)], env=environment, stdout=output, stderr=output
        )
    if run.returncode != 0:
        raise_last_error(log)


class Server(NamedTuple):
    process: "subprocess.Popen[str]"

    def __del__(self) -> None:
        self.process.communicate()  # It ends once its input is closed.


def server_key(case: Case) -> tuple[tuple[Path, ...], bool]:
    """Jobs with the same key can be forked from one process."""
    return tuple(overlays_for(case)), asks_for_flash_attention(case["train"])


@functools.lru_cache(maxsize=2 * WORKERS)
def server_of(thread: int, overlays: tuple[Path, ...], uses_flash: bool) -> Server:
    command = [str(PYTHON), "-m", "validation.tracer.server", *["--flash"] * uses_flash]
    pipe = subprocess.PIPE
    server = subprocess.Popen(
        command, env=environment_of(overlays), stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
    )
    return Server(server)


def fork_module(module: str, arguments: list[Any], case: Case, log: Path) -> None:
    """The same as `run_module`, for the modules that run on the hollow device."""
    server = server_of(threading.get_ident(), *server_key(case))
    process = server.process
    assert process.stdin and process.stdout
    print(json.dumps([module, [*map(str, arguments)], str(log)]), file=process.stdin, flush=True)
    status = process.stdout.readline()
    if not status:
        server_of.cache_clear()
        raise StackError("the stack's libraries cannot be imported; `python -m validation.tracer.server` shows why")
    if int(status) != 0:
        raise_last_error(log)


def read_lines(folders: list[Path], case: Case, log: Path) -> list[dict[str, Any]]:
    """Each folder has asked.json, with a shell `line` to run there, its `variables` and the `cards` of a node."""
    run_module("validation.tracer.readings", folders, case, log)
    return [json.loads((folder / "reading.json").read_text()) for folder in folders]


def trace_config(config: Path, case: Case, folder: Path, *options: Any) -> dict[str, Any]:
    """Leaves trace.tsv in `folder`, and returns the peaks."""
    lengths = case["tokens"] if isinstance(case["tokens"], list) else [case["tokens"]]
    arguments = [config, "--devices", case["devices"], "--lengths", *lengths, "--image", case.get("image", 0)]
    arguments += ["--trace", folder / "trace.tsv", "--out", folder / "traced.json", *options]
    arguments += accelerate_options(case, folder) + trainer_options(case)
    fork_module("validation.tracer", arguments, case, folder / "log.txt")
    return dict(json.loads((folder / "traced.json").read_text()))


def trace(case: Case, folder: Path) -> dict[str, Any]:
    return trace_config(write_job(case, folder), case, folder)


def parse_plan(folder: Path, case: Case, log: Path) -> None:
    """Raises StackError if the trainer's or DeepSpeed's parser refuses the plan."""
    fork_module("validation.tracer.parsers", [folder, case["devices"], *trainer_options(case)], case, log)


def record_estimates() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run_module("validation.tracer.estimator", [ESTIMATES], {}, Path(scratch, "log.txt"))
