import json

import pytest
import yaml

from tests.jobs import A100, EIGHT_A100, FULL, GIB, LORA, deepspeed, message_of, warning_ids
from validation.cases import ROOT, catalog

CLEAN = LORA.read_text()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.yaml", "\ufeff" + CLEAN),
        ("crlf.yaml", CLEAN.replace("\n", "\r\n")),
        ("chinese.yaml", "### 模型\n" + CLEAN),
        ("quoted.yaml", CLEAN.replace(": lora", ': "lora"').replace("true", "True")),
        ("empty-value.yaml", CLEAN + "max_samples:\ndeepspeed: null\n"),
        ("list.yaml", CLEAN.replace("all", "[q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]")),
        ("switched-off.yaml", CLEAN + "use_dora: false\nquantization_bit: null\n"),
        ("train.json", yaml.safe_load(CLEAN)),
    ],
)
def test_the_same_job_written_another_way(memplan, name, content):
    assert memplan.json("check", memplan.write(name, content), *A100) == memplan.json("check", LORA, *A100)


def test_the_two_old_lengths_add_up_to_the_cutoff(memplan):
    old = memplan.write(
        "old.yaml", CLEAN.replace("cutoff_len: 2048", "max_source_length: 1536\nmax_target_length: 512")
    )
    assert memplan.json("check", old, *A100)["tensors"] == memplan.json("check", LORA, *A100)["tensors"]


def test_overrides_can_stand_in_for_the_file(memplan):
    overrides = [f"{key}={value}" for key, value in yaml.safe_load(CLEAN).items()]
    assert memplan.json("check", *overrides, *A100) == memplan.json("check", LORA, *A100)


@pytest.mark.parametrize(
    "name",
    [
        "Qwen/Qwen2.5-32B",
        "/models/Qwen2___5-32B-Instruct/",
        r"D:\models\qwen2.5-32b",
        "hub/models--Qwen--Qwen2.5-32B/snapshots/1a",
    ],
)
def test_the_catalog_knows_a_model_by_its_folders_name(memplan, name):
    assert memplan.json("check", LORA, f"model_name_or_path={name}", *A100)["parameters"]["total"] == 32_763_876_352


def test_a_folders_config_comes_before_the_catalog(memplan):
    memplan.write("Qwen3-8B/config.json", catalog()["Qwen3-0.6B"])
    report = memplan.json("check", LORA, "model_name_or_path=Qwen3-8B", *A100)
    assert (report["model"]["source"], report["parameters"]["total"]) == ("Qwen3-8B/config.json", 596_049_920)


def test_the_deepspeed_path_is_tried_here_and_then_beside_the_config(memplan):
    config = memplan.write("jobs/train.yaml", FULL.read_text() + "deepspeed: ds.json\n")
    memplan.write("jobs/ds.json", deepspeed(stage=3))
    beside = memplan.json("check", config, *EIGHT_A100)["tensors"]["resident_bytes"]
    memplan.write("ds.json", deepspeed(stage=0))
    assert memplan.json("check", config, *EIGHT_A100)["tensors"]["resident_bytes"] > 6 * beside


def test_deepspeed_numbers_may_be_floats_text_or_auto(memplan):
    def report(size):
        memplan.write("ds.json", deepspeed(stage=2, reduce_bucket_size=size) | {"train_batch_size": "64"})
        return memplan.json("check", FULL, "deepspeed=ds.json", *EIGHT_A100)

    assert report(4096**2) == report("auto") == report(1.6777216e7) == report("16777216") != report(5e8)


def test_only_zero3_needs_the_precision_section(memplan):
    def job(config):
        return ["check", FULL, f"deepspeed={memplan.write('ds.json', config)}", *EIGHT_A100]

    def without_bf16(stage):
        return {key: value for key, value in deepspeed(stage=stage).items() if key != "bf16"}

    assert memplan.json(*job(without_bf16(2))) == memplan.json(*job(deepspeed(stage=2)))
    assert "bf16.enabled" in memplan.error(*job(without_bf16(3)))


def test_a_stock_deepspeed_name_works_without_the_file(memplan):
    report = memplan.json("check", FULL, "deepspeed=examples/deepspeed/ds_z3_config.json", *EIGHT_A100)
    assert warning_ids(report) == ["stock_deepspeed_assumed"]


def test_an_unknown_key_gets_the_nearest_real_one(memplan):
    report = memplan.json("check", LORA, "warmup_raito=0.1", *A100)
    assert message_of(report, "unknown_key").endswith("warmup_ratio")


@pytest.mark.parametrize(
    "override",
    [
        "quantization_bit=3",
        "use_badam=true",
        "use_llama_pro=true",
        "stage=ppo",
        "optim=lion_32bit",
        "fp16=ture",
        "fp16=true",
        "cutoff_len=0",
        "cutoff_len=1e30",
        "per_device_train_batch_size=1.5",
        "lora_target=W_pack",
        "lora_target=input_layernorm",
        "model_name_or_path=gpt2",
        "model_name_or_path=Llama-3-21B",
        "deepspeed=nowhere.json",
    ],
)
def test_a_bad_setting_is_refused_by_file_and_key(memplan, override):
    assert f"{LORA}: {override.split('=')[0]}: " in memplan.error("check", LORA, override, *A100)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (deepspeed(stage=4), "zero_optimization.stage"),
        (deepspeed(stage=3, zero_hpz_partition_size=8), "zero_optimization.zero_hpz_partition_size"),
        (deepspeed(stage=3, offload_optimizer={"device": "cpu", "ratio": 0.5}), "offload_optimizer.ratio"),
        (deepspeed(stage=2) | {"train_batch_size": 7}, "train_batch_size"),
        (deepspeed(stage=2) | {"bf16": {"enabled": False}}, "bf16.enabled"),
        (deepspeed(stage=2) | {"optimizer": {"type": "Lamb"}}, "optimizer.type"),
        (json.dumps(deepspeed(stage=2))[:-1] + ",}", "not valid JSON"),
    ],
)
def test_a_bad_deepspeed_config_is_refused_by_file_and_key(memplan, config, key):
    memplan.write("ds.json", config)
    message = memplan.error("check", FULL, "deepspeed=ds.json", *EIGHT_A100)
    assert message.startswith("error: ds.json: ")
    assert key in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no settings"),
        ("stage: [sft\n", "not valid YAML"),
        (CLEAN + "cutoff_len: 4096\n", "cutoff_len is set twice"),
        ("a: &a [*a]\n", "levels"),
        ("#" * 2**21, "1 MiB"),
    ],
    ids=range(5),
)
def test_a_broken_file_is_refused_with_its_cause(memplan, content, cause):
    assert cause in memplan.error("check", memplan.write("train.yaml", content), *A100)


def test_a_batch_too_large_to_count_is_refused(memplan):
    job = [LORA, "flash_attn=disabled", "cutoff_len=2097152"]
    assert memplan.json("check", *job, *A100)["verdict"] == "oom"
    assert "past the limit" in memplan.error("check", *job, "per_device_train_batch_size=4096", *A100)


def test_an_unknown_architecture_is_refused(memplan):
    memplan.write("model/config.json", {"model_type": "mamba"})
    assert "model/config.json: model_type: mamba" in memplan.error("check", LORA, "model_name_or_path=model", *A100)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "--device: missing"),
        (["--device", "a100"], "a100-40gb, a100-80gb"),
        (["--device", "v100-16gb"], "has no bfloat16"),
        ([*A100, "--devices", "0"], "--devices 0"),
        ([*A100, "--nodes", "2"], "--nodes 2"),
        ([*A100, "--margin", "nan"], "--margin nan"),
        ([*A100, "--stack", "pytorch=2"], "unknown library"),
        ([*A100, "--env", "PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync"], "not modelled"),
        ([*A100, "--env", "A;B=1"], "letters, digits and underscores"),
        ([*A100, "--lenghts"], "--lenghts"),
    ],
)
def test_a_bad_option_is_refused(memplan, options, cause):
    assert cause in memplan.error("check", LORA, *options)


def test_a_device_is_known_by_the_drivers_name_or_a_description(memplan):
    assert memplan.json("check", LORA, "--device", "NVIDIA A100-SXM4-80GB") == memplan.json("check", LORA, *A100)
    described = memplan.json("check", LORA, "--device", ROOT / "examples" / "my-card.yaml")
    gained = described["capacity_bytes"] - memplan.json("check", LORA, "--device", "l40s")["capacity_bytes"]
    assert gained / GIB == pytest.approx(47.38 - 44.39)


def test_the_catalogs_are_listed(memplan):
    devices = {device["name"]: device for device in memplan.json("devices")["devices"]}
    assert len(devices) == 60
    assert (devices["ascend-910b1"]["total_is_assumed"], devices["h200"]["total_is_assumed"]) == (True, False)
    assert all(name in memplan.run("devices").stdout for name in devices)
    assert [model["name"] for model in memplan.json("models")["models"]] == list(catalog())
