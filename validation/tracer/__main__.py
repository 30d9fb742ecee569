"""Runs a real trainer's steps as rank 0 of N on a hollow device, and logs every tensor."""

import argparse
import importlib
import json
import os
import shlex
from pathlib import Path

from validation.tracer import hollow_cuda  # isort: skip

import yaml

from validation.cases import asks_for_flash_attention
from validation.events import read_events, summarize
from validation.launch_script import FIRST_NODE
from validation.tracer import interface, kernels

CARDS_OF_NODE = 8


def launched_words(script: Path, devices: int) -> list[str]:
    """Takes the script through the real launchers, which leave the variables that a rank would get."""
    from validation.tracer import launchers

    started = launchers.start(f"sh {shlex.quote(str(script))}", CARDS_OF_NODE, FIRST_NODE)
    if started.ranks != devices:
        raise ValueError(f"{script.name} starts {started.ranks} ranks for {devices} devices")
    return started.words


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m validation.tracer", description=__doc__)
    parser.add_argument("config", type=Path, help="the trainer's YAML; the model is a folder with a config.json")
    interface.add_options(parser)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument(
        "--lengths", type=int, nargs="+", help="sample lengths, repeated in order (default: cutoff_len)"
    )
    parser.add_argument(
        "--image", type=int, default=0, metavar="PIXELS", help="side of one square image in each sample"
    )
    parser.add_argument("--steps", type=int, default=3, help="of the optimizer, for LLaMA-Factory")
    parser.add_argument("--accelerate", type=Path, help="the config of `accelerate launch`")
    parser.add_argument("--script", type=Path, help="a plan's launch.sh, which starts the job")
    parser.add_argument("--trace", type=Path, required=True, help="gets every allocation and free, as TSV")
    parser.add_argument("--out", type=Path, required=True, help="gets the peaks, as JSON")
    options = parser.parse_args()

    args = yaml.safe_load(options.config.read_text())
    kernels.skip_kernels(asks_for_flash_attention(args))
    runner = interface.runner_of(options)
    from validation.tracer import chat, launch, training

    is_llamafactory = options.runner == "training"
    if options.accelerate:
        launch.apply_accelerate_config(options.accelerate, options.devices)
    if options.script:
        if is_llamafactory:
            training.make_llamafactory_importable()
            importlib.import_module("llamafactory.train.tuner")
        args = runner.read_arguments(launched_words(options.script, options.devices))
    lengths = options.lengths or [args.get("cutoff_len", 2048)]
    trainable = 0
    if not is_llamafactory:
        trainable = runner.train(options.command, args, options.devices, max(lengths), hollow_cuda.mark)
    elif "infer_backend" in args:
        chat.answer(args, lengths[0], hollow_cuda.mark)
    else:
        trainable = training.train(args, options.devices, lengths, options.image, hollow_cuda.mark, options.steps)
    hollow_cuda.write_log(options.trace)
    summary = summarize(read_events(options.trace.read_text()))
    options.out.write_text(json.dumps(summary | {"trainable_parameters": trainable}))
    os._exit(0)  # the libraries' destructors expect a real device


main()
