"""A script of one's own on the Trainer."""

import json

import pytest

from tests.jobs import A100, H200, LLAMA_PARAMETERS, message_of, warning_ids, write_model
from validation.launch_script import command_of

OWN = ["--trainer", "transformers"]
FLAGS = ["--bf16", "--per_device_train_batch_size", 1]
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def command(model, *flags):
    return ["--", "python", "train.py", "--model_name_or_path", model, *FLAGS, *flags]


def check(memplan, *flags, options=(), **model):
    return memplan.json("check", *OWN, *H200, *options, *command(write_model(memplan, **model), *flags))


def test_what_nobody_says_is_taken_to_need_the_most(memplan):
    report = memplan.json("check", *OWN, *A100, *command("Llama-3-8B"))
    assert (report["job"]["tuning"], report["job"]["max_length"]) == ("full", 8192)
    assert report["tensors"]["resident_bytes"] == pytest.approx(12 * LLAMA_PARAMETERS, rel=0.001)
    assert {"dtype", "use_lora", "max_length"} <= set(report["job"]["assumed"])
    assert "float32" in message_of(report, "code_assumed")
    assert report["stack"]["transformers"] == "5.27.1"


@pytest.mark.parametrize(
    "flags", [["--model_max_length", 300], ["--block_size", 300], ["--source_max_len", 200, "--target_max_len", 100]]
)
def test_the_usual_spellings_of_the_length_are_read(memplan, flags):
    assert check(memplan, *flags)["job"]["max_length"] == 300


def test_the_code_is_described_before_the_command(memplan):
    options = ["use_lora=true", "lora_r=4", "lora_target_modules=q_proj,v_proj"]
    assert check(memplan, options=options)["parameters"]["trainable"] == 2 * 2 * 4 * (256 + 256)


def test_an_unknown_flag_is_refused_until_it_is_called_harmless(memplan):
    flags = ["--teacher_model_path", "big", "--log_dir", "logs"]
    assert "harmless=teacher_model_path " in memplan.error("check", *OWN, *H200, *command(write_model(memplan), *flags))
    report = check(memplan, *flags, options=["harmless=teacher_model_path"])
    assert message_of(report, "unknown_key").startswith("teacher_model_path, log_dir")


def test_a_script_is_never_taken_for_one_without_being_told(memplan):
    assert "one's own" in memplan.error("check", *H200, *command("Llama-3-8B", "--block_size", 512))


def test_a_plan_starts_the_script_with_its_own_flags(memplan):
    flags = ["--model_max_length", 256, "--data_path", "my $(data); 'x'.json", "--log_dir", "logs"]
    run = memplan.run("plan", *OWN, *H200, "--out", "plan", "dtype=bfloat16", *command(write_model(memplan), *flags))
    assert run.returncode == 0, run.stderr
    words = command_of(memplan.folder / "plan" / "launch.sh")
    arguments = words[words.index("train.py") + 1 :]
    given = dict(zip(arguments[::2], arguments[1::2], strict=True))
    assert {"--model_max_length": "256", "--log_dir": "logs", "--bf16": "True"}.items() <= given.items()
    assert given["--data_path"] == "my $(data); 'x'.json"
    assert not {"--dtype", "--max_length", "--attn_implementation"} & given.keys()
    assert '#   dtype: "bfloat16"' in (memplan.folder / "plan" / "launch.sh").read_text()


def test_anyone_gets_a_deepspeed_config(memplan):
    keys = [f"model_name_or_path={write_model(memplan)}", "bf16=true", "max_length=256"]
    run = memplan.run("plan", *OWN, *A100, "--devices", 2, "--print", "deepspeed", *keys)
    assert json.loads(run.stdout)["zero_optimization"]["stage"] in range(4)


def test_explore_finds_every_method(memplan):
    methods = memplan.json("explore", write_model(memplan), *OWN, *H200)["methods"]
    assert [(method["tuning"], bool(method["plan"])) for method in methods] == [
        (name, True) for name in ("full", "lora", "qlora")
    ]


@pytest.mark.parametrize(("peft", "adapts"), [("0.18.1", False), ("0.20.0", True), ("0.22.0", True)])
def test_all_linear_reaches_the_stacked_experts_from_peft_0_20(memplan, peft, adapts):
    flags = ["--lora_r", 4, "--lora_dropout", 0, "--max_length", 64]
    report = check(memplan, *flags, options=["--stack", f"peft={peft}"], num_key_value_heads=4, **EXPERTS)
    attention = 4 * 4 * (256 + 256)
    experts = 4 * (256 + 8) + 8 * (2 * 4 * (256 + 2 * 64) + 4 * (64 + 256))
    assert report["parameters"]["trainable"] == 2 * (attention + adapts * experts)
    assert ("experts_not_adapted" in warning_ids(report)) != adapts


def test_peft_refuses_dropout_on_the_stacked_experts(memplan):
    report = check(memplan, "--lora_r", 4, "--lora_dropout", 0.1, "--max_length", 64, **EXPERTS)
    assert (report["verdict"], "experts_cannot_be_adapted" in warning_ids(report)) == ("crash", True)


@pytest.mark.parametrize(("version", "crashes"), [("5.20.1", False), ("5.21.0", True)])
def test_gemma_2_loses_sdpa(memplan, version, crashes):
    options = ["--stack", f"transformers={version}", "attn_implementation=sdpa", "max_length=64"]
    assert (check(memplan, options=options, model_type="gemma2")["verdict"] == "crash") == crashes


@pytest.mark.parametrize(("version", "is_known"), [("5.22.0", False), ("5.23.0", True)])
def test_checkpointing_has_a_new_name(memplan, version, is_known):
    options = ["--stack", f"transformers={version}", "max_length=2048"]
    new, old = (
        check(memplan, f"--{name}_checkpointing", "True", options=options) for name in ("activation", "gradient")
    )
    assert new["tensors"] == old["tensors"]
    assert ("key_not_in_version" in warning_ids(new)) != is_known
