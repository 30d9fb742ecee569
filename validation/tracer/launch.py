"""Stands in for `accelerate launch`, which hands its config to the job as variables."""

import os
from pathlib import Path


def apply_accelerate_config(path: Path, devices: int) -> None:
    from accelerate.commands import launch
    from accelerate.utils import launch as environments

    words = ["--config_file", str(path), "--num_processes", str(devices), "train.py"]
    arguments = launch._validate_launch_command(launch.launch_command_parser().parse_args(words))[0]
    environments.is_port_in_use = lambda port=None: False  # no rank listens
    if arguments.use_deepspeed:
        arguments.deepspeed_fields_from_accelerate_config = ",".join(
            launch.load_config_from_file(str(path)).deepspeed_config
        )
        os.environ.update(environments.prepare_deepspeed_cmd_env(arguments)[1])
    else:
        os.environ.update(environments.prepare_multi_gpu_env(arguments))
