"""A shell script means what it does to bash, and is never run."""

import os
import subprocess

import pytest

from tests.jobs import H200, message_of, warning_ids, write_job, write_model

TRAIN = "llamafactory-cli train --stage sft --do_train --model_name_or_path model --bf16"
CUT = f"{TRAIN} --cutoff_len"

SETTLED = [
    f'N=96\n{CUT} "${{N}}" 2>&1 | tee "log-$(date +%s)"',
    f"N=${{LENGTH:-48}}; : ${{M:=2}}; E=; {CUT} $N$M${{E:+9}}${{E-7}}",
    f"A=3 B=4; {CUT} $(( (A + $B) * 2 ** 3 - 17 / 5 % 2 + (A > B ? 1 : 100) ))",
    f"n=4; {CUT} $(expr 640 / $n / 2 + `expr 2 \\* 3`)",
    f"N=10; let N*=3; ((N++)); N=$[N + 1]; N+=0; {CUT} $N",
    f'OPTS="--lora_rank 4\n  --cutoff_len 40"; OPTS+=" --output_dir o/$(date \'+%F %T\')"; {TRAIN} $OPTS',
    f'A=(\n --run_name "a b" # it\'s a name\n --cutoff_len 8\n)\nA+=(--cutoff_len 72); {TRAIN} "${{A[@]}}"',
    f"S=(16 32 64); i=1; {CUT} $((${{S[i]}} + ${{#S[@]}} + ${{S[-1]}}))",
    f"P=a/len-24.x.y; F=${{P##*/}}; F=${{F%%.*}}; G=${{F/len-/1}}; {CUT} ${{G//2/3}}${{#F}}",
    f"{CUT} $(basename $(dirname /a/88/c))",
    f"G=0,1,2; {CUT} $(echo $G | tr ',' '\\n' | wc -l)$(echo $G | awk -F, '{{print NF}}')",
    f'IFS=, read -ra G <<< "0,1,2,3,4"; {CUT} ${{#G[@]}}0',
    f'if [ -z "$N" ]; then N=56; elif true; then N=1; else N=2; fi; {CUT} $N',
    f"S=7b; if [[ $S == 1* || ! -n $S ]]; then {CUT} 16; elif [ $S = 7b -a 3 -lt 10 ]; then {CUT} 24; fi",
    f'S=large\ncase "$S" in\n  small|tiny) N=16 ;;\n  l*) N=128 ;;\n  *) exit 1 ;;\nesac\n{CUT} $N',
    f"N=1; for i in 1 2 3 4; do [ $i = 2 ] && continue; N=$((N * 3)); done; {CUT} $N",
    f"N=0; for i in {{1..3}} $(seq 4 5); do ((N += i)); done; for ((j = 0; j < 3; j++)); do ((N *= 2)); done; {CUT} $N",
    f"set -- --n 44 x; while [ $# -gt 0 ]; do case $1 in --n) N=$2; shift 2;; *) shift;; esac; done; {CUT} $N",
    f'N=20; f() {{ local N=$1; M=$N; }}; function g {{ {CUT} $N$M "$@"; }}; f 8; g',
    f"N=32; (N=1); N=2 true; echo x | N=3; {CUT} $N",
    f'CMD="{CUT} \\$N --output_dir $(date +%s)"; N=104; eval "$CMD"',
    f"N=16; export M=8; bash -c '{CUT} ${{N:-4}}$M'",
    f"CMD=$(cat <<EOF\n{CUT} \\\n  120\nEOF\n)\n$CMD",
    f": <<'NOTE'\n{CUT} 1 it's\nNOTE\n# {CUT} 2\n{CUT} 112",
    f'source "$(dirname "$0")/settings.sh"; {CUT} $FROM_FILE',
    f"N=64; if [ -d /nowhere ]; then OUT=a; else OUT=b; fi; {CUT} $N --output_dir $OUT",
    f"until {CUT} 80; do sleep 1; done",
    f"{CUT} 136 || exit 1\nllamafactory-cli export merge.yaml",
]


@pytest.mark.parametrize("script", SETTLED)
def test_a_script_gives_the_trainer_what_bash_gives_it(memplan, script):
    write_model(memplan)
    memplan.write("settings.sh", "FROM_FILE=152\n")
    memplan.write("bin/llamafactory-cli", '#!/bin/sh\nprintf "%s\\n" "$@" >>arguments\n').chmod(0o755)
    memplan.write("train.sh", f"#!/bin/bash\n{script}\n")
    report = memplan.json("check", *H200, "train.sh")
    assert not (memplan.folder / "arguments").exists()

    variables = {"PATH": f"{memplan.folder}/bin:{os.defpath}"}
    subprocess.run(["bash", "train.sh"], cwd=memplan.folder, env=variables, check=True, capture_output=True)
    words = (memplan.folder / "arguments").read_text().splitlines()
    assert report["job"]["max_length"] == int(dict(zip(words, words[1:], strict=False))["--cutoff_len"])


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (f"{CUT} $LENGTH", "train.sh:1: cutoff_len: only your shell could tell what $LENGTH holds"),
        (f"N=$(python count.py)\n{CUT} $((N * 2))", "--env N=VALUE"),
        (f"{CUT} $(cat length.txt)", "$(cat length.txt)"),
        (f"{CUT} $1", "arguments after --"),
        (f"{TRAIN} --lora_target $TARGETS", "$TARGETS"),
        (f"{TRAIN} --overwrite_output_dir $MORE", "$MORE"),
        (f"N=16; [ -f big ] && N=4096; {CUT} $N", "$N"),
        (f"N=16; if grep -q H200 cards; then N=4096; fi; {CUT} $N", "$N"),
        (f"N=16; for f in data/*; do N=$((N + 8)); done; {CUT} $N", "$N"),
        (f"N=16; while read -r line; do [ $line = x ] && break; N=32; done <list; {CUT} $N", "$N"),
        (f"f() {{ N=16; [ -f a ] && return; N=32; }}; f; {CUT} $N", "$N"),
        (f"case $SIZE in 7b) N=16;; *) N=32;; esac; {CUT} $N", "$N"),
        (f"source missing.sh; {CUT} ${{N:-16}}", "$N"),
        (f"{CUT} $((1 / 0))", "$((1 / 0))"),
        (f"NPROC_PER_NODE=$(nvidia-smi -L | wc -l) {TRAIN}", "--devices"),
        (f"[ -f a ] && export PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:64; {TRAIN}", "PYTORCH_CUDA_ALLOC_CONF"),
        (f"{CUT} 16\n{CUT} 32", "train.sh:1 and train.sh:2"),
        (f"if [ -f a ]; then\n{CUT} 16\nelse\n{CUT} 32\nfi", "train.sh:2 and train.sh:4"),
        (f"for n in 16 32; do {CUT} $n; done", "values of --cutoff_len"),
        (f"{TRAIN} \\\n  # --lora_rank 4 \\\n  --cutoff_len 9000", "train.sh:3: `--cutoff_len` starts a second"),
        (f"{TRAIN} \\\r\n  --cutoff_len 9000\r", "Windows line ending"),
        (f"echo 'a\n{TRAIN}", "train.sh:1: a quote"),
        (f"if true; then\n{TRAIN}", "`fi` is missing"),
        ("pip install trl\nls", "no training command"),
        (f"exit 0\n{TRAIN}", "no training command"),
        ("sed -i s/16/9000/ job.yaml\nllamafactory-cli train job.yaml", "the script writes this file"),
        ("python3 -m verl.trainer.main_ppo data.train_batch_size=8", "verl"),
        ("f() { f; }; f", "too deeply"),
        ("echo " + "$(" * 100, "too deeply"),
        ("while true; do N=$((N + 1)); M=$((${M:-0} + 1)); done", "does not end"),
        (TRAIN.encode("utf-16").decode("latin-1"), "UTF-16"),
    ],
)
def test_what_only_running_could_tell_is_refused_by_name(memplan, script, cause):
    write_job(memplan, write_model(memplan))
    memplan.write("train.sh", script + "\n")
    assert cause in memplan.error("check", *H200, "train.sh")


@pytest.mark.parametrize(
    ("script", "arguments"),
    [
        (f"{CUT} $LENGTH", ["train.sh", "--env", "LENGTH=48"]),
        (f"N=$(nvidia-smi -L | wc -l); {CUT} $((N * 6))", ["train.sh", "--env", "N=8"]),
        (f"{CUT} $LENGTH", ["train.sh", "cutoff_len=48"]),
        (f'[ $# -lt 2 ] && exit 1; {CUT} "$2"', ["train.sh", "--", "a b", "48"]),
        (f"{CUT} ${{N:-8}}$1", ["--", "N=4 bash -x train.sh 8"]),
        (f"{CUT} 16\n{CUT} 48", ["train.sh:2"]),
        (f"\ufeff{CUT} 48\r", ["train.sh"]),
    ],
)
def test_the_user_supplies_what_a_script_leaves_open(memplan, script, arguments):
    write_model(memplan)
    memplan.write("train.sh", script + "\n")
    assert memplan.json("check", *H200, *arguments)["job"]["max_length"] == 48


def test_a_batch_script_is_read_past_what_it_sets_up(memplan):
    write_model(memplan)
    memplan.write(
        "job",
        """#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --gres=gpu:h200:4
set -euo pipefail
module load cuda; source ~/.bashrc; eval "$(conda shell.bash hook)"; conda activate lf
cd "$SLURM_SUBMIT_DIR"
export NCCL_DEBUG=WARN MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
python prepare_data.py --out data
srun --label -N 2 torchrun --nnodes $SLURM_NNODES --nproc_per_node $SLURM_GPUS_ON_NODE --rdzv_id $RANDOM \\
  src/train.py --stage sft --do_train --model_name_or_path model --learning_rate $RATE
""",
    )
    report = memplan.json("check", *H200, "job")
    assert report["devices"] == 8
    assert "learning_rate is left out" in message_of(report, "script_assumed")
    assert "unknown_variable" not in warning_ids(report)


def test_runs_that_need_the_same_memory_are_one_job(memplan):
    write_model(memplan)
    memplan.write("train.sh", f"for r in 1e-4 1e-5; do {CUT} 48 --learning_rate $r --output_dir out/$r; done\n")
    assert "the first of them" in message_of(memplan.json("check", *H200, "train.sh"), "script_assumed")


def test_a_config_that_the_script_writes_replaces_the_one_on_disk(memplan):
    write_job(memplan, write_model(memplan), cutoff_len=16)
    config = "model_name_or_path: model\nstage: sft\ndo_train: true\ncutoff_len: $N"
    memplan.write("train.sh", f"N=48\ncat >job.yaml <<EOF\n{config}\nEOF\nllamafactory-cli train job.yaml\n")
    assert memplan.json("check", *H200, "train.sh")["job"]["max_length"] == 48


@pytest.mark.parametrize("folder", ["planned", "my plan"])
@pytest.mark.parametrize("machines", [["--devices", 1], ["--devices", 4, "--nodes", 2]])
@pytest.mark.parametrize("command", [f"{CUT} 48", "trl sft --model_name_or_path model --max_length 48"])
def test_a_plan_of_a_script_has_a_script_that_reads_as_that_plan(memplan, folder, machines, command):
    write_model(memplan)
    memplan.write("train.sh", f"{command} --dataset{'_name' * command.startswith('trl')} data --output_dir out\n")
    planned = memplan.json("plan", *H200, *machines, "train.sh", "--out", folder)["plans"][0]["report"]
    again = memplan.json("check", *H200, f"{folder}/launch.sh")
    assert (again["peak"], again["devices"], again["verdict"]) == (planned["peak"], planned["devices"], "fits")
