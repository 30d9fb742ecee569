"""A module for each trainer, with `lines(job, scratch)`: the lengths file that its own preprocessing gives."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

STREAMED_ROWS = 100_000
HAS_SOUND = "this dataset has sound, which a lengths file cannot list; use --tokens and --audio-seconds"
Row = Mapping[str, Any]


@dataclasses.dataclass
class Job:
    trainer: str
    command: str
    settings: dict[str, Any]
    environment: dict[str, str]
    folder: str

    def only(self, pattern: str) -> dict[str, Any]:
        """The other settings would look for the accelerator, or load what preprocessing does not need."""
        return {key: value for key, value in self.settings.items() if re.fullmatch(pattern, key)}


def lines_of_splits(train: Any, evaluated: Any, entry_of: Callable[[Any], dict[str, Any]]) -> Iterator[str]:
    """`evaluated` is a dataset, several by name, or None. An entry has `images` if its row has any."""
    parts: list[Iterable[Any]] = [train, *(evaluated.values() if isinstance(evaluated, dict) else [evaluated or []])]
    is_whole, has_pictures = True, False
    for index, rows in enumerate(parts):
        unread = iter(rows) if not hasattr(rows, "__len__") else (rows[i] for i in range(len(rows)))  # type: ignore[index,arg-type]
        for row in itertools.islice(unread, None if hasattr(rows, "__len__") else STREAMED_ROWS):
            entry = entry_of(row) | ({"split": "eval"} if index > 0 else {})
            has_pictures |= bool(entry.pop("images", False))
            yield json.dumps(entry["tokens"] if list(entry) == ["tokens"] else entry) + "\n"
        is_whole &= next(unread, None) is None
    if not has_pictures:
        yield "# all pictures are listed\n"
    if is_whole:
        yield "# all rows are listed\n"


def with_cut(lengths: dict[str, int], cutoff: int | None) -> dict[str, Any]:
    return {**lengths, "cut": True} if cutoff and max(lengths.values()) >= cutoff else dict(lengths)


def dropped_above(cutoff: int) -> str:
    return f"# longer rows were dropped: {cutoff}\n"


class _Prepared(BaseException):
    """No handler of errors in a script may catch it."""


def datasets_given_to_trainer(start: Callable[[], object]) -> tuple[Any, Any]:
    """Runs a script on a model without weights, until it hands its datasets to transformers' Trainer."""
    import torch
    import transformers

    def build(kind: Any, /, path: str, *_: object, **options: Any) -> Any:
        with torch.device("meta"):
            return kind(options.get("config") or transformers.AutoConfig.from_pretrained(path))

    def stop(*_: object, **options: Any) -> None:
        raise _Prepared(options["train_dataset"], options.get("eval_dataset"))

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(transformers.PreTrainedModel, "from_pretrained", classmethod(build)))
        patches.enter_context(mock.patch.object(transformers.PreTrainedModel, "resize_token_embeddings"))
        patches.enter_context(mock.patch.object(transformers.Trainer, "__init__", stop))
        try:
            start()
        except _Prepared as prepared:
            return prepared.args[0], prepared.args[1]
    raise ValueError("the trainer was never given a dataset")
