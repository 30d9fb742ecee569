"""What the functions take and return. The pages in docs/ say what each field means."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, Union

Path = Union[str, "os.PathLike[str]"]
Config = Union[Path, Mapping[str, Any]]


class SetUp(TypedDict, total=False):
    overrides: Mapping[str, Any]
    trainer: str
    nodes: int
    device_memory: float
    host_memory: float
    network: float
    margin: float
    assume_family: str
    env: Mapping[str, str]
    stack: str | Mapping[str, str]


class JobSettings(SetUp, total=False):
    command: str | Sequence[str]
    tokens: int
    lengths: Path
    accelerate: Path
    image_size: int
    images: int
    video_frames: int
    audio_seconds: int


class JobOptions(JobSettings, total=False):
    html: Path


class Holder(TypedDict):
    name: str
    bytes: int
    why: str


class PeakSizes(TypedDict):
    allocated_bytes: int
    reserved_bytes: int
    device_bytes: int
    phase: str
    role_bytes: dict[str, int]


class Peak(PeakSizes):
    holders: list[Holder]


class Tensors(TypedDict):
    phase_peak_bytes: dict[str, int]
    resident_bytes: int
    host_resident_bytes: int


class Host(TypedDict):
    peak_bytes: int
    phase: str
    before_first_step_bytes: int
    nvme_bytes: int
    capacity_bytes: int
    capacity_is_assumed: bool


class Rank(TypedDict):
    rank: int
    peak: Peak | PeakSizes  # only the rank that binds has holders
    resident_bytes: int
    binds: bool
    stage: int


class Job(TypedDict):
    trainer: str
    objective: str
    tuning: str
    max_length: int
    micro_batch: int
    backend: str
    assumed: list[str]


class Run(TypedDict):
    lengths: str
    rank: int
    first_step: int
    steps: int
    batches: int
    fails_at_step: int | None
    reserved_bytes: list[int]
    allocated_bytes: list[int]


class Report(TypedDict):
    schema: int
    job: Job
    verdict: Literal["fits", "tight", "crash", "oom", "host_oom"]
    model: dict[str, str]
    device: str
    devices: int
    stack: dict[str, str]
    parameters: dict[str, int]
    tensors: Tensors
    peak: Peak
    capacity_bytes: int
    margin_bytes: int
    host: Host
    max_tokens: int
    oom: dict[str, Any] | None
    ranks: list[Rank]
    tokens_per_second: float | None
    speed: dict[str, Any] | None
    warnings: list[dict[str, str]]
    dataset: dict[str, Any] | None
    run: Run | None


class Plan(TypedDict):
    changes: dict[str, Any]
    env: dict[str, str]
    changes_learning: list[str]
    packages: list[str]
    effects: list[dict[str, Any]]
    report: Report


class Planning(TypedDict):
    schema: int
    job: Job
    plans: list[Plan]
    nearest: Report | None
    fewest_devices: int | None
    if_allowed: list[dict[str, Any]]
    cutoffs: list[dict[str, Any]]


class Method(TypedDict):
    tuning: Literal["full", "lora", "qlora"]
    max_tokens: int
    plan: Plan | None
    starter: dict[str, Any] | None
    obstacle: str | None
    fewest_devices: int | None


class Exploration(TypedDict):
    schema: int
    job: Job
    methods: list[Method]
    suggested: Literal["full", "lora", "qlora"] | None


class Option(TypedDict):
    device: str
    devices: int | None
    headroom_bytes: int | None
    global_batch: int
    hours: float | None
    hours_range: list[float] | None
    cost: float | None
    cost_range: list[float] | None
    obstacle: str | None
    plan: Plan | None


class Comparison(TypedDict):
    schema: int
    job: Job
    options: list[Option]
    recommended: int | None
    warnings: list[dict[str, str]]


class _Proof(TypedDict, total=False):
    tensor: str
    tokens: int


class Fix(TypedDict):
    config: list[str]
    deepspeed_file: list[str]
    accelerate_file: list[str]
    fsdp_file: list[str]
    shell: list[str]


class Diagnosis(_Proof):
    schema: int
    job: Job | None
    cause: str
    confidence: Literal["none", "possible", "likely", "certain"]
    evidence: list[str]
    advice: list[str]
    steps_done: int | None
    changes: dict[str, Any]
    fix: Fix
    versions: dict[str, str]
