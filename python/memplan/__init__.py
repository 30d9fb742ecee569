"""Simulates the memory of an LLM fine-tuning job, and finds settings that fit.

Each function does what the command of its name does, and returns its JSON. A config is the path of a trainer's file
or of a shell script, or a dict of the trainer's keys. The keywords are the command's options, with underscores, and
`command` is what follows `--`: a line of shell, or its words.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

from memplan import _native

if TYPE_CHECKING:
    from typing_extensions import Unpack

from memplan.types import (
    Comparison,
    Config,
    Diagnosis,
    Exploration,
    JobOptions,
    JobSettings,
    Path,
    Planning,
    Report,
    SetUp,
)

__all__ = ["InputError", "check", "compare", "diagnose", "explore", "plan"]


class InputError(ValueError):
    """Bad input, or a set-up that memplan does not model. The message names the key, the cause and the fix."""


def _run(arguments: Sequence[str]) -> str:
    status, output, errors = _native.run(list(map(os.fsencode, arguments)), list(map(os.fsencode, sys.path)))
    if status == 2:
        raise InputError(errors.decode(errors="replace").removeprefix("error: ").strip())
    return output.decode()


def _as_flags(name: str, value: object) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
        value = ",".join(value) if name == "stack" else value
    values = value if isinstance(value, (list, tuple, set)) else [] if value is None else [value]
    return [f"{flag}={item}" for item in values]


def _as_path(path: Path) -> str:
    return os.path.join(os.curdir, path) if os.fspath(path).startswith("-") else os.fspath(path)


def _call(name: str, first: Config | None, command: str | Sequence[str] = (), **options: Any) -> Any:
    settings = {**(first if isinstance(first, Mapping) else {}), **(options.pop("overrides", None) or {})}
    arguments = [name, *([] if first is None or isinstance(first, Mapping) else [_as_path(first)])]
    arguments += [f"{key}={json.dumps(value, ensure_ascii=False, default=str)}" for key, value in settings.items()]
    arguments += [flag for option, value in options.items() for flag in _as_flags(option, value)]
    words = [command] if isinstance(command, str) else list(command)
    return json.loads(_run([*arguments, "--json", *(["--", *words] if words else [])]))


def explore(
    model: Path,
    *,
    device: Path | None = None,
    devices: int | None = None,
    method: Literal["full", "lora", "qlora"] | None = None,
    out: Path | None = None,
    **options: Unpack[SetUp],
) -> Exploration:
    """Whether and how a model can be fine-tuned. With `out`, a starter config is written to that folder."""
    return cast(Exploration, _call("explore", model, device=device, devices=devices, method=method, out=out, **options))


def check(
    config: Config | None = None,
    *,
    device: Path | None = None,
    devices: int | None = None,
    snapshot: Path | None = None,
    dot: Path | None = None,
    **options: Unpack[JobOptions],
) -> Report:
    """Will the job fit, and what fills the device. A job that does not fit is a verdict, and no error."""
    return cast(Report, _call("check", config, device=device, devices=devices, snapshot=snapshot, dot=dot, **options))


def plan(
    config: Config | None = None,
    *,
    device: Path | None = None,
    devices: int | None = None,
    goal: Literal["speed", "length", "change"] = "speed",
    keep: Sequence[str] = (),
    allow: Sequence[str] = (),
    out: Path | None = None,
    **options: Unpack[JobOptions],
) -> Planning:
    """The best settings that fit. With `out`, their files are written to that folder."""
    found = _call("plan", config, device=device, devices=devices, goal=goal, keep=keep, allow=allow, out=out, **options)
    return cast(Planning, found)


def compare(
    config: Config | None = None,
    *,
    device: Path | Sequence[Path] = (),
    devices: int | Sequence[int] = (),
    keep: Sequence[str] = (),
    allow: Sequence[str] = (),
    total_tokens: float | None = None,
    deadline: float | None = None,
    price: Mapping[str, float] | None = None,
    **options: Unpack[JobOptions],
) -> Comparison:
    """The best plans on these devices, or on the whole catalog, with the cheapest or else the fastest first."""
    market = {"total_tokens": total_tokens, "deadline": deadline, "price": price}
    found = _call("compare", config, device=device, devices=devices, keep=keep, allow=allow, **market, **options)
    return cast(Comparison, found)


def diagnose(
    log: Path,
    config: Config | None = None,
    *,
    device: Path | None = None,
    devices: int | None = None,
    **options: Unpack[JobSettings],
) -> Diagnosis:
    """The cause of a failed run, from the file of its output. A config adds the tensor, the length and a fix."""
    if isinstance(config, Mapping):
        options["overrides"] = {**config, **options.get("overrides", {})}
        config = None
    return cast(Diagnosis, _call("diagnose", log, config=config, device=device, devices=devices, **options))


__version__ = _run(["--version"]).split()[-1]
