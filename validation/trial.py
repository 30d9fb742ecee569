"""Runs many cases on the live stack, and says how memplan did."""

import json
import random
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from validation import compare, stack
from validation.cases import Case, accelerate_options, job_arguments, write_cases


class WrittenPlan(NamedTuple):
    folder: Path
    answer: dict[str, Any]  # The plan's entry in the output of `plan --json`.


class Outcome(NamedTuple):
    case: Case
    error: float | None = None  # None if the job could not be traced
    plan: WrittenPlan | None = None
    plan_is_accepted: bool = True


def write_plan(case: Case, folder: Path, *options: str) -> WrittenPlan | None:
    """For a card that is often too small for the job, so that the plans vary."""
    if "infer_backend" in case["train"]:
        return None
    needed = compare.check(case)["peak"]["allocated_bytes"] / 2**30
    card = 3 + needed * random.Random(case["id"]).uniform(0.2, 1.1)
    command = [str(compare.MEMPLAN), "plan", "--json", "--out", str(folder / "plan"), "--device-memory", str(card)]
    command += ["--keep=stack", *options, *compare.options_for(case), *accelerate_options(case, folder)]
    command += job_arguments(case, folder / "train.yaml")
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode not in (0, 1):
        raise RuntimeError(f"{case['id']}: {run.stderr.strip()}")
    (folder / "plan.json").write_text(run.stdout)
    return WrittenPlan(folder / "plan", json.loads(run.stdout)["plans"][0]) if run.returncode == 0 else None


def parse_plan(plan: WrittenPlan, case: Case, log: Path) -> None:
    """The parsers get what a user would have: the job's own packages, and those that the plan says it adds."""
    stack.parse_plan(plan.folder, case | {"packages": plan.answer["packages"]}, log)


def uses_fsdp(case: Case) -> bool:
    return "accelerate" in case or any(key.startswith("fsdp") for key in case["train"])


def try_job(case: Case, folder: Path, parses_plan: bool) -> Outcome:
    try:
        case = case | {"traced": stack.trace(case, folder)}
        (folder / "case.json").write_text(json.dumps(case))
    except stack.StackError as error:
        print(f"FAIL {case['id']}: {error}", flush=True)
        return Outcome(case)
    try:
        figure, miss = compare.worst_error(case)
        plan = write_plan(case, folder) if parses_plan and not uses_fsdp(case) else None
    except RuntimeError as error:
        print(f"MISS {error}", flush=True)
        return Outcome(case, 1.0)
    refusal = ""
    try:
        if plan:
            parse_plan(plan, case, folder / "parsers.txt")
    except stack.StackError as error:
        refusal = f"; its plan is refused: {error}"
    is_good = abs(miss) <= compare.TOLERANCE and not refusal
    print(f"{'ok  ' if is_good else 'MISS'} {case['id']}: {miss:+.2%} in {figure}{refusal}", flush=True)
    return Outcome(case, abs(miss), plan, not refusal)


def run(cases: list[Case], folder: Path, record: Path | None, parses_plans: bool = True) -> bool:
    count = len(cases)
    cases = sorted(cases, key=stack.server_key)
    with ThreadPoolExecutor(stack.WORKERS) as pool:
        outcomes = list(pool.map(lambda case: try_job(case, folder / case["id"], parses_plans), cases))
    errors = [outcome.error for outcome in outcomes if outcome.error is not None]
    if not errors:
        raise stack.StackError("no job could be traced")
    if record:
        write_cases(record, [outcome.case for outcome in outcomes if outcome.error is not None])
    within = sum(error <= compare.TOLERANCE for error in errors)
    plans = [outcome.plan_is_accepted for outcome in outcomes if outcome.plan]
    print(f"{within} of {count} jobs within 1%: median {statistics.median(errors):.3%}, worst {max(errors):.3%}")
    print(f"{sum(plans)} of {len(plans)} plans accepted by the trainer's and DeepSpeed's parsers")
    return within == count and all(plans)
