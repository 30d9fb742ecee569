"""Checks memplan against the real training stack. See validation/README.md."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from validation import accuracy, batches, diff, plans, speed, stack, trial
from validation.cases import LINEAR_ATTENTION_KERNELS, RECORDED, read_cases
from validation.events import read_events
from validation.random_fsdp import draw_fsdp_job
from validation.random_jobs import draw_job


def seed_of(options: argparse.Namespace) -> int:
    seed: int = random.randrange(10**6) if options.seed is None else options.seed
    print(f"seed {seed}", flush=True)
    return seed


def run_random(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        seed, numbers = seed_of(options), range(options.count)
        cases = [draw_fsdp_job(seed, n) if options.fsdp else draw_job(seed, n, options.stack) for n in numbers]
        return trial.run(cases, folder, options.record)


def run_plans(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        return plans.run(seed_of(options), options.count, (options.keep or Path(scratch)).resolve())


def run_batches(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        return batches.run((options.keep or Path(scratch)).resolve(), options.stack, options.record)


def run_diff(options: argparse.Namespace) -> bool:
    case = {"devices": options.devices, "tokens": options.tokens, "stack": stack.other_stacks().get(options.stack)}
    case |= {"train": yaml.safe_load(options.config.read_text()), "image": options.image}
    if options.linear_attention_kernels:
        case["kernels"] = LINEAR_ATTENTION_KERNELS
    with tempfile.TemporaryDirectory() as scratch:
        stack.trace_config(options.config, case, Path(scratch))
        traced = read_events(Path(scratch, "trace.tsv").read_text())
    print(diff.describe(traced, diff.simulate(options.config, case), int(options.smallest * diff.MIB)))
    return True


def run_measure(options: argparse.Namespace) -> bool:
    cases = [case for case in read_cases(options.cases) if not options.ids or case["id"] in options.ids]
    return trial.measure(cases, options.python, RECORDED / "measured.jsonl")


def run_accuracy(options: argparse.Namespace) -> bool:
    if options.estimates:
        stack.record_estimates()
    accuracy.replace_table(accuracy.PAGE, accuracy.make_table())
    return True


def run_speed(_: argparse.Namespace) -> bool:
    fit = speed.fit()
    speed.CONSTANTS.write_text(json.dumps(fit.data, indent=2) + "\n")
    accuracy.replace_table(speed.PAGE, fit.table)
    return True


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m validation", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("random", help="trace random jobs, compare, and parse their plans")
    command.add_argument("--seed", type=int, help="default: a new one")
    command.add_argument("--count", type=int, default=100)
    kind = command.add_mutually_exclusive_group()
    kind.add_argument("--stack", choices=stack.other_stacks())
    kind.add_argument("--fsdp", action="store_true", help="draw FSDP jobs, whose plans are not parsed")
    command.add_argument("--keep", type=Path, metavar="DIR", help="leave each job's files and trace here")
    command.add_argument("--record", type=Path, metavar="FILE", help="write the traced cases here")
    command.set_defaults(run=run_random)

    command = commands.add_parser("plans", help="plan random jobs, and trace the files that are written")
    command.add_argument("--seed", type=int, help="default: a new one")
    command.add_argument("--count", type=int, default=20)
    command.add_argument("--keep", type=Path, metavar="DIR", help="leave each job's files and trace here")
    command.set_defaults(run=run_plans)

    command = commands.add_parser("batches", help="compare the predicted batches with the real Trainer's")
    command.add_argument("--stack", choices=stack.other_stacks(), help="then only the order is compared")
    command.add_argument("--keep", type=Path, metavar="DIR", help="leave each job's files here")
    command.add_argument("--record", action="store_true", help="rewrite recorded/batches.json")
    command.set_defaults(run=run_batches)

    command = commands.add_parser("diff", help="show where memplan and a trace of the job part")
    command.add_argument("config", type=Path, help="LLaMA-Factory YAML; the model is a folder with a config.json")
    command.add_argument("--tokens", type=int, required=True)
    command.add_argument("--devices", type=int, default=1)
    command.add_argument("--stack", choices=stack.other_stacks())
    command.add_argument("--image", type=int, default=0, metavar="PIXELS", help="side of an image in each sample")
    command.add_argument("--linear-attention-kernels", action="store_true", help="with flash-linear-attention")
    command.add_argument("--smallest", type=float, default=4, metavar="MIB", help="ignore less than this (default: 4)")
    command.set_defaults(run=run_diff)

    command = commands.add_parser("measure", help="run cases on a real accelerator, and record their memory")
    command.add_argument("ids", nargs="*", help="default: all")
    command.add_argument("--cases", type=Path, default=RECORDED / "full-size.jsonl")
    command.add_argument("--python", type=Path, default=Path(sys.executable), help="one that has LLaMA-Factory")
    command.set_defaults(run=run_measure)

    command = commands.add_parser("accuracy", help="rewrite the table in docs/accuracy.md")
    command.add_argument("--estimates", action="store_true", help="first run DeepSpeed's estimator on the cases again")
    command.set_defaults(run=run_accuracy)

    command = commands.add_parser("speed", help="fit the speed constants, and rewrite the table in docs/speed.md")
    command.set_defaults(run=run_speed)
    return parser.parse_args()


def main() -> int:
    options = parse()
    try:
        return 0 if options.run(options) else 1
    except (stack.StackError, OSError, subprocess.CalledProcessError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
