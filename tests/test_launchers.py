"""A pasted command means what it does to a shell, and to its launcher."""

import pytest

from tests.jobs import A100, H200, TRACED, deepspeed, warning_ids, write_job, write_model

CLI = "llamafactory-cli train job.yaml"
FLAGS = "--stage sft --model_name_or_path Qwen3-0.6B --bf16 --per_device_train_batch_size 1"
FOUR = "CUDA_VISIBLE_DEVICES=0,1,2,3"


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        (f"export {FOUR} && {CLI}", 4),
        (f"{FOUR}; {CLI}", 1),
        (f"{FOUR}; export CUDA_VISIBLE_DEVICES\n{CLI}", 4),
        (f"export {FOUR}; unset CUDA_VISIBLE_DEVICES; {CLI}", 1),
        (f"{CLI}; export {FOUR}", 1),
        (f'GPUS="0,1"; nohup env CUDA_VISIBLE_DEVICES=${{GPUS}} {CLI} >log 2>&1 &', 2),
        (f"conda activate lf && {FOUR} time {CLI} 2>&1 | tee log  # CUDA_VISIBLE_DEVICES=0", 4),
        (f"{FOUR} NPROC_PER_NODE=2 NNODES=3 {CLI}", 6),
        (f"CUDA_VISIBLE_DEVICES=0 NNODES=3 {CLI}", 1),
        (f"{FOUR} torchrun src/train.py job.yaml", 1),
        (f"{FOUR} torchrun --nproc_per_node gpu src/train.py job.yaml", 4),
        ("NPROC_PER_NODE=8 python -m torch.distributed.run --nnode 2 --nproc_per 3 src/train.py job.yaml", 6),
        (f"{FOUR} deepspeed src/train.py {FLAGS}", 4),
        (f"CUDA_VISIBLE_DEVICES=0 deepspeed --num_gpus 8 src/train.py {FLAGS}", 8),
        (f"deepspeed -i a:0,1@b:2,3 src/train.py {FLAGS}", 4),
        (f"{FOUR} accelerate launch src/train.py job.yaml", 4),
        (f"{FOUR} accelerate launch --config_file two.yaml src/train.py job.yaml", 2),
        (f"{FOUR} accelerate launch --config_file two.yaml --num_processes 3 src/train.py job.yaml", 3),
        (f"{FOUR} accelerate launch --config_file alone.yaml src/train.py job.yaml", 1),
        (f"{FOUR} trl sft --model_name_or_path Qwen3-0.6B --num_processes 2", 2),
    ],
)
def test_the_launcher_decides_the_ranks(memplan, line, ranks):
    write_job(memplan, "Qwen3-0.6B")
    memplan.write("two.yaml", "distributed_type: MULTI_GPU\nnum_processes: 2\n")
    memplan.write("alone.yaml", "distributed_type: 'NO'\nnum_processes: 2\n")
    assert memplan.json("check", *H200, "--", line)["devices"] == ranks


def test_accelerate_reads_its_default_config(memplan):
    write_job(memplan, "Qwen3-0.6B")
    config = "distributed_type: DEEPSPEED\nnum_processes: 3\ndeepspeed_config: {zero_stage: 2}\n"
    memplan.write("hf/accelerate/default_config.yaml", config)
    report = memplan.json("check", *H200, "--", "accelerate launch src/train.py job.yaml")
    assert (report["devices"], report["job"]["backend"]) == (3, "deepspeed")
    assert memplan.json("check", *H200, "--", CLI)["devices"] == 1


@pytest.mark.parametrize(
    ("flags", "config"),
    [
        (
            "--use_fsdp --fsdp_version 2 --fsdp-auto-wrap-policy TRANSFORMER_BASED_WRAP --fsdp_offload_params True",
            "FSDP\nfsdp_config: {version: 2, auto_wrap_policy: TRANSFORMER_BASED_WRAP, offload_params: true}",
        ),
        (
            "--config_file other.yaml --fsdp_sharding_strategy SHARD_GRAD_OP",
            "FSDP\nfsdp_config: {fsdp_sharding_strategy: SHARD_GRAD_OP, auto_wrap_policy: TRANSFORMER_BASED_WRAP}",
        ),
        (
            "--config_file other.yaml --use_deepspeed --zero_stage 3 --offload_optimizer_device cpu",
            "DEEPSPEED\ndeepspeed_config: {zero_stage: 3, offload_optimizer_device: cpu}",
        ),
        (
            "--use_deepspeed --deepspeed_config_file ds.json",
            "DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}",
        ),
    ],
)
def test_accelerates_flags_mean_what_the_keys_of_its_config_do(memplan, flags, config):
    def figures(options):
        line = f"accelerate launch --num_processes 4 {options} src/train.py job.yaml"
        report = memplan.json("check", *H200, *TRACED, "--", line)
        return report["job"]["backend"], report["tensors"]

    write_job(memplan, write_model(memplan), finetuning_type="full")
    memplan.write("ds.json", deepspeed(stage=1))
    memplan.write("same.yaml", f"distributed_type: {config}\n")
    other = "{sharding_strategy: FULL_SHARD, auto_wrap_policy: TRANSFORMER_BASED_WRAP}"
    memplan.write("other.yaml", f"distributed_type: FSDP\nfsdp_config: {other}\n")
    assert figures(flags) == figures("--config_file same.yaml") != figures("--config_file other.yaml")


def test_a_flag_that_an_old_accelerate_overrules_is_refused(memplan):
    write_job(memplan, write_model(memplan))
    memplan.write("two.yaml", "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 2}\n")
    line = "accelerate launch --config_file two.yaml --zero_stage 3 src/train.py job.yaml"
    assert "may win over" in memplan.error(
        "check", *H200, "--stack", "transformers=4.46.1,accelerate=1.0.1", "--", line
    )


def test_only_llamafactory_cli_expands_segments(memplan):
    def peak(line):
        write_job(memplan, "Qwen3-0.6B", cutoff_len=4096)
        return memplan.json("check", *A100, "--", line)["peak"]

    fixed = peak(f"{FOUR} OPTIM_TORCH=0 {CLI}")
    for launcher in ("torchrun --nproc_per_node 4", "accelerate launch", "deepspeed --no_local_rank"):
        assert peak(f"{FOUR} {launcher} src/train.py job.yaml") == fixed
    expanded = peak(f"{FOUR} OPTIM_TORCH=0 PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True {CLI}")
    assert peak(f"{FOUR} {CLI}") == expanded != fixed


def test_quotes_comments_and_variables_mean_what_they_do_in_a_shell(memplan):
    line = f"""MORE="--lora_rank 16 --cutoff_len 1_000"; llamafactory-cli train {FLAGS} $MORE --output_dir $OUT \\
        --lora_target='q_proj,'"v_proj" --run_name 'a #1' #--cutoff_len 9000"""
    report = memplan.json("check", *H200, "--", line)
    adapters = 28 * 16 * ((1024 + 2048) + (1024 + 1024))
    assert (report["job"]["max_length"], report["parameters"]["trainable"]) == (1000, adapters)


def test_paths_start_in_the_folder_that_the_command_changes_to(memplan):
    write_model(memplan, "work/model")
    memplan.write("work/runs/job.yaml", "model_name_or_path: model\nstage: sft\n")
    report = memplan.json("check", *H200, "--", "cd work && llamafactory-cli train runs/job.yaml")
    assert report["model"]["source"] == "work/model/config.json"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"llamafactory-cli train {FLAGS} --output_dir x $EXTRA", "$EXTRA"),
        (f"llamafactory-cli train {FLAGS} --report_to none $EXTRA", "$EXTRA"),
        (f"llamafactory-cli train {FLAGS} --cutoff_len 512 1024", "1024"),
        (f"llamafactory-cli train {FLAGS} -cutoff_len 512", "-cutoff_len"),
        (f"llamafactory-cli train {FLAGS} \\ \n --cutoff_len 512", "backslash"),
        (f"llamafactory-cli train {FLAGS}\n --cutoff_len 512", "second command"),
        (f"llamafactory-cli train {FLAGS} --run_name 'x", "quote"),
        (f"llamafactory-cli train {FLAGS} --fp16 ture", "true or false"),
        (f"{CLI} --cutoff_len 512", "cutoff_len=VALUE"),
        (f"{CLI} && {CLI} cutoff_len=512", "second command"),
        (f"source env.sh; {CLI}", "env.sh"),
        (f"mpirun -n 4 {CLI}", "mpirun"),
        ("bash train.sh", "train.sh: no such script"),
        (f"CUDA_VISIBLE_DEVICES=$GPUS {CLI}", "--devices"),
        (f"PYTORCH_CUDA_ALLOC_CONF=$CONF {CLI}", "only your shell"),
        (f"CUDA_VISIBLE_DEVICES=-1 {CLI}", "CUDA_VISIBLE_DEVICES"),
        (f"NNODES=2 {CLI}", "--devices"),
        (f"{FOUR} torchrun --nproc_per_node 8 src/train.py job.yaml", "only 4"),
        (f"{FOUR} python src/train.py job.yaml", "several devices"),
        (f"deepspeed --hostfile hosts src/train.py {FLAGS}", "--devices"),
        ("accelerate launch --use_megatron_lm src/train.py job.yaml", "--use_megatron_lm"),
        ("accelerate launch --use_fsdp --multi_gpu src/train.py job.yaml", "only one of"),
        ("accelerate launch --use_fsdp --fsdp_activation_checkpointing_offload true src/train.py job.yaml", "offload"),
        ("accelerate launch --use_deepspeed --deepspeed_inclusion_filter a:0 src/train.py job.yaml", "inclusion"),
        ("accelerate launch --use_deepspeed --deepspeed_moe_layer_cls_names A src/train.py job.yaml", "leaf"),
        ("accelerate launch --use_fsdp --parallelism_config_tp_size 2 src/train.py job.yaml", "parallelism_config"),
        ("accelerate launch --dynamo_backend inductor src/train.py job.yaml", "torch.compile"),
        ("A=xxxxxxxx; " + "A=$A$A$A$A; " * 30 + CLI, "longer than"),
    ],
)
def test_no_word_is_dropped(memplan, line, cause):
    write_job(memplan, "Qwen3-0.6B")
    assert cause in memplan.error("check", *H200, "--", line)


@pytest.mark.parametrize(
    "line",
    [
        "deepspeed --num_gpus 2 src/train.py job.yaml",
        f"CUDA_VISIBLE_DEVICES=0 {CLI}",
        "python src/train.py job.yaml",
        "FORCE_TORCHRUN=1 llamafactory-cli train job.json",
    ],
)
def test_a_command_that_does_not_start_is_a_crash_that_a_plan_mends(memplan, line):
    write_job(memplan, "Qwen3-0.6B", deepspeed=deepspeed(stage=2))
    memplan.write("job.json", {"model_name_or_path": "Qwen3-0.6B", "stage": "sft", "bf16": True})
    report = memplan.json("check", *H200, *TRACED, "--", line)
    assert (report["verdict"], warning_ids(report)[-1]) == ("crash", "launch_fails")
    assert (
        memplan.json("plan", "--goal", "change", *H200, *TRACED, "--", line)["plans"][0]["report"]["verdict"] == "fits"
    )
