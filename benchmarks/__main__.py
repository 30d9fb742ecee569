"""Times memplan's commands as whole processes, and one simulation, each beside a peer or a baseline."""

import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from validation import stack
from validation.cases import ROOT, write_job
from validation.compare import MEMPLAN

LORA = "examples/llama3-lora.yaml"
FULL = "examples/qwen3-full.yaml"
LARGE = "model_name_or_path=Llama-3.1-70B"
LATE_OOM = "tests/data/late-oom.yaml --device l40s --device-memory 47.38 --devices 3"
MEGATRON = "examples/llama3-megatron.yaml --device h100-sxm"
ZERO3 = "deepspeed=ds_z3_config.json"
RUNS = {"devices": 30, "check": 15, "plan": 7, "compare": 3}
COMMANDS = {
    "baseline: `devices`": "devices",
    **{
        f"`check` 8B LoRA on {device}": f"check {LORA} --device {device}"
        for device in ("a100-80gb", "rtx-4090", "ascend-910b3")
    },
    "`check` 8B LoRA, ZeRO-3 on 8 × a100-80gb": f"check {LORA} {ZERO3} --device a100-80gb --devices 8",
    "`check` Qwen3.5-27B LoRA, ZeRO-3 on 3 × l40s": f"check {LATE_OOM}",
    "`check` DeepSeek-V3 in full, ZeRO-3 on 1,024 × h200": f"check {FULL} model_name_or_path=DeepSeek-V3 {ZERO3} "
    "per_device_train_batch_size=1 --device h200 --devices 1024",
    "`check` Llama-3.1-405B on Megatron, on 16,384 × h100-sxm": f"check {MEGATRON} --devices 16384",
    "The same on 128": f"check {MEGATRON} --devices 128",
    "`plan` across layouts for the 16,384": f"plan {MEGATRON} --devices 16384",
    "`plan` 8B LoRA on a100-80gb": f"plan {LORA} --device a100-80gb",
    "`plan` 8B in full on 8 × a100-80gb": f"plan {FULL} --device a100-80gb --devices 8",
    "`plan` 32B in full on 8 × ascend-910b1, with a shorter cutoff": "plan examples/ascend-offload.yaml "
    "--device ascend-910b1 --devices 8 --host-memory 1500",
    "`plan` 70B LoRA on 8 × a100-80gb": f"plan {LORA} {LARGE} --device a100-80gb --devices 8",
    "The same with `--goal length`": f"plan {LORA} {LARGE} --device a100-80gb --devices 8 --goal length",
    "`plan` 70B in full on 32 × a100-80gb": f"plan {FULL} {LARGE} --device a100-80gb --devices 32 --host-memory 1000",
    "`plan` 70B in full, where nothing fits": f"plan {FULL} {LARGE} --device a100-80gb --devices 8 --host-memory 500",
    "`plan` Qwen3.5-27B LoRA on 3 × l40s": f"plan {LATE_OOM}",
    "`compare` 8B LoRA": f"compare {LORA}",
    "`compare` 8B in full": f"compare {FULL} --host-memory 512",
    "`compare` 70B LoRA": f"compare {LORA} {LARGE}",
    "`compare` 70B in full, with 1,000 GiB of RAM": f"compare {FULL} {LARGE} --host-memory 1000",
}
TOKENS = "2048"


def report(name: str, command: list[str], runs: int) -> None:
    seconds, megabytes = [], []
    for _ in range(runs):
        start = time.perf_counter()
        run = subprocess.run(["time", "-f", "%M", *command], capture_output=True, text=True, cwd=ROOT)
        if run.returncode > 1:
            raise RuntimeError(run.stderr)
        seconds.append(time.perf_counter() - start)
        megabytes.append(int(run.stderr.split()[-1]) * 1024 / 1e6)
    print(f"| {name} | {statistics.median(seconds) * 1000:,.0f} ms | {max(megabytes):,.0f} MB |", flush=True)


def time_large_inputs(folder: Path) -> None:
    """Each at a tenth of its size too, and beside a program that only reads the file."""
    generator = random.Random(0)
    steps = "".join(
        f"\r {i // 50}%|█▏  | {i}/5000 [10:00<1:13:20,  5.00s/it]\x1b[0m[rank{i % 8}]: loss {generator.random():.4f}\n"
        for i in range(5000)
    ).encode()
    for tenths in (1, 10):
        lengths, log = folder / "lengths.txt", folder / "train.log"
        lengths.write_text("".join(f"{1 + int(generator.lognormvariate(6, 1))}\n" for _ in range(tenths * 10**5)))
        log.write_bytes(steps * (tenths * 2 * 10**7 // len(steps)) + (ROOT / "tests/data/late-oom.log").read_bytes())
        job = f"check {LORA} cutoff_len=65536 --device a100-80gb --devices 64 --json".split()
        report(
            f"`check` 8B LoRA on 64 ranks, with {tenths * 10**5:,} lengths",
            [str(MEMPLAN), *job, f"--lengths={lengths}"],
            5,
        )
        report(f"`diagnose` a log of {tenths * 20} MB", [str(MEMPLAN), "diagnose", str(log), "--json"], 5)
    report(
        "baseline: `sort -n` of the 1,000,000 lengths", ["sort", "-n", "-o", str(folder / "sorted"), str(lengths)], 5
    )
    report(
        "baseline: `grep -i` for three phrases in the 200 MB",
        ["grep", "-ciE", "out of memory|killed|exitcode", str(log)],
        5,
    )


def seconds_and_gib(*command: str | Path) -> tuple[float, float]:
    seconds, peak = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT).stdout.split()
    return float(seconds), int(peak) / 2**30


def write_8b_job(folder: str, **train: object) -> Path:
    train |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
    return write_job({"model": "Llama-3.1-8B", "train": train}, Path(folder))


def race_mem_tracker(folder: str) -> None:
    config = write_8b_job(folder, finetuning_type="full", pure_bf16=True, use_reentrant_gc=False)
    ours = seconds_and_gib(MEMPLAN.with_name("time_simulation"), "check", config, "--device=h200", "--tokens", TOKENS)
    theirs = seconds_and_gib(stack.PYTHON, "benchmarks/mem_tracker.py", f"{folder}/model", TOKENS)
    print("\n| One simulation | Time | Peak that it finds |\n|---|---|---|")
    print(f"| memplan | {ours[0] * 1000:.1f} ms | {ours[1]:.1f} GiB |")
    print(f"| `MemTracker` | {theirs[0]:.1f} s, {theirs[0] / ours[0]:,.0f} times as long | {theirs[1]:.1f} GiB |")


def main() -> None:
    print("| Process | Median time | Peak RAM |\n|---|---|---|")
    for name, arguments in COMMANDS.items():
        words = arguments.split()
        report(name, [str(MEMPLAN), *words, "--json"], RUNS[words[0]])
    with tempfile.TemporaryDirectory() as folder:
        time_large_inputs(Path(folder))
    if not stack.PYTHON.exists():
        print("\nThe peers need the stack that validation/setup.sh installs.")
        return
    with tempfile.TemporaryDirectory() as folder:
        files = [str(write_8b_job(folder, bf16=True)), f"--trace={folder}/trace.tsv", f"--out={folder}/out.json"]
        report("peer: the 8B LoRA job under the tracer", [str(stack.PYTHON), "-m", "validation.tracer", *files], 1)
        race_mem_tracker(folder)


if __name__ == "__main__":
    main()
