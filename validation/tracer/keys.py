"""Writes the keys that the installed trainer takes."""

import argparse
import os
from pathlib import Path

from validation.tracer import hollow_cuda  # noqa: F401  # isort: skip

from validation.tracer import interface, kernels


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m validation.tracer.keys", description=__doc__)
    parser.add_argument("out", type=Path, help="gets a key a line")
    interface.add_options(parser)
    options = parser.parse_args()

    kernels.skip_kernels(uses_flash_attention=False)
    options.out.write_text("\n".join(sorted(set(interface.runner_of(options).keys()))))
    os._exit(0)


main()
