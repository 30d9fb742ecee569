"""Where something is unknown, memplan assumes the worse or asks."""

import pytest

from tests.jobs import A100, EIGHT_A100, GIB, H200, QWEN_PARAMETERS, TRACED, deepspeed, warning_ids, write_job

RTX = ["--device", "rtx-4090"]


def test_host_memory_is_judged_against_the_usual_node(memplan):
    offload = deepspeed(stage=3, offload_optimizer={"device": "cpu"}, offload_param={"device": "cpu"})
    job = ["check", write_job(memplan, "Qwen2.5-72B", finetuning_type="full", deepspeed=offload), *TRACED]
    assumed = memplan.json(*job, *EIGHT_A100)
    assert assumed["host"]["peak_bytes"] > 16 * 72e9 > assumed["host"]["capacity_bytes"] == 1024 * GIB
    assert (assumed["verdict"], assumed["host"]["capacity_is_assumed"]) == ("host_oom", True)
    assert "assumed" in memplan.run(*job, *EIGHT_A100).stdout.splitlines()[1]
    given = memplan.json(*job, *EIGHT_A100, "--host-memory", 4000)
    assert (given["verdict"], given["host"]["capacity_is_assumed"]) == ("fits", False)


def test_compare_gives_each_device_its_own_node(memplan):
    options = memplan.json("compare", write_job(memplan, "Qwen3-0.6B"), "--device", "rtx-4090,h200")["options"]
    ram = {(option["device"], option["plan"]["report"]["host"]["capacity_bytes"] / GIB) for option in options}
    assert ram == {("rtx-4090", 512), ("h200", 2048)}


@pytest.mark.parametrize(
    ("name", "meant"), [("Ascend 910B", "ascend-910b3"), ("910B", "ascend-910a"), ("Ascend310P3", "ascend-310p-24gb")]
)
def test_a_name_of_several_cards_is_asked_about(memplan, name, meant):
    assert meant in memplan.error("check", write_job(memplan), "--device", name)


def test_a_described_card_runs_only_what_its_generation_can(memplan):
    card = memplan.write("card.yaml", "memory_gib: 15.78\ncompute_capability: 7.0\n")
    job = ["check", write_job(memplan, "Qwen2.5-3B", bf16=False, fp16=True, flash_attn="fa2"), *TRACED, "--devices", 2]
    described, known = (memplan.json(*job, "--device", device) for device in (card, "v100-16gb"))
    assert (described["peak"], described["capacity_bytes"]) == (known["peak"], known["capacity_bytes"])
    assert "no bfloat16" in memplan.error("check", write_job(memplan), "--device", card)


def test_a_model_is_guessed_only_from_its_own_folder_or_its_runs(memplan):
    assert "not in the catalog" in memplan.error(
        "check", write_job(memplan, "/data/Qwen2.5-7B/Llama-4-Maverick"), *H200
    )
    by_name = memplan.json("check", write_job(memplan, "/data/Qwen3-8B"), *H200)
    assert "model_name_or_path" in by_name["job"]["assumed"]
    saved = memplan.json("check", write_job(memplan, "saves/qwen3-8b/full/sft/checkpoint-50"), *H200)
    assert saved["tensors"]["resident_bytes"] - by_name["tensors"]["resident_bytes"] == pytest.approx(
        2 * QWEN_PARAMETERS, 1e-4
    )
    assert warning_ids(saved) == ["model_guessed"]


def test_a_stock_deepspeed_file_stands_in_only_where_it_would_be(memplan):
    job = ["check", write_job(memplan), *EIGHT_A100]
    for path in ("ds_z2_config.json", "examples/deepspeed/ds_z2_config.json"):
        assert warning_ids(memplan.json(*job, f"deepspeed={path}")) == ["stock_deepspeed_assumed"]
    assert "no such file" in memplan.error(*job, "deepspeed=tuned/ds_z2_config.json")


def test_an_absent_adapter_is_asked_about_or_taken_to_be_large(memplan):
    job = ["check", write_job(memplan, "Llama-3.2-1B", adapter_name_or_path="saved"), *H200]
    assert "lora_rank" in memplan.error(*job)
    assert warning_ids(memplan.json(*job, "lora_rank=64")) == ["adapter_assumed"]
    absent = memplan.json(*job, "create_new_adapter=true")["tensors"]
    memplan.write("saved/adapter_config.json", {"r": 256, "target_modules": ["all"]})
    assert absent == memplan.json(*job, "create_new_adapter=true")["tensors"]


def test_a_chat_holds_its_answer_too(memplan):
    chat = ["check", "model_name_or_path=Qwen3-8B", "infer_backend=huggingface", "cutoff_len=1000", *A100]
    report = memplan.json(*chat, "max_new_tokens=30000")
    assert report["job"]["max_length"] == 31000
    assert report["tensors"] == memplan.json(*chat, "--tokens", 31000)["tensors"]
    assert memplan.json(*chat)["job"]["max_length"] == 1000 + 1024


@pytest.mark.parametrize(
    ("keys", "completion", "warning"),
    [
        (
            {"eval_strategy": "epoch", "eval_dataset": "other", "per_device_eval_batch_size": 1},
            '{"tokens": 100, "split": "eval"}',
            "eval_lengths_assumed",
        ),
        ({"streaming": True, "max_steps": 1000}, "# all rows are listed", "streamed_lengths_assumed"),
    ],
)
def test_rows_that_a_lengths_file_lacks_fill_the_cutoff(memplan, keys, completion, warning):
    job = ["check", write_job(memplan, cutoff_len=16384, **keys), *RTX, "--lengths", "lengths.txt"]
    memplan.write("lengths.txt", "100\n200\n")
    partial = memplan.json(*job)
    assert partial["verdict"] == "oom" and warning in warning_ids(partial)
    memplan.write("lengths.txt", f"100\n200\n{completion}\n")
    assert memplan.json(*job)["verdict"] == "fits"


def test_rows_without_pictures_are_taken_to_be_full_of_them(memplan):
    keys = {"template": "qwen2_vl", "cutoff_len": 4096, "freeze_vision_tower": False}
    job = ["check", write_job(memplan, "Qwen2.5-VL-3B", **keys), *H200, "--lengths", "lengths.txt"]
    memplan.write("lengths.txt", "3645\n")
    unknown, text = memplan.json(*job), memplan.json(*job, "--images", 0)
    memplan.write("lengths.txt", "# all pictures are listed\n3645\n")
    assert memplan.json(*job) == text and "pictures_assumed" in warning_ids(unknown)
    # Five pictures of 27 x 27 tokens fill the row.
    memplan.write("lengths.txt", '{"tokens": 3645, "images": [' + ", ".join(["[768, 768]"] * 5) + "]}\n")
    assert unknown["tensors"] == memplan.json(*job)["tensors"] != text["tensors"]


def test_saved_tokens_are_not_cut_by_the_cutoff(memplan):
    memplan.write("tokens/dataset_dict.json", "{}")
    job = ["check", write_job(memplan, cutoff_len=512, tokenized_path="tokens"), *RTX]
    assert "--lengths" in memplan.error(*job)
    assert memplan.json(*job, "--lengths", memplan.write("lengths.txt", "100\n30000\n"))["verdict"] == "oom"


def test_the_busiest_experts_get_more_tokens_unless_they_are_capped(memplan):
    keys = {"finetuning_type": "full", "expert_model_parallel_size": 8, "moe_token_dispatcher_type": "alltoall"}
    job = ["check", write_job(memplan, "Qwen3-30B-A3B", **keys), *H200, "--devices", 8]

    def forward(*more):
        return memplan.json(*job, *more)["tensors"]["phase_peak_bytes"]["forward"]

    even, twice = forward("moe_expert_capacity_factor=1"), forward("moe_expert_capacity_factor=2")
    assert forward() == twice
    # Each layer keeps at least the 16-bit input of each copy of a token that arrives.
    assert twice - even > 48 * (2048 * 8) * 2048 * 2
