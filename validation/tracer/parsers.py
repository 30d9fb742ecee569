"""Puts a written plan through the trainer's, transformers' and DeepSpeed's own parsers."""

import argparse
import os
from pathlib import Path

from validation.tracer import hollow_cuda  # noqa: F401  # isort: skip

from validation.tracer import interface, kernels


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m validation.tracer.parsers", description=__doc__)
    parser.add_argument("plan", type=Path, help="the folder that `memplan plan --out` wrote")
    parser.add_argument("devices", type=int)
    interface.add_options(parser)
    options = parser.parse_args()

    kernels.skip_kernels(uses_flash_attention=False)
    import transformers
    from deepspeed.runtime.config import DeepSpeedConfig

    from validation.tracer import ranks

    ranks.join_job_of(options.devices)
    path, training_args = interface.runner_of(options).parse_plan(
        options.command, options.plan / "launch.sh", options.devices
    )
    if training_args.deepspeed:
        model = type("Model", (), {"config": transformers.AutoConfig.from_pretrained(path)})
        resolved = training_args.hf_deepspeed_config
        resolved.trainer_config_finalize(training_args, model, 100)  # fills in `auto`, and stops at a mismatch
        DeepSpeedConfig(resolved.config)
    os._exit(0)


main()
