"""Plans random jobs, takes each launch.sh through the real launchers, and traces the job that it starts."""

import collections
import itertools
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from validation import stack, trial
from validation.cases import Case, write_job
from validation.trainers import trainer_of

SCALAR_BYTES = 2**16  # for the scalars and rotary frequencies, 512 bytes each, that memplan leaves to its margin


class Planned(NamedTuple):
    case: Case
    config: Path
    plan: dict[str, Any]
    stage: str


def plan_job(case: Case, folder: Path) -> Planned | None:
    write_job(case, folder)
    length_key = trainer_of(case).LENGTH_KEY
    written = trial.write_plan(case, folder, f"--keep={length_key}", f"--tokens={case['tokens']}")
    if not written:
        return None
    config, plan = written.folder / "train.yaml", written.answer
    train = yaml.safe_load(config.read_text())
    deepspeed = written.folder / "ds_config.json"
    zero = json.loads(deepspeed.read_text())["zero_optimization"] if deepspeed.exists() else None
    stage = f"ZeRO-{zero['stage']}{' with offload' * ('offload_optimizer' in zero)}" if zero else "no DeepSpeed"
    if plan["report"]["job"]["backend"] == "fsdp":
        stage = "FSDP"
    planned = {key: value for key, value in case.items() if key != "accelerate"} | {"train": train}
    planned["packages"] = plan["packages"]
    return Planned(planned, config, plan, stage) if plan["changes"] else None


def trace_launch(planned: Planned) -> dict[str, Any]:
    folder = planned.config.parent
    return stack.trace_config(planned.config, planned.case, folder, "--script", folder / "launch.sh")


def share_used(planned: Planned) -> float:
    """The traced peak, of what the plan says that its tensors need."""
    try:
        traced = trace_launch(planned)
    except stack.StackError as error:
        print(f"FAIL {planned.case['id']}: {error}", flush=True)
        return float("inf")
    peak, needed = max(traced["phase_peak_bytes"].values()), planned.plan["report"]["peak"]["allocated_bytes"]
    share = peak / (needed + SCALAR_BYTES)
    figures = f"{share:.2%}, {peak - needed:+,} bytes, {planned.stage}"
    print(f"{'ok  ' if share <= 1 else 'MISS'} {planned.case['id']}: {figures}", flush=True)
    return float(share)


def run(draw_job: Callable[[int, int], Case], seed: int, count: int, folder: Path) -> bool:
    drawn = (plan_job(draw_job(seed, number), folder / str(number)) for number in itertools.count())
    plans = list(itertools.islice(filter(None, drawn), count))
    with ThreadPoolExecutor(stack.WORKERS) as pool:
        shares = list(pool.map(share_used, plans))
    stages = ", ".join(f"{n} × {name}" for name, n in sorted(collections.Counter(p.stage for p in plans).items()))
    within = sum(share <= 1 for share in shares)
    print(f"{within} of {count} plans ran within their memory, at {min(shares):.1%} to {max(shares):.2%}: {stages}")
    return within == count
