"""Compares memplan with the runs that others have published: their figures, and whether they ran out of memory."""

import functools
import math
import random
import statistics
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from validation import compare
from validation.cases import PUBLISHED_RUNS, RECORDED, Case, publisher, read_cases

GIB = 2**30
SAMPLES = 10_000  # The dataset of the Ascend runs has this many, and that of the others is not stated.
METERS = {"allocated_bytes": "allocated", "reserved_bytes": "reserved", "device_bytes": "driver"}


class Run(NamedTuple):
    case: Case
    report: dict[str, Any]

    def is_like_its_job(self) -> bool:
        return "differs" not in self.case

    def verdict(self) -> str:
        """Of memory alone. A run's own kernels may be stated with a key that its release lacks, which is a `crash`."""
        return str(self.report["verdict"]).replace("crash", "fits")

    def errors(self) -> dict[str, float]:
        return {meter: self.report["peak"][meter] / size - 1 for meter, size in self.case.get("published", {}).items()}


def draw_lengths(mean: int, longest: int, seed: int) -> list[int]:
    """Log-normal, with that mean, and with the spread at which the longest of the samples is as stated."""
    z = statistics.NormalDist().inv_cdf(1 - 1 / SAMPLES)
    sigma = z - math.sqrt(z * z - 2 * math.log(longest / mean))
    draw = random.Random(seed)
    lengths = [math.ceil(draw.lognormvariate(math.log(mean) - sigma**2 / 2, sigma)) for _ in range(SAMPLES)]
    lengths[lengths.index(max(lengths))] = longest
    return [min(length, longest) for length in lengths]


def check(case: Case, seed: int = 0) -> Run:
    if "lengths" not in case:
        return Run(case, compare.check(case))
    with tempfile.TemporaryDirectory() as folder:
        lengths = Path(folder, "lengths.txt")
        lengths.write_text("".join(f"{length}\n" for length in draw_lengths(**case["lengths"], seed=seed)))
        return Run(case, compare.check(case, lengths))


@functools.cache
def all_runs() -> list[Run]:
    setting = [case | {"sets_margin": True} for case in read_cases(RECORDED / "published.jsonl")]
    return [check(case) for case in setting + read_cases(PUBLISHED_RUNS)]


def table(headings: list[str], rows: list[list[Any]]) -> str:
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def runs_of_varying_lengths() -> list[Run]:
    return [run for run in all_runs() if "lengths" in run.case and "published" in run.case]


def median_driver_error(runs: list[Run]) -> float:
    return statistics.median(abs(run.errors()["device_bytes"]) for run in runs)


def lengths_table() -> str:
    rows: list[list[Any]] = []
    for run in runs_of_varying_lengths():
        peak = run.report["peak"]
        sizes = (run.case["published"]["device_bytes"], peak["device_bytes"], peak["allocated_bytes"])
        rows.append(
            [f"`{run.case['id']}`", *(f"{size / GIB:.1f}" for size in sizes), f"{run.errors()['device_bytes']:+.0%}"]
        )
    rows.append(["**Median**", "", "", "", f"{median_driver_error(runs_of_varying_lengths()):.0%}"])
    return table(["Run", "Published, GiB", "memplan", "Of that, tensors", "Error"], rows)


def error_table() -> str:
    errors: dict[tuple[str, str, str], list[float]] = {}
    for run in all_runs():
        for meter, error in run.errors().items():
            is_shown = meter == "allocated_bytes" or (meter == "device_bytes" and run.is_like_its_job())
            if is_shown and "lengths" not in run.case:
                errors.setdefault((run.case.get("differs", "–"), publisher(run.case), METERS[meter]), []).append(error)
    rows: list[list[Any]] = [
        [
            source,
            differs,
            meter,
            len(found),
            f"{statistics.median(found):+.1%}",
            f"{min(found):+.1%} to {max(found):+.1%}",
        ]
        for (differs, source, meter), found in sorted(errors.items(), key=lambda entry: (entry[0][0] != "–", entry[0]))
    ]
    return table(["Source", "The run differs in", "Meter", "Runs", "Median error", "Range"], rows)


def verdicts(ran_out: bool, is_like_its_job: bool) -> Counter[str]:
    return Counter(
        run.verdict()
        for run in all_runs()
        if (run.case.get("ran_out", False), run.is_like_its_job()) == (ran_out, is_like_its_job)
    )


def verdict_table() -> str:
    rows: list[list[Any]] = []
    for is_like, kind in ((True, "The settings describe the run"), (False, "The run differs, or its cause is unknown")):
        for ran_out, outcome, wrong in ((True, "ran out", "fits"), (False, "ran", "oom")):
            found = verdicts(ran_out, is_like)
            counts = [found["fits"], found["tight"], found.total() - found["fits"] - found["tight"]]
            rate = f"{counts[0 if ran_out else 2] / found.total():.0%} false `{wrong}`"
            rows.append([kind, outcome, found.total(), *counts, rate])
    return table(["Runs", "Outcome", "Count", "`fits`", "`tight`", "Does not fit", "Rate"], rows)
