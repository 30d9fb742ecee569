"""No trainer's input is read as another's job, and a log gets its own trainer's advice."""

import pytest

from tests.jobs import H200, message_of, write_model
from tests.test_diagnose import FILLED, diagnose


@pytest.mark.parametrize(
    ("config", "trainer"),
    [
        ("model_name_or_path: model\ncutoff_len: 64", "llamafactory"),
        ("model_name_or_path: model\nper_device_train_batch_size: 1", "llamafactory"),
        ("model_name_or_path: model\nuse_peft: true\ndataset_text_field: text", "trl"),
        ("model: model\ntuner_type: lora\nmax_length: 64", "swift"),
        ("base_model: model\nsequence_len: 64\nmicro_batch_size: 1", "axolotl"),
    ],
)
def test_a_config_is_read_by_its_own_trainer(memplan, config, trainer):
    write_model(memplan)
    memplan.write("job.yaml", config)
    assert memplan.json("check", *H200, "job.yaml")["job"]["trainer"] == trainer


@pytest.mark.parametrize(
    ("text", "owner"),
    [
        ("model: Qwen3-0.6B\nmicro_batch_size: 1\ncutoff_len: 64\ndist_config: {name: fsdp2}", "v1 format"),
        ("model: {_component_: torchtune.models.qwen3_8b}\nbatch_size: 2\ncheckpointer: {}", "torchtune"),
        ("model: {path: a}\nactor_rollout_ref: {model: {path: a}}", "verl"),
        ("model: {micro_batch_size: 1}\nexp_manager: {name: a}", "NeMo"),
        ("#!/bin/sh\nUSE_V1=1 llamafactory-cli sft job.yaml", "v1 trainer"),
        ("#!/bin/sh\ntune download a\ntune run lora_finetune_single_device --config a", "torchtune"),
        ("#!/bin/sh\ndeepspeed --module openrlhf.cli.train_sft --pretrain a --learning_rate 1", "OpenRLHF"),
        (
            "#!/bin/sh\nray start --head\nray job submit -- python3 -m openrlhf.cli.train_ppo_ray --pretrain a",
            "OpenRLHF",
        ),
        ("#!/bin/sh\nNPROC_PER_NODE=8 xtuner train config.py", "XTuner"),
        ("#!/bin/sh\npython unsloth-cli.py --model_name a", "Unsloth"),
        ("#!/bin/sh\ntorchrun $ARGS pretrain_gpt.py --num-layers 2", "Megatron-LM"),
        ("#!/bin/sh\ntorchrun --nproc_per_node 8 posttrain_gpt.py --stage sft", "MindSpeed-LLM"),
    ],
)
def test_a_trainer_that_is_not_modelled_is_refused_by_its_name(memplan, text, owner):
    memplan.write("job", text + "\n")
    error = memplan.error("check", *H200, "job")
    assert owner in error and "not modelled" in error


@pytest.mark.parametrize(
    ("opening", "key"),
    [
        ("", "cutoff_len"),
        ('File "/env/trl/trainer/sft_trainer.py", line 9, in compute_loss', "max_length"),
        (
            'File "/env/trl/trainer/dpo_trainer.py", line 9\nFile "/src/llamafactory/train/tuner.py", line 9',
            "cutoff_len",
        ),
        ("[2026-01-05 10:00:00,000] [INFO] [axolotl.train] Starting trainer...", "sequence_len"),
        ("[INFO:swift] Start time of running main", "max_length"),
    ],
)
def test_the_advice_is_in_the_keys_of_the_logs_trainer(memplan, opening, key):
    log = f"{opening}\nTrain:  12%|█▏        | 120/1000 [10:00<1:13:20,  5.00s/it]\n{FILLED}"
    found = diagnose(memplan, log)
    assert (found["cause"], found["advice"][0].split()[:2]) == ("long_sample", ["lower", key])


def test_the_log_of_swift_gives_its_version_and_ranks(memplan):
    log = "[INFO:swift] rank: 0, local_rank: 0, world_size: 4, local_world_size: 2\n"
    log += f"[INFO:swift] swift.__version__: 3.12.1\n{FILLED}"
    memplan.write("train.sh", f"swift sft --model {write_model(memplan)} --max_length 64\n")
    assert diagnose(memplan, log)["versions"] == {"ms-swift": "3.12.1"}
    memplan.write("job.yaml", "model: model\ntuner_type: lora\nmax_length: 64\n")
    assert "each of 4 devices" in " ".join(diagnose(memplan, log, "--config", "job.yaml")["evidence"])
    assert "ms-swift 3.12.1" in " ".join(diagnose(memplan, log, "--config", "train.sh")["evidence"])


def test_the_lengths_writer_gets_a_scripts_settings(memplan):
    memplan.write(
        "train.sh", "N=$(nvidia-smi -L | wc -l)\nNPROC_PER_NODE=$N MAX_PIXELS=99 swift pt --model a --dataset b c\n"
    )
    read = memplan.json("read", "train.sh", "max_length=64")
    assert (read["trainer"], read["environment"]) == ("swift", {"MAX_PIXELS": "99"})
    assert read["settings"] == {"model": "a", "dataset": ["b", "c"], "max_length": 64}


def test_lengths_without_the_dropped_samples_are_set_aside_under_a_larger_cutoff(memplan):
    memplan.write("lengths.txt", "10\n20\n" * 20 + "# longer rows were dropped: 64\n")
    job = ["check", *H200, "--lengths", "lengths.txt", "--", "swift", "sft", "--model", write_model(memplan)]
    assert memplan.json(*job, "--max_length", 64)["dataset"]["samples"] == 40
    larger = memplan.json(*job, "--max_length", 512)
    assert "more than 64 tokens" in message_of(larger, "lengths_cut")
    assert larger["peak"] == memplan.json(*job[:3], *job[5:], "--max_length", 512)["peak"]
    assert memplan.json("plan", "--goal", "length", *job[1:], "--max_length", 64)["plans"]
