"""LLaMA-Factory's rows also say where they come from, and list their pictures."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

from memplan._preprocessing import HAS_SOUND, STREAMED_ROWS, Job

SIDES = {"tokens": "", "chosen": "chosen_", "rejected": "rejected_", "kl": "kl_"}
ORIGIN = "memplan_origin"


def _is_kept(example: Mapping[str, Any], stage: str) -> bool:
    """LLaMA-Factory drops the others with a warning (data/processor/*.py, preprocess_dataset)."""
    answers = len(example["_response"])
    return stage == "pt" or len(example["_prompt"]) % 2 == 1 and (answers == 1 if stage == "sft" else answers >= 2)


@contextlib.contextmanager
def _tracking_origins(data: Any, stage: str) -> Iterator[None]:
    """Gives each row its file and number, and carries them through mixing, splitting and tokenizing."""
    from llamafactory.data import loader

    align, preprocess = loader.align_dataset, loader._get_preprocessed_dataset

    def align_and_number(dataset: Any, source: Any, *others: Any, **named: Any) -> Any:
        aligned = align(dataset, source, *others, **named)
        name = (
            os.path.join(data.dataset_dir, source.dataset_name) if source.load_from == "file" else source.dataset_name
        )
        name = " ".join(name.splitlines()) if source.num_samples is None else ""  # those are drawn at random
        return aligned.add_column(ORIGIN, [f"{number} {name}" for number in range(1, len(aligned) + 1)])

    def preprocess_with_origins(dataset: Any, *others: Any, **named: Any) -> Any:
        if dataset is None:
            return None
        rows = preprocess(dataset.remove_columns(ORIGIN), *others, **named)
        examples = dataset if len(rows) == len(dataset) else dataset.filter(lambda example: _is_kept(example, stage))
        return rows.add_column(ORIGIN, list(examples[ORIGIN])) if len(examples) == len(rows) else rows

    with mock.patch.multiple(loader, align_dataset=align_and_number, _get_preprocessed_dataset=preprocess_with_origins):
        yield


def _load(settings: dict[str, Any], scratch: str) -> tuple[dict[str, Any], Any, Any]:
    """The Trainer's own arguments are left out, since they would look for the accelerator and DeepSpeed."""
    from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
    from llamafactory.hparams import DataArguments, ModelArguments
    from llamafactory.model import load_tokenizer
    from transformers import Seq2SeqTrainingArguments

    def build(kind: Any) -> Any:
        return kind(**{f.name: settings[f.name] for f in dataclasses.fields(kind) if f.init and f.name in settings})

    model, data = build(ModelArguments), build(DataArguments)
    stage = settings.get("stage", "sft")
    model.model_max_length = data.cutoff_len
    if data.packing is None:
        data.packing = stage == "pt"
    if data.tokenized_path and not os.path.exists(data.tokenized_path):
        data.tokenized_path = None  # the job would write it
    if not data.dataset and not data.tokenized_path:
        raise ValueError("the config names no dataset")
    training = Seq2SeqTrainingArguments(scratch, seed=settings.get("seed", 42), use_cpu=True, report_to="none")
    training.dataloader_num_workers = max(settings.get("dataloader_num_workers", 1), 1)  # a stream's shards
    tokenizer = load_tokenizer(model)
    template = get_template_and_fix_tokenizer(tokenizer["tokenizer"], data)
    stage = "rm" if stage == "dpo" else stage
    with contextlib.nullcontext() if data.streaming or data.packing else _tracking_origins(data, stage):
        return get_dataset(template, model, data, training, stage, **tokenizer), data, model


def _image_size(image: Any) -> list[int]:
    import PIL.Image

    if isinstance(image, PIL.Image.Image):
        return list(image.size)
    if isinstance(image, Mapping):
        image = image["bytes"] or image["path"]
    with PIL.Image.open(io.BytesIO(image) if isinstance(image, bytes) else image) as opened:
        return list(opened.size)


def _video_size(video: Any, model: Any) -> list[int]:
    if isinstance(video, list):
        return [*_image_size(video[0]), len(video)]
    import av
    from llamafactory.data.mm_plugin import get_mm_plugin

    with av.open(video) as container:
        stream = container.streams.video[0]
        frames = get_mm_plugin("base")._get_video_sample_indices(stream, model.video_fps, model.video_maxlen)
        return [stream.width, stream.height, len(frames)]


def _line(row: Mapping[str, Any], cutoff: int, is_eval: bool, model: Any) -> str:
    entry: dict[str, Any] = {
        key: len(row[f"{side}input_ids"]) for key, side in SIDES.items() if f"{side}input_ids" in row
    }
    if max(entry.values()) >= cutoff:
        entry["cut"] = True
    if row.get("audios") or (row.get("videos") and getattr(model, "use_audio_in_video", False)):
        raise ValueError(HAS_SOUND)
    if row.get("images"):
        entry["images"] = [_image_size(image) for image in row["images"]]
    if row.get("videos"):
        entry["videos"] = [_video_size(video, model) for video in row["videos"]]
    if is_eval:
        entry["split"] = "eval"
    return json.dumps(entry["tokens"] if list(entry) == ["tokens"] else entry) + "\n"


def _origin_comments(origin: tuple[str, int], last: tuple[str, int]) -> Iterator[str]:
    """Rows are taken to follow each other from a file's first, so only a jump needs a comment."""
    name, number = origin
    if name != last[0]:
        yield f"# file: {name}\n"
    if name and number != (last[1] + 1 if name == last[0] else 1):
        yield f"# row: {number}\n"


def lines(job: Job, scratch: str) -> Iterator[str]:
    splits, data, model = _load(job.settings, scratch)
    evaluated = splits.get("eval_dataset") or {}
    parts: list[Iterable[Any]] = [
        splits["train_dataset"],
        *(evaluated.values() if isinstance(evaluated, dict) else [evaluated]),
    ]
    is_whole = True
    origin = ("", 0)
    for index, rows in enumerate(parts):
        unread = iter(rows)
        for row in itertools.islice(unread, STREAMED_ROWS if data.streaming else None):
            number, _, name = row.get(ORIGIN, "0").partition(" ")
            last, origin = origin, (name, int(number))
            yield from _origin_comments(origin, last)
            yield _line(row, data.cutoff_len, index > 0, model)
        is_whole &= next(unread, None) is None
    yield "# all pictures are listed\n"
    if is_whole:
        yield "# all rows are listed\n"
