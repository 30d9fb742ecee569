"""Checks on seeded jobs that memplan's figures agree with each other.

Every length up to `max_tokens` has to fit, and so has a safe cutoff. No larger card may turn `fits` into anything else.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from validation.cases import TRL_STACK, Case, accelerate_options, catalog, is_trl, job_arguments, write_job
from validation.compare import MEMPLAN, options_for
from validation.random_fsdp import draw_fsdp_job
from validation.random_jobs import draw_job
from validation.random_models import DENSE, draw_dense_dimensions, has_experts
from validation.random_trl import draw_trl_job

GIB = 2**30
SHORTER_FROM_SHARES = (0.97, 0.9, 0.75, 0.75, 0)  # of max_tokens: where each shorter length is drawn from
PIXELS_OF_TOKEN_SIDE = 28
SHARE_WITH_DATASET = 0.25
SHARE_PLANNED = 0.1
JOBS_PER_PROGRESS_LINE = 100
STACK = {name: version for name, version in TRL_STACK.items() if name != "trl"} | {"llamafactory": "0.9.5"}
WHOLE_MODELS = ["Qwen2.5-1.5B", "Qwen2.5-3B", "Qwen2.5-7B", "Qwen3-4B", "Qwen3-8B", "Llama-3.1-8B", "Llama-2-7b"]
CARDS = ["rtx-4090", "a100-40gb", "l40s", "a100-80gb", "h100-sxm", "ascend-910b1", "ascend-910b3"]
Report = dict[str, Any]


def draw_batches(draw: random.Random) -> dict[str, Any]:
    train: dict[str, Any] = {"stage": "sft", "bf16": True, "cutoff_len": draw.choice([1024, 2048, 4096, 8192])}
    train["per_device_train_batch_size"] = draw.choice([1, 1, 2, 4])
    train["gradient_accumulation_steps"] = draw.choice([1, 4, 8, 16])
    if draw.random() < 0.25:
        train |= {"eval_strategy": "steps", "per_device_eval_batch_size": draw.choice([1, 2])}
    return train | ({"packing": True} if draw.random() < 0.15 else {})


def draw_whole_job(seed: int, number: int) -> Case:
    """A model of the catalog on a real card, with the usual settings."""
    draw = random.Random(f"whole-{seed}-{number}")
    devices = draw.choice([1, 1, 4, 8])
    stage = draw.choice([None, 2, 3]) if devices > 1 else None
    train = draw_batches(draw) | {"finetuning_type": draw.choice(["lora", "full"]) if stage else "lora"}
    train["flash_attn"] = draw.choice(["auto", "fa2"])
    train["enable_liger_kernel"] = draw.random() < 0.2
    case: Case = {"model": draw.choice(WHOLE_MODELS), "device": draw.choice(CARDS), "devices": devices, "train": train}
    return case | {"deepspeed": {"stage": stage, "reduce_bucket_size": 5e8} if stage else None}


def draw_autotp_job(seed: int, number: int) -> Case:
    draw = random.Random(f"autotp-{seed}-{number}")
    model = draw.choice([name for name in WHOLE_MODELS if catalog()[name]["model_type"] in DENSE])
    case: Case = {"model": model, "dimensions": draw_dense_dimensions(draw, catalog()[model])}
    case |= {"devices": draw.choice([2, 4, 8]), "train": draw_batches(draw) | {"finetuning_type": "full"}}
    sections = {"tensor_parallel": {"autotp_size": 2}}
    return case | {"deepspeed": {"stage": draw.choice([0, 1, 2])}, "deepspeed_sections": sections}


def draw_megatron_job(seed: int, number: int) -> Case:
    draw = random.Random(f"megatron-{seed}-{number}")
    model = draw.choice(["Qwen3-8B", "Llama-3.1-8B", "Qwen2.5-7B", "Mixtral-8x7B", "Qwen3-30B-A3B"])
    train = draw_batches(draw) | {"finetuning_type": "full", "use_mca": True}
    sizes = {"tensor": draw.choice([1, 2, 4]), "pipeline": draw.choice([1, 2, 4])}
    sizes["expert"] = draw.choice([1, 2]) if has_experts(catalog()[model]) else 1
    train |= {f"{kind}_model_parallel_size": size for kind, size in sizes.items()}
    train |= {"sequence_parallel": sizes["tensor"] > 1, "use_distributed_optimizer": draw.random() < 0.7}
    train |= {"recompute_granularity": "full"} if draw.random() < 0.3 else {}
    train |= {"context_parallel_size": 2} if draw.random() < 0.15 else {}
    return {"model": model, "dimensions": {"num_hidden_layers": draw.choice([4, 8])}, "devices": 64, "train": train}


KINDS = [
    *[draw_job] * 4,
    draw_fsdp_job,
    draw_fsdp_job,
    draw_trl_job,
    draw_autotp_job,
    draw_megatron_job,
    draw_whole_job,
]


def draw_case(seed: int, number: int) -> Case:
    draw = random.Random(f"agreement-{seed}-{number}")
    case = KINDS[number % len(KINDS)](seed, number)
    case.setdefault("stack", STACK)
    train = case["train"]
    needs_cuda = train.get("quantization_bit") or train.get("use_unsloth_gc") or train.get("optim") == "adamw_8bit"
    case.setdefault("device", draw.choice(["a100-80gb", "l40s", *([] if needs_cuda else ["ascend-910b1"])]))
    variable = "PYTORCH_NPU_ALLOC_CONF" if case["device"].startswith("ascend") else "PYTORCH_CUDA_ALLOC_CONF"
    if (expands := draw.choice([None, True, False])) is not None:
        case["env"] = {variable: f"expandable_segments:{expands}", "OPTIM_TORCH": "0"}  # or LLaMA-Factory sets it
    return case


class RefusedError(Exception):
    pass


class Job:
    """A drawn job's files, and what memplan says of them."""

    def __init__(self, case: Case, folder: Path, memplan: Path) -> None:
        self.case, self.folder, self.memplan = case, folder, memplan
        self.options = [*options_for(case), *accelerate_options(case, folder)]
        self.cutoff_key = "max_length" if is_trl(case) else "cutoff_len"

    def ask(self, command: str, cutoff: int | None, *options: object) -> Report:
        train = self.case["train"] | ({self.cutoff_key: cutoff} if cutoff else {})
        if cutoff and "infer_backend" in train:  # A chat's length is that of its prompt and its answer together.
            answer = max(1, cutoff // 4)
            train |= {"cutoff_len": max(2, cutoff - answer), "max_new_tokens": answer}
        job = job_arguments(self.case, write_job(self.case | {"train": train}, self.folder))
        words = [self.memplan, command, "--json", *self.options, *options, *job]
        run = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
        if run.returncode == 2:
            raise RefusedError(run.stderr.strip())
        return dict(json.loads(run.stdout))

    def check(self, cutoff: int | None, *options: object) -> Report:
        return self.ask("check", cutoff, *options)


def size_card(job: Job, draw: random.Random) -> float:
    """In GiB. A cut-down model gets a card that its own cutoff about fills, and a whole one keeps its real card."""
    is_cut_down = "dimensions" in job.case
    report = job.check(None, *(["--device-memory", 4000] if is_cut_down else []))
    peak = report["peak"]
    outside = peak["device_bytes"] - peak["reserved_bytes"]
    room = peak["allocated_bytes"] * draw.uniform(1, 1.8) + report["margin_bytes"]
    return float(round((outside + (room if is_cut_down else report["capacity_bytes"])) / GIB, 3))


def length_faults(job: Job, card: float, longest: int, draw: random.Random) -> Iterator[str]:
    """Only a length near the limit is at risk, so most of those drawn are."""
    shorter = [draw.randint(max(2, int(longest * share)), longest) for share in SHORTER_FROM_SHARES]
    if job.case["train"].get("packing") and job.case["train"].get("stage") == "sft":
        shorter = [max(8, tokens - tokens % 8) for tokens in shorter]  # LLaMA-Factory crashes at any other
    for tokens in [longest, *shorter]:
        if (verdict := job.check(tokens, "--device-memory", card)["verdict"]) != "fits":
            yield f"length: max_tokens is {longest}, and a cutoff of {tokens} is {verdict}"
    for tokens in (longest, shorter[0]):
        if (verdict := job.check(tokens, "--device-memory", card, "--tokens", tokens)["verdict"]) != "fits":
            yield f"tokens: max_tokens is {longest}, and --tokens {tokens} is {verdict}"


def card_faults(job: Job, card: float, longest: int, draw: random.Random) -> Iterator[str]:
    if job.check(longest, "--device-memory", card)["verdict"] != "fits":
        return
    for larger in (card + draw.uniform(0.001, 0.5), card * draw.uniform(1, 1.15), card * draw.uniform(1.15, 4)):
        report = job.check(longest, "--device-memory", round(larger, 3))
        if report["verdict"] != "fits":
            yield f"card: a cutoff of {longest} fits, and is {report['verdict']} with {larger:.3f} GiB"
        elif report["max_tokens"] < longest:
            yield f"card: max_tokens is {longest}, and {report['max_tokens']} with {larger:.3f} GiB"


def dataset_faults(job: Job, card: float, longest: int, draw: random.Random) -> Iterator[str]:
    lengths = [max(2, int(longest * draw.lognormvariate(-0.7, 0.6))) for _ in range(400)]
    takes_pairs = job.case["train"].get("stage", job.case.get("command")) in ("dpo", "rm")
    rows: list[Report] = [
        {"chosen": n, "rejected": draw.randint(1, n)} if takes_pairs else {"tokens": n} for n in lengths
    ]
    if side := job.case.get("image"):
        job = Job(job.case | {"image": None}, job.folder, job.memplan)
        for row, tokens in zip(rows, lengths, strict=True):
            row["images"] = [[side, side]] if tokens > (side // PIXELS_OF_TOKEN_SIDE) ** 2 + 8 else []
    (job.folder / "lengths.txt").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = ["--device-memory", card, "--lengths", job.folder / "lengths.txt"]
    safe = job.check(longest * 3 // 2, *options)["dataset"]["safe_cutoff"]
    if safe > 0 and (verdict := job.check(safe, *options)["verdict"]) != "fits":
        yield f"dataset: the safe cutoff is {safe}, and is {verdict}"


def plan_faults(job: Job, card: float, longest: int) -> Iterator[str]:
    """A plan's cutoff is a multiple of 64."""
    plans = job.ask("plan", longest, "--device-memory", card, "--goal", "length")["plans"]
    planned = plans[0]["changes"].get(job.cutoff_key, longest) if plans else 0
    if planned < min(0.95 * longest, longest - 64):
        yield f"plan: max_tokens is {longest}, and the longest plan has {planned}"
    if any(plan["report"]["verdict"] != "fits" for plan in plans):
        yield "plan: it does not fit"


class Outcome(NamedTuple):
    kind: str  # what came of the job
    faults: list[str]


def try_job(seed: int, number: int, memplan: Path = MEMPLAN) -> Outcome:
    case, draw = draw_case(seed, number), random.Random(f"lengths-{seed}-{number}")
    with tempfile.TemporaryDirectory() as folder:
        job = Job(case, Path(folder), memplan)
        try:
            card = size_card(job, draw)
        except RefusedError:
            return Outcome("refused", [])
        report = job.check(None, "--device-memory", card)
        longest = report["max_tokens"]
        if longest > 0 and job.check(longest, "--device-memory", card)["verdict"] == "crash":
            return Outcome("it crashes at any length", [])
        if longest == 0:
            return Outcome("no length is safe", ["length: it fits"] if report["verdict"] == "fits" else [])
        faults = [*length_faults(job, card, longest, draw), *card_faults(job, card, longest, draw)]
        trains = "infer_backend" not in case["train"]
        if trains and draw.random() < SHARE_WITH_DATASET:
            faults += dataset_faults(job, card, longest, draw)
        if trains and draw.random() < SHARE_PLANNED:
            faults += plan_faults(job, card, longest)
        binds = job.check(longest, "--device-memory", 2 * card)["max_tokens"] > longest
    return Outcome("the card binds" if binds else "the context binds", [f"{fault} ({card} GiB)" for fault in faults])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--memplan", type=Path, default=MEMPLAN)
    options = parser.parse_args()
    kinds: Counter[str] = Counter()
    faults: Counter[str] = Counter()
    for number in range(options.jobs):
        outcome = try_job(options.seed, number, options.memplan)
        kinds.update([outcome.kind, *(["with a fault"] if outcome.faults else [])])
        faults.update({fault.partition(":")[0] for fault in outcome.faults})
        for fault in outcome.faults:
            print(f"job {number}: {fault}", flush=True)
        if (number + 1) % JOBS_PER_PROGRESS_LINE == 0:
            print(f"{number + 1} jobs tried", file=sys.stderr, flush=True)
    print(f"seed {options.seed}, {options.jobs} jobs: {dict(kinds)}; jobs by fault: {dict(faults)}")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
