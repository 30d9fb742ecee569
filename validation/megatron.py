"""Compares Megatron jobs with runs that others have published, and writes those tables of docs/accuracy.md."""

import statistics
from collections import defaultdict

from validation import compare, swift_megatron
from validation.cases import ROOT, Case, read_cases

CASES = read_cases(ROOT / "validation" / "published-megatron.jsonl")
ON_B200 = [case for case in CASES if "allocated_gib" in case]
ON_ASCEND = [case for case in CASES if "ranks_mib" in case]
MIB, GIB = 2**20, 2**30


def errors_of(case: Case) -> tuple[float, float]:
    """Of the peak, and of the step time."""
    report = compare.check(case)
    peak, seconds = report["peak"]["allocated_bytes"] / GIB, report["speed"]["step_seconds"]
    return peak / case["allocated_gib"] - 1, 1000 * seconds / case["step_ms"] - 1


def b200_table() -> list[str]:
    groups: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
    for case in ON_B200:
        train = case["train"]
        kind = (
            "Llama 3, context parallelism"
            if "context_parallel_size" in train
            else "Llama 3, tensor and pipeline parallelism"
        )
        kind = "DeepSeek V2 and V3, expert parallelism" if "expert_model_parallel_size" in train else kind
        errors = (*errors_of(case), case["simumax_gib"] / case["allocated_gib"] - 1)
        for group in ("**All**", kind):
            groups[group].append(errors)
    lines = [
        "| On 8 × B200 | Runs | Peak: median | Range | Step time: range | SimuMax's peak: worst |",
        "|---" * 6 + "|",
    ]
    for group, rows in groups.items():
        peaks, times, theirs = zip(*rows, strict=True)
        cells = [
            group,
            len(rows),
            f"{statistics.median(map(abs, peaks)):.2%}",
            f"{min(peaks):+.2%} to {max(peaks):+.2%}",
        ]
        cells += [f"{min(times):+.0%} to {max(times):+.0%}", f"{max(map(abs, theirs)):.2%}"]
        lines.append("| " + " | ".join(map(str, cells)) + " |")
    return lines


def ascend_table() -> list[str]:
    lines = [
        "| On 8 Ascend NPUs, in MiB | Rank | Resident | memplan | First step's peak | memplan's, settled |",
        "|---" * 6 + "|",
    ]
    for case in ON_ASCEND:
        for rank in [] if "obstacle" in case else compare.check(case)["ranks"]:
            resident, peak = case["ranks_mib"][str(rank["rank"])]
            sizes = (resident, rank["resident_bytes"] / MIB, peak, rank["peak"]["allocated_bytes"] / MIB)
            lines.append(f"| `{case['id']}` | {rank['rank']} | " + " | ".join(f"{size:,.0f}" for size in sizes) + " |")
    return [
        *lines,
        "",
        "These rows cannot be expressed:",
        "",
        *(f"- `{case['id']}`: {case['obstacle']}." for case in ON_ASCEND if "obstacle" in case),
    ]


def make_tables() -> str:
    return "\n".join([*b200_table(), "", *ascend_table(), "", swift_megatron.make_table()])
