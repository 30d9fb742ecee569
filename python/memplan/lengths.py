"""Writes a dataset's token counts for `--lengths`, through the trainer's own preprocessing.

Run it where the job runs: it needs the trainer, the tokenizer and the data, but no accelerator and no weights.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path

from memplan import InputError, _run
from memplan._preprocessing import Job

# With these, a trainer would take this process for one of several ranks.
OF_RANKS = ("NPROC_PER_NODE", "NNODES", "NODE_RANK", "RANK", "LOCAL_RANK", "WORLD_SIZE")


def write(job: Job, output: Path) -> None:
    if job.trainer == "transformers":
        raise ValueError("a script of your own has its own preprocessing; write each sample's token count on a line")
    os.environ.update({name: value for name, value in job.environment.items() if name not in OF_RANKS})
    output = output.absolute()
    os.chdir(job.folder or os.curdir)
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch, contextlib.redirect_stdout(sys.stderr):
        draft = Path(scratch, "lengths")
        with draft.open("w") as file:
            file.writelines(importlib.import_module(f"memplan._preprocessing.{job.trainer}").lines(job, scratch))
        draft.replace(output)


def _main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m memplan.lengths", description=__doc__, epilog="The job's command may follow --."
    )
    parser.add_argument("job", nargs="*", metavar="CONFIG", help="the job's config or script, then any key=value")
    parser.add_argument("--trainer", help="if the settings do not show it")
    parser.add_argument("--env", action="append", default=[], metavar="NAME=VALUE", help="a variable of the job")
    parser.add_argument("-o", "--output", type=Path, default=Path("lengths.txt"), help="default: lengths.txt")
    dashes = words.index("--") if "--" in words else len(words)
    options = parser.parse_intermixed_args(words[:dashes])
    flags = [f"--env={variable}" for variable in options.env] + [f"--trainer={options.trainer}"] * bool(options.trainer)
    try:
        read = json.loads(_run(["read", *options.job, *flags, *words[dashes:]]))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    name, files = read.pop("name"), read.pop("files")
    try:
        if options.output.exists() and any(os.path.exists(file) and options.output.samefile(file) for file in files):
            raise ValueError("-o names the config itself")
        write(Job(**read), options.output)
    except ImportError as error:
        print(f"error: {error}; run this in the job's environment, which has {name}", file=sys.stderr)
        return 2
    except Exception as error:  # the libraries raise many kinds for bad data
        print(f"error: {files[0] if files else name}: {error}", file=sys.stderr)
        return 2
    print(f"Wrote {options.output}")
    return 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
