import subprocess

import pytest
import yaml

from tests.jobs import A100, EIGHT_A100, FULL, GIB, LLAMA_PARAMETERS, LORA, QWEN_PARAMETERS, ROOT, warning_ids
from validation.cases import recorded_cases
from validation.compare import check

CONFIG = ROOT / "examples" / "fsdp2.yaml"
SMALL = [FULL, "per_device_train_batch_size=1", "cutoff_len=512"]


def launcher(memplan, **settings):
    section = {
        f"fsdp_{key}": value for key, value in ({"auto_wrap_policy": "TRANSFORMER_BASED_WRAP"} | settings).items()
    }
    return [
        "--accelerate",
        memplan.write("accelerate.json", {"distributed_type": "FSDP", "num_processes": 8, "fsdp_config": section}),
    ]


def test_a_rank_keeps_an_eighth_of_the_weights_and_of_adams_state(memplan):
    report = memplan.json("check", *SMALL, *A100, "--accelerate", CONFIG)
    assert report["devices"] == 8
    assert report["tensors"]["resident_bytes"] == pytest.approx(12 * QWEN_PARAMETERS / 8, rel=0.001)


def test_hybrid_sharding_stops_at_the_node(memplan):
    def resident(strategy, devices):
        return memplan.json(
            "check", *SMALL, *A100, "--devices", devices, *launcher(memplan, sharding_strategy=strategy)
        )["tensors"]["resident_bytes"]

    assert resident("HYBRID_SHARD", 32) == resident("FULL_SHARD", 8) == pytest.approx(4 * resident(1, 32), rel=0.001)


def test_fsdp_1_piles_up_whole_gradients_while_it_accumulates(memplan):
    def forward(steps):
        job = [*SMALL, f"gradient_accumulation_steps={steps}", *A100, *launcher(memplan, use_orig_params=False)]
        return memplan.json("check", *job)["tensors"]["phase_peak_bytes"]["forward"]

    assert forward(2) - forward(1) == pytest.approx(2 * QWEN_PARAMETERS, rel=0.01)


def test_the_trainers_keys_alone_load_the_whole_model_on_each_device(memplan):
    job = [LORA, "model_name_or_path=Llama-3.1-70B", *EIGHT_A100]
    report = memplan.json("check", *job, "fsdp=full_shard auto_wrap")
    assert (report["oom"]["phase"], "fsdp_loads_whole_model" in warning_ids(report)) == ("setup", True)
    assert memplan.json("check", *job, *launcher(memplan))["verdict"] == "fits"
    plan = memplan.json("plan", *job, "fsdp=full_shard auto_wrap")["plans"][0]
    assert plan["changes"]["fsdp_config.fsdp_cpu_ram_efficient_loading"] is True


def test_a_whole_save_passes_through_the_first_ranks_host(memplan):
    job = [LORA, "finetuning_type=full", "pure_bf16=true", "bf16=false", *A100]
    host = memplan.json("check", *job, *launcher(memplan))["host"]
    processes, two_moments = 8 * 3 * GIB, 2 * 2 * LLAMA_PARAMETERS
    assert (host["phase"], host["peak_bytes"]) == ("save", pytest.approx(processes + two_moments, rel=0.01))


def test_a_pasted_launch_names_the_config(memplan):
    pasted = memplan.run("check", *A100, "--", "accelerate", "launch", "--config_file", CONFIG, "src/train.py", FULL)
    assert pasted.stdout == memplan.run("check", FULL, *A100, "--accelerate", CONFIG).stdout != ""


@pytest.mark.parametrize(
    ("settings", "arguments", "cause"),
    [
        ({"activation_checkpointing": True, "auto_wrap_policy": "NO_WRAP"}, [], "activation_checkpointing"),
        ({"sharding_strategy": "FULL_SHRAD"}, [], "the nearest is full_shard"),
        ({"transformer_layer_cls_to_wrap": "Qwen3MLP"}, [], "only the decoder's layers"),
        ({}, ["deepspeed=ds_z2_config.json"], "keep one"),
        ({}, ["finetuning_type=lora", "quantization_bit=8"], "quantization_bit"),
        ({}, ["model_name_or_path=Qwen2.5-VL-3B"], "cannot flatten"),
        ({"version": 2}, ["--stack", "torch=2.4"], "FSDP 2 needs"),
    ],
)
def test_what_is_not_modelled_or_does_not_run_is_refused_by_name(memplan, settings, arguments, cause):
    assert cause in memplan.error("check", FULL, *arguments, *A100, *launcher(memplan, **settings))


@pytest.mark.parametrize("options", [["--accelerate", CONFIG], ["--allow", "fsdp", "--keep", "deepspeed"]])
def test_a_plan_writes_the_launchers_config_and_means_what_it_simulated(memplan, options):
    hardware = ["--device", "a100-40gb", "--devices", 8]
    plan = memplan.json("plan", FULL, *hardware, *options, "--out", "out")["plans"][0]
    variables = [f"--env={name}={value}" for name, value in plan["env"].items()]
    assert (
        memplan.json("check", "out/train.yaml", *hardware[:2], "--accelerate", "out/accelerate.yaml", *variables)
        == plan["report"]
    )
    assert yaml.safe_load((memplan.folder / "out/accelerate.yaml").read_text())["mixed_precision"] == "bf16"
    memplan.write("bin/accelerate", '#!/bin/sh\necho "$@"').chmod(0o755)
    words = subprocess.check_output(
        ["sh", "out/launch.sh"], cwd=memplan.folder, env={"PATH": f"{memplan.folder}/bin:/usr/bin:/bin"}, text=True
    ).split()
    assert words == [
        "launch",
        "--config_file",
        f"{memplan.folder}/out/accelerate.yaml",
        "-m",
        "llamafactory.launcher",
        f"{memplan.folder}/out/train.yaml",
    ]


def test_four_bit_weights_that_stay_gathered_crash_until_the_plan_drops_the_original_parameters(memplan):
    job = [LORA, "quantization_bit=4", *A100, *launcher(memplan, sharding_strategy="SHARD_GRAD_OP")]
    report = memplan.json("check", *job)
    assert (report["verdict"], "fsdp_original_parameters" in warning_ids(report)) == ("crash", True)
    memplan.json("plan", *job, "--goal", "change", "--out", "out")
    (written,) = (memplan.folder / "out").glob("accelerate*")
    assert yaml.safe_load(written.read_text())["fsdp_config"]["fsdp_use_orig_params"] is False


@pytest.mark.parametrize(("transformers", "copies"), [("5.2.0", 8), ("5.6.0", 1)])
def test_the_trainers_strategy_reaches_fsdp_1_only_before_5_4(memplan, transformers, copies):
    job = [*SMALL, "fsdp=no_shard auto_wrap", "--device", "h200", "--devices", 8]
    report = memplan.json("check", *job, "--stack", f"transformers={transformers}")
    states = 4 + 4 + 8  # fp32 weights and gradients, and Adam's moments
    assert report["tensors"]["resident_bytes"] == pytest.approx(states * QWEN_PARAMETERS * copies / 8, rel=0.001)
    assert ("fsdp_key_inactive" in warning_ids(report)) == (copies == 1)


@pytest.mark.parametrize(
    ("job", "settings", "hazard"),
    [
        ([LORA, "model_name_or_path=Llama-3.2-1B"], {"sharding_strategy": "NO_SHARD"}, "fsdp_original_parameters"),
        ([*SMALL, "model_name_or_path=Qwen3-0.6B"], {"auto_wrap_policy": "NO_WRAP"}, "fsdp_reentrant_checkpoints"),
        ([*SMALL, "model_name_or_path=Qwen3-0.6B", "stage=kto"], {}, "fsdp_kto_checkpoints"),
        ([*SMALL, "model_name_or_path=Qwen3-0.6B", "stage=kto", "use_unsloth_gc=true"], {}, "fsdp_kto_checkpoints"),
        (
            [LORA, "stage=dpo", "use_reentrant_gc=false"],
            {"sharding_strategy": "SHARD_GRAD_OP"},
            "fsdp_original_parameters",
        ),
        (
            [LORA, "model_name_or_path=Llama-3.2-1B", "lora_target=lm_head,q_proj"],
            {"version": 2, "cpu_ram_efficient_loading": True},
            "fsdp_setup_fails",
        ),
        ([LORA, "stage=dpo"], {"forward_prefetch": True}, "fsdp_prefetched_adapters"),
        (
            [
                *SMALL,
                "model_name_or_path=Qwen2.5-VL-3B",
                "freeze_vision_tower=false",
                "freeze_multi_modal_projector=false",
            ],
            {"auto_wrap_policy": "NO_WRAP", "use_orig_params": False},
            "fsdp_flattened_tower",
        ),
    ],
)
def test_a_plan_mends_what_stops_fsdp(memplan, job, settings, hazard):
    job = [*job, *A100, *launcher(memplan, **settings)]
    report = memplan.json("check", *job)
    assert (report["verdict"], hazard in warning_ids(report)) == ("crash", True)
    assert memplan.json("plan", *job, "--goal", "change")["plans"][0]["report"]["verdict"] == "fits"


def test_reentrant_checkpoints_are_refused_with_wrapping_by_size(memplan):
    job = ["check", *SMALL, *A100, *launcher(memplan, auto_wrap_policy="SIZE_BASED_WRAP")]
    assert "reentrant" in memplan.error(*job)
    assert memplan.json(*job, "use_reentrant_gc=false")["verdict"] == "fits"


def test_an_npu_pads_copies_of_gradients_that_do_not_divide_evenly():
    """The figure is traced with PyTorch's generic `_chunk_cat`, which peaks while only weights and gradients live."""
    case = next(case for case in recorded_cases() if case["id"] == "fsdp-5.6-242707-37")
    report = check(case | {"device": "ascend-910b1"})
    assert report["tensors"]["phase_peak_bytes"]["backward"] == pytest.approx(3_267_288_576, rel=0.01)
