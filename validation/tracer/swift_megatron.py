"""Runs ms-swift's own parser for `megatron sft`, with stand-ins for Megatron-Core and Transformer Engine.

Its argument is a JSON file of commands, each with its `words`, `variables` and `ranks`. It writes over that file the
parser's keys, and for each command the settings that it made of it, or its error.
"""

import dataclasses
import importlib.abc
import importlib.machinery
import json
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

ABSENT = ("megatron", "mcore_bridge", "transformer_engine", "apex")


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] in ABSENT else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        return mock.MagicMock(__version__="0.19.2", __path__=[], __spec__=spec, __name__=spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def parse(command: dict[str, Any]) -> dict[str, Any]:
    from swift.cli.main import parse_yaml_args
    from swift.megatron.arguments import MegatronSftArguments, megatron_args, sft_args
    from swift.utils import parse_args

    def count_ranks(arguments: Any) -> None:
        arguments.world_size = command["ranks"]

    words = command["words"][1:]
    with (
        mock.patch.dict(os.environ, command["variables"]),
        mock.patch.multiple(megatron_args, initialize_megatron=count_ranks, require_version=mock.DEFAULT),
        mock.patch.object(sft_args, "init_process_group"),
    ):
        parse_yaml_args(words)
        try:
            arguments, left_over = parse_args(MegatronSftArguments, words)
        except (ValueError, AssertionError, SystemExit) as error:
            return {"error": repr(error)}
    if left_over:
        return {"error": f"no such keys: {left_over}"}
    return {key: value for key, value in vars(arguments).items() if isinstance(value, int | float | str | None)}


def main() -> None:
    # These two look for the real packages as they are imported, and must not find the stand-ins.
    import peft  # noqa: F401
    import swift.arguments  # noqa: F401

    sys.meta_path.insert(0, StandIns())
    sys.modules["swift.megatron.init"] = mock.MagicMock()
    from swift.megatron.arguments import MegatronSftArguments

    path = Path(sys.argv[1])
    os.chdir(path.parent)
    keys = [field.name for field in dataclasses.fields(MegatronSftArguments)]
    path.write_text(json.dumps({"keys": keys, "parsed": [parse(command) for command in json.loads(path.read_text())]}))


if __name__ == "__main__":
    main()
