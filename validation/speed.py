"""Fits the step-time constants to published runs, and writes them and their errors down."""

import itertools
import json
import math
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from validation import compare
from validation.cases import ROOT, Case, accelerate_options, publisher, read_cases, write_job

RUNS = ROOT / "validation" / "published-speed.jsonl"
CONSTANTS = ROOT / "model_specs" / "data" / "speed-fit.json"
PAGE = ROOT / "docs" / "speed.md"
CLEAR_DIFFERENCE = 1.1


class Fit(NamedTuple):
    data: dict[str, Any]  # for speed-fit.json
    table: str


def measured(run: Case) -> float:
    return float(run["tokens_per_second_per_device"] * run["devices"])


def settings(run: Case) -> dict[str, Any]:
    found: dict[str, Any] = {key: run.get(key) for key in ("model", "dimensions", "device", "devices", "stack")}
    found |= run["train"] | (run["deepspeed"] or {})
    found["global_batch"] = found["per_device_train_batch_size"] * found.pop("gradient_accumulation_steps")
    return found


def differ_in_one_setting(a: Case, b: Case) -> bool:
    """The micro-batch is one setting, whether or not accumulation makes up for it. The model is none."""
    first, second = settings(a), settings(b)
    keys = {key for key in first | second if first.get(key) != second.get(key)}
    if "per_device_train_batch_size" in keys:
        keys.discard("global_batch")
    return publisher(a) == publisher(b) and len(keys) == 1 and keys.isdisjoint({"model", "dimensions"})


def clear_pairs(runs: list[Case]) -> list[tuple[int, int]]:
    """The indices of the faster run and the slower."""
    return [
        (i, j)
        for (i, a), (j, b) in itertools.permutations(enumerate(runs), 2)
        if measured(a) > CLEAR_DIFFERENCE * measured(b) and differ_in_one_setting(a, b)
    ]


def run_fit(runs: list[Case]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        entries = [
            {
                "arguments": [
                    str(write_job(run, Path(scratch, str(number)))),
                    f"--tokens={run['tokens']}",
                    *compare.options_for(run),
                    *accelerate_options(run, Path(scratch, str(number))),
                ],
                "source": publisher(run),
                "tokens_per_second": measured(run),
            }
            for number, run in enumerate(runs)
        ]
        program = compare.MEMPLAN.with_name("fit_speed")
        done = subprocess.run([program], input=json.dumps(entries), stdout=subprocess.PIPE, text=True, check=True)
    return dict(json.loads(done.stdout))


def make_table(runs: list[Case], result: dict[str, Any], errors: dict[str, list[float]]) -> str:
    lines = ["| Source | Runs | Fitted: median | Worst | Held out: median | Worst |", "|---" * 6 + "|"]
    for name in [*dict.fromkeys(map(publisher, runs)), "**All**"]:
        chosen = [i for i, run in enumerate(runs) if name in (publisher(run), "**All**")]
        columns = [[errors[kind][i] for i in chosen] for kind in errors]
        cells = [f"{statistics.median(column):.0%} | {max(column):.0%}" for column in columns]
        lines.append(f"| {name} | {len(chosen)} | {' | '.join(cells)} |")
    pairs = clear_pairs(runs)
    fitted, held_out = (sum(result[kind][i] > result[kind][j] for i, j in pairs) for kind in errors)
    lines.append(
        f"\nOf the {len(pairs)} pairs of runs that differ in one setting and by over 10% in speed, the model puts "
        f"{fitted} in the right order, and {held_out} when their source is held out."
    )
    return "\n".join(lines)


def rounded_up(error: float) -> float:
    """To a whole percent, since reports say that it is at most this."""
    return math.ceil(100 * error) / 100


def fit() -> Fit:
    runs = read_cases(RUNS)
    result = run_fit(runs)
    errors = {
        kind: [abs(speed / measured(run) - 1) for speed, run in zip(result[kind], runs, strict=True)]
        for kind in ("fitted", "held_out")
    }
    data = {
        "constants": {name: float(f"{value:.2g}") for name, value in result["constants"].items()},
        "error_median": rounded_up(statistics.median(errors["held_out"])),
        "error_p90": rounded_up(statistics.quantiles(errors["held_out"], n=10)[-1]),
        "measured_traits": result["traits"],
    }
    return Fit(data, make_table(runs, result, errors))
