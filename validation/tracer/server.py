"""Imports the libraries once, which is most of a small job's time, and then runs each request in a fork of itself.

A request is a line of JSON on standard input: a module, its arguments and a log file. The answer is its exit status.
"""

import importlib
import json
import os
import runpy
import sys
import traceback

from validation.tracer import hollow_cuda  # noqa: F401  # isort: skip

from validation.tracer import kernels


def run_in_child(module: str, arguments: list[str], log: str) -> int:
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    sys.argv = [module, *arguments]
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except BaseException:  # A parser may also exit.
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The libraries print as they are imported.
    kernels.skip_kernels(uses_flash_attention="--flash" in sys.argv)
    kernels.skip_kernels = hollow_cuda.returning(None)
    for name in ("validation.tracer.training", "transformers.trainer"):
        importlib.import_module(name)
    for line in sys.stdin:
        print(run_in_child(*json.loads(line)), file=answers, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
