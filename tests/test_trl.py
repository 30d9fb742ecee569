import json

import pytest

from tests.jobs import A100, EIGHT_A100, QWEN_PARAMETERS, warning_ids
from validation.cases import ROOT, catalog, write_weights_header
from validation.launch_script import command_of

EXAMPLE = ROOT / "examples" / "trl-sft.yaml"
QWEN = "model_name_or_path=Qwen3-8B"
SFT = "dataset_text_field=text"  # Only `trl sft` takes this key.
SHORT = ["--tokens", 64]
OLDER = ["--stack", "trl=0.24.0"]
NEWER = ["--stack", "trl=0.24.0,transformers=5.2.0"]
SMALL = "model_name_or_path=Qwen2.5-0.5B"
SMALL_PARAMETERS, SMALL_VOCABULARY, SMALL_WIDTH = 494_032_768, 151_936, 896


def weights_of(report):
    return pytest.approx(report["peak"]["role_bytes"]["weights"], rel=0.001)


@pytest.mark.parametrize(
    ("arguments", "trainer"),
    [
        ([QWEN, "max_length=512", "--trainer", "llamafactory"], "llamafactory"),
        ([QWEN, "use_peft=true", SFT], "trl"),
        ([QWEN, "torch_dtype=bfloat16", SFT], "trl"),
        ([QWEN, "loss_type=nll", "--trainer", "trl"], "trl"),
        ([QWEN, "stage=sft", "template=qwen3"], "llamafactory"),
        ([QWEN, "--", "trl", "sft"], "trl"),
        ([QWEN, "--", "torchrun", "site-packages/trl/scripts/sft.py"], "trl"),
    ],
)
def test_the_input_says_whose_it_is(memplan, arguments, trainer):
    run = memplan.run("check", *A100, *SHORT, "--json", *arguments)
    assert json.loads(run.stdout)["stack"].keys() & {"llamafactory", "trl"} == {trainer}


def test_a_config_and_a_command_give_the_same_report(memplan):
    flags = "--model_name_or_path Qwen/Qwen3-8B --dtype bfloat16 --use_peft --lora_target_modules all-linear"
    flags += " --lora_r 16 --max_length 4096 --per_device_train_batch_size 4 --gradient_accumulation_steps 4"
    expected = memplan.json("check", EXAMPLE, *A100)
    assert expected["verdict"] == "fits"
    for command in (["trl", "sft", "--config", EXAMPLE], ["trl", "sft", *flags.split()], [f"trl sft {flags}"]):
        assert memplan.json("check", *A100, "--", *command) == expected


def test_trls_defaults_are_full_tuning_in_float32(memplan):
    report = memplan.json("check", QWEN, SFT, *A100, *SHORT)
    assert report["parameters"]["trainable"] == QWEN_PARAMETERS
    assert weights_of(report) == 4 * QWEN_PARAMETERS
    assert {"weights_in_float32", "trainer_version_assumed"} <= set(warning_ids(report))


def test_pefts_default_targets_are_the_query_and_the_value(memplan):
    report = memplan.json("check", QWEN, SFT, "use_peft=true", *A100, *SHORT)
    assert report["parameters"]["trainable"] == 36 * 16 * ((4096 + 4096) + (4096 + 1024))


@pytest.mark.parametrize(("saved_as", "size"), [("bfloat16", 2), ("float32", 4), (None, 4)])
def test_transformers_5_loads_what_the_files_hold_and_float32_is_assumed_without_them(memplan, saved_as, size):
    folder = memplan.write("model/config.json", catalog()["Qwen3-8B"]).parent
    if saved_as:
        write_weights_header({"dtype": saved_as}, folder)
    report = memplan.json("check", "model_name_or_path=model", SFT, *A100, *SHORT, *NEWER)
    assert weights_of(report) == size * QWEN_PARAMETERS
    assert ("weights_in_float32" in warning_ids(report)) == (saved_as is None)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"\x02" + bytes(7) + b"[]"])
def test_a_file_without_weights_says_nothing_of_their_dtype(memplan, content):
    memplan.write("model/config.json", catalog()["Qwen3-8B"])
    memplan.write("model/model.safetensors", content)
    report = memplan.json("check", "model_name_or_path=model", SFT, *A100, *SHORT, *NEWER)
    assert weights_of(report) == 4 * QWEN_PARAMETERS


def test_dpo_without_adapters_holds_a_second_model(memplan):
    report = memplan.json("check", QWEN, "dtype=bfloat16", "beta=0.1", *A100, *SHORT)
    assert weights_of(report) == 2 * 2 * QWEN_PARAMETERS


@pytest.mark.parametrize("setting", ["use_peft: false", "dataset_name: my_pairs", "torch_dtype: bfloat16"])
def test_a_config_that_does_not_show_its_command_is_not_taken_for_sft(memplan, setting):
    config = memplan.write("job.yaml", f"model_name_or_path: Qwen3-8B\ndtype: bfloat16\n{setting}\n")
    assert "`-- trl sft` or `-- trl dpo`" in memplan.error("check", config, *A100, "--trainer", "trl")
    assert "`-- trl sft` or `-- trl dpo`" in memplan.error("check", config, *A100)
    for command, models in [("sft", 1), ("dpo", 2)]:
        run = memplan.run("check", config, *A100, *SHORT, "--json", "--", "trl", command)
        assert weights_of(json.loads(run.stdout)) == models * 2 * QWEN_PARAMETERS


def test_the_launchers_keys_count_only_where_trl_passes_them_on(memplan):
    flags = ["--config", EXAMPLE, "--accelerate_config", "zero3", "--num_processes", 4]
    report = json.loads(memplan.run("check", *A100, "--json", "--", "trl", "sft", *flags).stdout)
    assert report["devices"] == 4
    assert weights_of(report) == 2 * (QWEN_PARAMETERS + report["parameters"]["trainable"]) / 4
    dpo = ["--", "trl", "dpo", "--num_processes", 4]
    assert "from 0.29 on" in memplan.error("check", SMALL, *A100, *OLDER, *dpo)
    assert memplan.json("check", SMALL, *A100, *SHORT, *dpo)["devices"] == 4
    assert memplan.json("check", SMALL, *A100, *SHORT, "--", "trl", "kto", "--nproc_per_node", 2)["devices"] == 2


def test_the_configs_variables_reach_the_allocator(memplan):
    section = "env={PYTORCH_CUDA_ALLOC_CONF: 'expandable_segments:True'}"
    variable = "--env=PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    reserved = [
        memplan.json("check", EXAMPLE, *words, *A100)["peak"]["reserved_bytes"] for words in ([section], [variable], [])
    ]
    assert reserved[0] == reserved[1] != reserved[2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["loss_type=dft", *OLDER], "from TRL 1.15 on"),
        (["max_length=null"], "without a limit"),
        (["load_in_4bit=true", "use_peft=false"], "set use_peft"),
        (["load_in_4bit=true", "dtype=auto"], "no such type"),
        (["load_in_4bit=true", "fsdp=full_shard auto_wrap", "--devices", 2], "bnb_4bit_quant_storage"),
        (["model_init_kwargs={use_kernels: true}"], "use_kernels"),
        (["dataset_kwargs={skip_prepare_dataset: true}"], "uncut"),
        (["lora_rank=4"], "this key is for LLaMA-Factory"),
        (["num_generations=8"], "GRPO"),
        (["lora_target_modules=[q_proj]", *OLDER], "pattern"),
        (["lora_target_modules=[a, b]"], "use all-linear"),
        (["model_name_or_path=Qwen2.5-VL-7B", "packing=true", "--images", 1], "dataset with images"),
        (["use_peft=false", "fp16=true"], "cannot unscale"),
        (["--", "trl", "dpo"], "`trl dpo` does not take it"),
        (["--", "trl", "grpo"], "only `trl sft`, `dpo`, `kto` and `reward`"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(memplan, arguments, cause):
    assert cause in memplan.error("check", *A100, EXAMPLE, *arguments)


def test_offloading_under_zero3_needs_a_frozen_head(memplan):
    zero3 = "deepspeed={zero_optimization: {stage: 3}, bf16: {enabled: auto}}"
    words = ["check", QWEN, SFT, "dtype=bfloat16", "activation_offloading=true", zero3, *EIGHT_A100, *SHORT]
    words += ["--stack", "trl=1.21.0"]
    assert "unless the head is frozen" in memplan.error(*words)
    assert memplan.json(*words, "use_peft=true")["verdict"] == "fits"


def test_jobs_that_are_known_to_crash_get_a_warning(memplan):
    assert "ddp_reentrant_checkpoints" in warning_ids(memplan.json("check", EXAMPLE, *EIGHT_A100, *OLDER))
    assert "ddp_reentrant_checkpoints" not in warning_ids(memplan.json("check", EXAMPLE, *EIGHT_A100, *NEWER))
    quantized = memplan.json("check", QWEN, SFT, "use_peft=true", "load_in_4bit=true", *EIGHT_A100, *SHORT, *NEWER)
    assert "ddp_reentrant_checkpoints" in warning_ids(quantized)
    report = memplan.json("check", QWEN, "use_peft=true", "beta=0.1", *A100, *SHORT, *NEWER)
    assert "trl_dpo_needs_transformers_4" in warning_ids(report)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["per_device_train_batch_size=1", "--", "trl", "kto"], "2 or more"),
        (
            [
                "use_peft=true",
                "precompute_ref_log_probs=true",
                "deepspeed={zero_optimization: {stage: 2}, bf16: {enabled: auto}}",
                *OLDER,
            ],
            "moved it",
        ),
        (["use_peft=true", "--", "trl", "reward"], "needs SEQ_CLS"),
        (["use_liger_kernel=true", "--", "trl", "reward"], "forward pass"),
        (
            ["use_liger_kernel=true", "eval_strategy=steps", "--stack", "trl=0.26.2", "--", "trl", "sft"],
            "fails at the first evaluation",
        ),
        (["--stack", "trl=0.23.1", "--", "trl", "reward"], "has no `trl reward`"),
        (["--stack", "trl=0.13.0", "--", "trl", "dpo"], "without a limit"),
    ],
)
def test_what_a_command_cannot_run_is_refused(memplan, arguments, cause):
    assert cause in memplan.error("check", *A100, SMALL, *arguments)


@pytest.mark.parametrize(
    ("setting", "release"),
    [("max_seq_length=512", "0.19.1"), ("torch_dtype=bfloat16", "0.26.2"), ("use_liger=true", "0.17.0")],
)
def test_a_key_that_was_dropped_dates_the_config(memplan, setting, release):
    report = memplan.json("check", SMALL, SFT, setting, *A100, *SHORT)
    assert (report["stack"]["trl"], report["verdict"]) == (release, "fits")
    named = memplan.json("check", SMALL, SFT, setting, *A100, *SHORT, "--stack", "trl=1.21.0")
    assert "key_not_in_version" in warning_ids(named)


def test_only_the_older_loss_makes_all_the_logits(memplan):
    job = ["check", SMALL, SFT, "dtype=bfloat16", "use_peft=true", "per_device_train_batch_size=4", "--tokens", 1024]
    all_logits = 4 * 1024 * SMALL_VOCABULARY * 4
    newest, older = (memplan.json(*job, *A100, *stack)["peak"]["allocated_bytes"] for stack in ([], OLDER))
    assert newest < all_logits < older / 3


def test_a_reward_model_trains_a_head_with_one_output(memplan):
    job = ["check", SMALL, *A100, *SHORT]
    assert memplan.json(*job, "--", "trl", "reward")["parameters"]["trainable"] == SMALL_PARAMETERS + SMALL_WIDTH
    report = memplan.json(*job, "use_peft=true", "lora_task_type=SEQ_CLS")
    assert report["parameters"]["trainable"] == 24 * 16 * ((896 + 896) + (896 + 128)) + SMALL_WIDTH


@pytest.mark.parametrize(
    ("release", "settings", "command", "bytes_each"),
    [
        ("1.21.0", ["precompute_ref_log_probs=true"], "dpo", 2),
        ("0.24.0", ["precompute_ref_log_probs=true"], "dpo", 2 + 2),  # The script loads the second model anyway.
        ("1.0.0", [], "dpo", 2 + 4),  # The trainer loads it without the script's dtype.
        ("1.21.0", [], "kto", 2 + 2),
        ("0.24.0", [], "kto", 4 + 4),  # The script drops the dtype.
    ],
)
def test_each_release_loads_its_reference_in_its_own_way(memplan, release, settings, command, bytes_each):
    job = [SMALL, "dtype=bfloat16", *settings, "--stack", f"trl={release}", "--", "trl", command]
    report = memplan.json("check", *A100, *SHORT, *job)
    assert weights_of(report) == bytes_each * SMALL_PARAMETERS
    assert ("trl_drops_key" in warning_ids(report)) == (bytes_each == 8)


def test_a_plan_for_an_old_release_has_its_spellings(memplan):
    job = [SMALL, SFT, "dtype=bfloat16", "max_length=256", "--stack", "trl=0.15.2", "--keep", "stack"]
    memplan.json("plan", *job, *A100, "--out", "plan")
    written = (memplan.folder / "plan" / "train.yaml").read_text().splitlines()
    assert {"max_seq_length: 256", "torch_dtype: bfloat16"} <= set(written)


def test_explore_starts_each_method(memplan):
    found = memplan.json("explore", "Qwen2.5-0.5B", "--trainer", "trl", *A100)
    assert [method["tuning"] for method in found["methods"] if method["plan"]] == ["full", "lora", "qlora"]


@pytest.mark.parametrize("command", ["sft", "dpo", "kto", "reward"])
def test_a_written_plan_is_the_job_that_was_planned(memplan, command):
    job = ["--model_name_or_path", "Qwen3-0.6B", "--max_length", 512, "--per_device_train_batch_size", 2]
    run = memplan.run("plan", *EIGHT_A100, "--out", "plan", "--json", "--", "trl", command, *job)
    plan = json.loads(run.stdout)["plans"][0]
    variables = [f"--env={name}={value}" for name, value in plan["env"].items()]
    report = memplan.json("check", "plan/train.yaml", "--accelerate", "plan/accelerate.yaml", *A100, *variables)
    assert (report["verdict"], report["devices"], report["peak"]) == ("fits", 8, plan["report"]["peak"])

    words = command_of(memplan.folder / "plan" / "launch.sh")
    assert words[:2] == ["accelerate", "launch"]
    assert f"trl.scripts.{command}" in words
    pasted = memplan.run("check", *A100, *variables, "--json", "--", *words)
    assert json.loads(pasted.stdout)["peak"] == report["peak"]


def test_a_plan_names_trls_keys(memplan):
    card = ["--device", "rtx-4090", "--host-memory", 32]
    planning = memplan.json("plan", QWEN, SFT, "dtype=bfloat16", *card, "--allow=lora")
    assert planning["plans"][0]["changes_learning"] == ["use_peft"]
    assert planning["plans"][0]["changes"]["lora_target_modules"] == "all-linear"
