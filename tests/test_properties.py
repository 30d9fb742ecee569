"""What holds for any input. `make sanitize` runs these under AddressSanitizer and UndefinedBehaviorSanitizer."""

import json
import random

import pytest

from tests.jobs import A100, FULL, deepspeed
from validation.cases import catalog, write_job
from validation.compare import options_for
from validation.random_jobs import draw_job

EXTREMES = [0, -1, 1, 3, 2**31, 2**53, 2**63, 1e300, 0.5, "", "auto", "中", None, True, [], [[1]], {"a": 1}]
SCRAPS = [b"\0", b"\xff", b"\r", b"\t", b"&a ", b"*a", b"[", b"{", b'"', b": ", b"\n", b"#", b"1e9", b"-", b"9" * 30]


def assert_answers_or_refuses(run):
    assert run.returncode in (0, 1, 2), run.stderr
    if run.returncode == 2:
        assert (run.stdout, run.stderr.count("\n"), run.stderr[:7]) == ("", 1, "error: "), run.stderr
        return
    report = json.loads(run.stdout)
    peak = report["peak"]
    assert 0 < peak["allocated_bytes"] <= peak["reserved_bytes"] < peak["device_bytes"] < 2**62
    assert min(peak["role_bytes"].values()) >= 0
    assert report["tensors"]["resident_bytes"] <= max(report["tensors"]["phase_peak_bytes"].values())
    assert (report["verdict"] == "oom") == (report["oom"] is not None)
    if report["verdict"] == "fits":
        assert max(report["tensors"]["phase_peak_bytes"].values()) <= report["capacity_bytes"] - report["margin_bytes"]


@pytest.mark.parametrize("seed", range(25))
def test_a_job_that_fits_a_card_fits_one_twice_as_large(memplan, seed):
    case = draw_job(1000, seed)
    job = ["check", write_job(case, memplan.folder), *options_for(case), "--json", "--device-memory"]
    small, large = memplan.run(*job, 20), memplan.run(*job, 40)
    assert_answers_or_refuses(small)
    assert large.returncode <= small.returncode < 2
    assert json.loads(large.stdout)["tensors"] == json.loads(small.stdout)["tensors"]


@pytest.mark.parametrize("seed", range(8))
def test_a_written_plan_checks_as_it_was_planned(memplan, seed):
    case = draw_job(1001, seed)
    if "infer_backend" in case["train"]:
        case = draw_job(1002, seed)
    options = [*options_for(case), "--device-memory", 24]
    planning = memplan.json("plan", write_job(case, memplan.folder), *options, "--out", "out", "--html", "page.html")
    assert planning["plans"] or planning["nearest"]
    for plan in planning["plans"][:1]:
        environment = [f"--env={name}={value}" for name, value in plan["env"].items()]
        pictures = ["--snapshot", "run.pickle", "--dot", "layer.dot"]
        assert memplan.json("check", "out/train.yaml", *options, *environment, *pictures) == plan["report"]


@pytest.mark.parametrize("seed", range(150))
def test_an_extreme_value_gets_a_verdict_or_one_line(memplan, seed):
    draw = random.Random(seed)
    model = dict(catalog()[draw.choice(["Qwen3-0.6B", "Qwen1.5-MoE-A2.7B", "gemma-3-1b"])], num_hidden_layers=2)
    zero = {
        "stage": draw.choice([2, 3]),
        "reduce_bucket_size": 1e6,
        "sub_group_size": 1e6,
        "stage3_max_live_parameters": 1e6,
    }
    train = {
        "model_name_or_path": "model",
        "bf16": True,
        "cutoff_len": 256,
        "per_device_train_batch_size": 2,
        "lora_rank": 8,
    }
    train |= {"gradient_accumulation_steps": 2, "finetuning_type": draw.choice(["lora", "full"]), "lora_target": "all"}
    settings = draw.choice([model, zero, train])
    settings[draw.choice(list(settings))] = draw.choice(EXTREMES)
    memplan.write("model/config.json", model)
    memplan.write("job.json", train | {"deepspeed": deepspeed(**zero)})
    assert_answers_or_refuses(memplan.run("check", "job.json", *A100, "--devices", draw.choice([1, 3, 4096]), "--json"))


@pytest.mark.parametrize("seed", range(60))
def test_a_damaged_file_gets_a_verdict_or_one_line(memplan, seed):
    draw = random.Random(seed)
    text = bytearray(FULL.read_bytes().replace(b"Qwen3-8B", b"Qwen3-0.6B"))
    for _ in range(draw.randint(1, 3)):
        start = draw.randrange(len(text))
        text[start : start + draw.randint(0, 3)] = draw.choice(SCRAPS)
    assert_answers_or_refuses(memplan.run("check", memplan.write("job.yaml", bytes(text)), *A100, "--json"))


def test_byte_counts_hold_at_every_limit_together(memplan):
    limits = {"hidden_size": 2**18, "intermediate_size": 2**18, "vocab_size": 2**21, "num_hidden_layers": 1024}
    memplan.write(
        "model/config.json",
        catalog()["Llama-2-7b"] | limits | {"num_attention_heads": 1024, "num_key_value_heads": 1024, "head_dim": 256},
    )
    job = ["model_name_or_path=model", "finetuning_type=full", "cutoff_len=8192", "per_device_train_batch_size=2048"]
    run = memplan.run("check", *job, "flash_attn=disabled", *A100, "--devices", 2**20, "--json")
    assert run.returncode == 1
    assert_answers_or_refuses(run)


@pytest.mark.parametrize("seed", range(12))
def test_any_layout_gets_a_report_with_pictures_or_a_reason(memplan, seed):
    draw = random.Random(seed)
    models = ["Qwen3-0.6B", "Qwen2-VL-7B", "Qwen3.5-0.8B", "DeepSeek-V2-Lite", "Mixtral-8x7B"]
    sizes = {kind: draw.choice([1, 1, 2]) for kind in ("tensor", "expert")} | {"pipeline": draw.choice([1, 2, 4, 30])}
    job = [f"{kind}_model_parallel_size={size}" for kind, size in sizes.items()] + [
        "use_mca=true",
        "sequence_parallel=true",
    ]
    job += [f"account_for_{part}_in_pipeline_split={sizes['pipeline'] == 30}" for part in ("embedding", "loss")]
    if seed % 3 == 0:
        job = [
            f"fsdp={draw.choice(['full_shard', 'shard_grad_op offload', 'no_shard'])} auto_wrap",
            f"fsdp_config={{version: {1 + seed % 2}}}",
        ]
    job += [
        f"model_name_or_path={models[seed % 5]}",
        "finetuning_type=full",
        "bf16=true",
        "do_eval=true",
        f"cutoff_len={draw.randint(2, 999)}",
    ]
    run = memplan.run(
        "check", *job, "--device", "h200", "--devices", 120, "--html", "a", "--dot", "b", "--snapshot", "c"
    )
    if run.returncode == 2:
        assert any(reason in run.stderr for reason in ("divide", "cannot flatten", "models on Megatron"))
    else:
        assert (run.returncode < 2, run.stderr, "digraph" in (memplan.folder / "b").read_text()) == (True, "", True)
