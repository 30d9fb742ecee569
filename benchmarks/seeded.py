"""Times `check` on seeded jobs: whole catalog models of all families, on all back ends and traced stacks."""

import itertools
import random
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import Command, Measurement, interleave, run_process, summary, time_ratio
from validation.agreement import CARDS, STACK, draw_autotp_job, draw_batches, draw_megatron_job
from validation.cases import Case, accelerate_options, catalog, job_arguments, write_job
from validation.compare import MEMPLAN, options_for
from validation.random_fsdp import draw_fsdp_job
from validation.random_jobs import draw_job
from validation.random_recent import draw_recent_job
from validation.random_trl import draw_trl_job
from validation.stack import named_stacks

SLOWEST_REPEATED = 20
REPEATS = 3


class Timed(NamedTuple):
    measurement: Measurement
    model: str
    command: Command


def draw_plain_job(draw: random.Random) -> Case:
    """The other kinds of job have only the families that can be traced."""
    train = draw_batches(draw) | {"finetuning_type": "lora"}
    model = draw.choice(list(catalog()))
    train["trust_remote_code"] = catalog()[model]["model_type"] in ("baichuan", "chatglm", "qwen")
    return {"model": model, "devices": draw.choice([1, 8]), "train": train, "stack": STACK}


def draw_case(seed: int, number: int) -> Case:
    draw = random.Random(f"benchmark-{seed}-{number}")
    stack = draw.choice(list(named_stacks()))
    kinds: list[Callable[[], Case]] = [
        *[lambda: draw_job(seed, number, stack)] * 5,
        *[lambda: draw_fsdp_job(seed, number, stack)] * 2,
        lambda: draw_trl_job(seed, number),
        lambda: draw_plain_job(draw),
        lambda: draw_recent_job(seed, number),
        lambda: draw.choice([draw_autotp_job, draw_megatron_job])(seed, number),
    ]
    case = kinds[number % len(kinds)]()
    case.pop("dimensions", None)
    case.setdefault("device", draw.choice(CARDS))
    if case["train"].get("use_mca"):
        case["env"] = {"USE_MCA": "1"}
    return case


def draw_commands(seed: int, folder: Path) -> Iterator[tuple[str, Command]]:
    for number in itertools.count():
        case = draw_case(seed, number)
        place = folder / str(number)
        job = job_arguments(case, write_job(case, place))
        yield (
            case["model"],
            [str(MEMPLAN), "check", "--json", *options_for(case), *accelerate_options(case, place), *job],
        )


@contextmanager
def unless_refused() -> Iterator[None]:
    try:
        yield
    except subprocess.CalledProcessError as error:
        if error.returncode != 2:
            raise


def time_each(commands: Iterable[tuple[str, Command]], count: int, repeated: int) -> list[Timed]:
    """Times the first `count` that memplan does not refuse, and returns them from the fastest to the slowest."""
    timed: list[Timed] = []
    for model, command in commands:
        with unless_refused():
            timed.append(Timed(run_process(command), model, command))
        if len(timed) == count:
            break
    timed.sort()
    # One run may be slow by chance, so the slowest count with their median.
    timed[-repeated:] = [
        job._replace(measurement=summary([run_process(job.command) for _ in range(REPEATS)]))
        for job in timed[-repeated:]
    ]
    return sorted(timed)


def ratios_to(baseline: Path, timed: list[Timed], repeated: int) -> list[float]:
    """Each job's time ÷ that of the baseline build, in rising order. The highest count with their median."""

    def ratio(command: Command, runs: int) -> float:
        return time_ratio(*interleave([command, [str(baseline / "memplan"), *command[1:]]], runs, run_process))

    once = []
    for job in timed:
        with unless_refused():  # An older build lacks the newer families.
            once.append((ratio(job.command, 1), job.command))
    once.sort()
    again = [ratio(command, REPEATS) for _, command in once[-repeated:]]
    return sorted([found for found, _ in once[:-repeated]] + again)


def time_jobs(seed: int, count: int, folder: Path) -> list[Timed]:
    return time_each(draw_commands(seed, folder), count, SLOWEST_REPEATED)
