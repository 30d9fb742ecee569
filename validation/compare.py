"""Runs memplan on a case, and measures its error against a trace or a real run."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from validation.cases import ROOT, Case, accelerate_options, job_arguments, write_job

MEMPLAN = ROOT / os.environ.get("MEMPLAN_BUILD", "build") / "memplan"
TOLERANCE = 0.01
SMALLEST_BASE = 2**28  # smaller figures are dominated by scalars and by the data loader's tensors


class Reading(NamedTuple):
    case: Case
    meter: str
    real: int
    simulated: int


def options_for(case: Case) -> list[str]:
    options = ["--device", case.get("device", "a100-80gb"), "--devices", str(case["devices"])]
    if versions := (case.get("stack") or {}) | case.get("kernels", {}):
        options += ["--stack", ",".join(f"{name}={version}" for name, version in versions.items())]
    if "family" in case:
        options += ["--assume-family", case["family"]]
    if "nodes" in case:
        options += ["--nodes", str(case["nodes"])]
    if case.get("image"):
        options += ["--image-size", str(case["image"])]
    if case.get("audio"):
        options += ["--audio-seconds", str(case["audio"])]
    if "device_gib" in case:
        options += ["--device-memory", str(case["device_gib"])]
    return options + [f"--env={name}={value}" for name, value in case.get("env", {}).items()]


def check(case: Case, lengths: Path | None = None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        config = write_job(case, Path(folder))
        samples = [f"--lengths={lengths}"] if lengths else [f"--tokens={case['tokens']}"] if "tokens" in case else []
        command = [str(MEMPLAN), "check", "--json", *samples, *options_for(case)]
        command += [*accelerate_options(case, Path(folder)), *job_arguments(case, config)]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode not in (0, 1):
        raise RuntimeError(f"{case['id']}: exit status {run.returncode}: {run.stderr.strip()}")
    return dict(json.loads(run.stdout))


def figures(tensors: dict[str, Any]) -> dict[str, int]:
    return dict(tensors["phase_peak_bytes"]) | {
        name: tensors[f"{name}_bytes"] for name in ("resident", "host_resident")
    }


def errors(report: dict[str, Any], traced: dict[str, Any]) -> dict[str, float]:
    """Signed and relative. The tracer reads no checkpoint, so its set-up peak is only a floor."""
    simulated, wanted = figures(report["tensors"]), figures(traced)
    simulated["setup"] = min(simulated["setup"], wanted["setup"])
    found = {name: (simulated[name] - size) / max(size, SMALLEST_BASE) for name, size in wanted.items()}
    return found | {"trainable": float(report["parameters"]["trainable"] != traced["trainable_parameters"])}


def worst_error(case: Case) -> tuple[str, float]:
    return max(errors(check(case), case["traced"]).items(), key=lambda entry: abs(entry[1]))


def real_readings(case: Case) -> list[Reading]:
    """Each figure that a real accelerator gave for the case, beside memplan's."""
    real = case.get("published")
    if not real:
        return []
    peak = check(case)["peak"]
    return [Reading(case, meter, size, peak[meter]) for meter, size in real.items() if meter in peak]
