"""Checks memplan against the real training stack. See validation/README.md."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from validation import (
    accuracy,
    batches,
    diff,
    differential,
    keys,
    long_runs,
    new_family,
    plans,
    speed,
    stack,
    trainers,
    trial,
)
from validation.cases import LINEAR_ATTENTION_KERNELS, Case, recorded_cases, write_job
from validation.events import read_events
from validation.measure import bundle, results
from validation.random_fsdp import draw_fsdp_job
from validation.random_jobs import draw_job
from validation.random_recent import draw_recent_job


def seed_of(options: argparse.Namespace) -> int:
    seed: int = random.randrange(10**6) if options.seed is None else options.seed
    print(f"seed {seed}", flush=True)
    return seed


def draw_case(options: argparse.Namespace, seed: int, number: int) -> Case:
    if options.recent:
        return draw_recent_job(seed, number)
    if options.trainer != "llamafactory":
        return trainers.trainer_named(options.trainer).draw_job(seed, number)
    return (draw_fsdp_job if options.fsdp else draw_job)(seed, number, options.stack or stack.DEFAULT_STACK)


def trainer_keys(options: argparse.Namespace) -> Case:
    stacks = stack.named_stacks(options.trainer)
    if options.stack and options.stack not in stacks:
        raise stack.StackError(f"--stack {options.stack}: {options.trainer} has {', '.join(stacks)}")
    versions = stacks.get(options.stack or stack.DEFAULT_STACK) or stack.newest_stack(options.trainer)
    return {"trainer": options.trainer, "command": options.command, "stack": versions}


def run_random(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        seed = seed_of(options)
        cases = [draw_case(options, seed, number) for number in options.only or range(options.count)]
        return trial.run(cases, folder, options.record, not (options.no_plans or options.recent))


def run_plans(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        draw = trainers.trainer_named(options.trainer).draw_job
        return plans.run(draw, seed_of(options), options.count, (options.keep or Path(scratch)).resolve())


def run_long_runs(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        return long_runs.run(seed_of(options), (options.keep or Path(scratch)).resolve(), options.record)


def run_parse(options: argparse.Namespace) -> bool:
    case = {"devices": options.devices, "train": yaml.safe_load((options.folder / "train.yaml").read_text())}
    case |= trainer_keys(options)
    with tempfile.TemporaryDirectory() as scratch:
        stack.parse_plan(options.folder.resolve(), case, Path(scratch, "log.txt"))
    print("The trainer's and DeepSpeed's parsers accept the plan.")
    return True


def run_keys(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        return keys.run(options.trainer, Path(scratch))


def run_batches(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        return batches.run(
            (options.keep or Path(scratch)).resolve(), options.stack or stack.DEFAULT_STACK, options.record
        )


def case_to_diff(options: argparse.Namespace, folder: Path) -> tuple[Case, Path]:
    """Returns the job and its training config."""
    if recorded := [case for case in recorded_cases() if case["id"] == options.job]:
        return recorded[0], write_job(recorded[0], folder)
    if options.job.endswith("case.json"):
        case = json.loads(Path(options.job).read_text())
        options.trace = options.trace or Path(options.job).with_name("trace.tsv")
        return case, write_job(case, folder)
    if options.tokens is None:
        raise stack.StackError(f"{options.job} is no recorded case; a config needs --tokens")
    config = Path(options.job)
    case = {"devices": options.devices, "tokens": options.tokens} | trainer_keys(options)
    case |= {"train": yaml.safe_load(config.read_text()), "image": options.image}
    if options.linear_attention_kernels:
        case["kernels"] = LINEAR_ATTENTION_KERNELS
    return case, config


def run_diff(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        case, config = case_to_diff(options, Path(scratch))
        simulated = diff.simulate(config, case)
        if not options.trace:
            stack.trace_config(config, case, Path(scratch))
        traced = read_events((options.trace or Path(scratch, "trace.tsv")).read_text())
    print(diff.describe(traced, simulated, int(options.smallest * diff.MIB)))
    return True


def run_family(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        return new_family.run(options.model, Path(scratch))


def run_bundle(options: argparse.Namespace) -> bool:
    bundle.build(options.out)
    return True


def run_measured(options: argparse.Namespace) -> bool:
    return results.show(options.file)


def run_accuracy(options: argparse.Namespace) -> bool:
    if options.estimates:
        stack.record_estimates()
    accuracy.replace_tables(accuracy.PAGE, *accuracy.make_tables())
    return True


def run_differential(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        return differential.run(seed_of(options), options.count, folder, options.record)


def run_speed(_: argparse.Namespace) -> bool:
    fit = speed.fit()
    speed.CONSTANTS.write_text(json.dumps(fit.data, indent=2) + "\n")
    accuracy.replace_tables(speed.PAGE, fit.table)
    return True


def add_stack_option(command: argparse.ArgumentParser) -> None:
    command.add_argument("--stack", help="a row of the trainer's table in stacks/ (default: that of a new install)")


def add_trainer_option(command: argparse.ArgumentParser) -> None:
    command.add_argument("--trainer", choices=trainers.names(), default="llamafactory")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m validation", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("random", help="trace random jobs, compare, and parse their plans")
    command.add_argument("--seed", type=int, help="default: a new one")
    command.add_argument("--count", type=int, default=100)
    add_stack_option(command)
    add_trainer_option(command)
    command.add_argument("--no-plans", action="store_true", help="only trace and compare")
    command.add_argument("--only", type=int, nargs="+", metavar="N", help="trace only the jobs of these numbers")
    command.add_argument("--fsdp", action="store_true", help="draw FSDP jobs, whose plans are not parsed")
    command.add_argument("--recent", action="store_true", help="draw recent families and methods; no plans either")
    command.add_argument("--keep", type=Path, metavar="DIR", help="leave each job's files and trace here")
    command.add_argument("--record", type=Path, metavar="FILE", help="write the traced cases here")
    command.set_defaults(run=run_random)

    command = commands.add_parser("plans", help="plan random jobs, start their launch.sh, and trace what it starts")
    command.add_argument("--seed", type=int, help="default: a new one")
    command.add_argument("--count", type=int, default=20)
    add_trainer_option(command)
    command.add_argument("--keep", type=Path, metavar="DIR", help="leave each job's files and trace here")
    command.set_defaults(run=run_plans)

    command = commands.add_parser("long-runs", help="trace 100 steps of varying lengths, and compare reserved bytes")
    command.add_argument("--seed", type=int, help="default: a new one")
    command.add_argument("--keep", type=Path, metavar="DIR", help="leave the traces here, and use those that are there")
    command.add_argument("--record", action="store_true", help="rewrite recorded/long-runs.json")
    command.set_defaults(run=run_long_runs)

    command = commands.add_parser("differential", help="compare how memplan and the real parsers read random inputs")
    command.add_argument("--seed", type=int, help="default: a new one")
    command.add_argument("--count", type=int, default=500)
    command.add_argument("--keep", type=Path, metavar="DIR", help="leave each input's files here")
    command.add_argument("--record", type=Path, metavar="FILE", help="write the inputs and their readings here")
    command.set_defaults(run=run_differential)

    command = commands.add_parser("parse", help="put a written plan through the trainer's own parser")
    command.add_argument("folder", type=Path, help="what `memplan plan --out` wrote")
    command.add_argument("--devices", type=int, default=1)
    add_trainer_option(command)
    command.add_argument("--command", default="sft", help="of the trainer (default: %(default)s)")
    add_stack_option(command)
    command.set_defaults(run=run_parse)

    command = commands.add_parser("keys", help="list the keys of the trainer's newest release that memplan lacks")
    add_trainer_option(command)
    command.set_defaults(run=run_keys)

    command = commands.add_parser("batches", help="compare the predicted batches with the real Trainer's")
    add_stack_option(command)
    command.add_argument("--keep", type=Path, metavar="DIR", help="leave each job's files here")
    command.add_argument("--record", action="store_true", help="rewrite recorded/batches.json")
    command.set_defaults(run=run_batches)

    command = commands.add_parser("diff", help="show where memplan and a trace of the job part")
    command.add_argument("job", help="a recorded case's id, a kept case.json, or a YAML whose model is a folder")
    command.add_argument("--trace", type=Path, metavar="FILE", help="a kept trace.tsv, in place of a new trace")
    command.add_argument("--tokens", type=int, help="needed with a YAML")
    command.add_argument("--devices", type=int, default=1)
    add_stack_option(command)
    add_trainer_option(command)
    command.add_argument("--command", default="sft", help="of the trainer (default: %(default)s)")
    command.add_argument("--image", type=int, default=0, metavar="PIXELS", help="side of an image in each sample")
    command.add_argument("--linear-attention-kernels", action="store_true", help="with flash-linear-attention")
    command.add_argument("--smallest", type=float, default=4, metavar="MIB", help="ignore less than this (default: 4)")
    command.set_defaults(run=run_diff)

    command = commands.add_parser("family", help="trace a cut-down copy of a model against the nearest family")
    command.add_argument("model", type=Path, help="a folder with its config.json")
    command.set_defaults(run=run_family)

    command = commands.add_parser("bundle", help="build the bundle that measures jobs on a real accelerator")
    command.add_argument("out", type=Path, help="a .tar.gz")
    command.set_defaults(run=run_bundle)

    command = commands.add_parser("measured", help="compare what the bundle measured with memplan's figures")
    command.add_argument("file", type=Path, help="what the bundle wrote")
    command.set_defaults(run=run_measured)

    command = commands.add_parser("accuracy", help="rewrite the tables in docs/accuracy.md")
    command.add_argument("--estimates", action="store_true", help="first run DeepSpeed's estimator on the cases again")
    command.set_defaults(run=run_accuracy)

    command = commands.add_parser("speed", help="fit the speed constants, and rewrite the tables in docs/speed.md")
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
