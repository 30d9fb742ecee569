"""Axolotl tokenizes as it loads a dataset, and leaves pairs to the trainers of TRL."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from memplan._preprocessing import Job, Row, datasets_given_to_trainer, dropped_above, lines_of_splits, with_cut
from memplan._preprocessing.trl import lengths_of

FOR_DATA = (
    "base_model.*|.*tokenizer.*|processor_type|trust_remote_code|revision_of_model|hf_use_auth_token|.*datasets?|"
    "dataset_(?!prepared_path).*|shuffle_.*|chat_template.*|default_system_message|(special_|eot_|added_)?tokens.*|"
    "(eval_)?sequence_len|min_sample_len|excess_length_strategy|val_set_size|train_on_inputs|seed|rl|reward_model|"
    "num_labels|max_prompt_len|streaming.*|.*sample_packing.*|pretrain_.*|micro_batch_size|max_steps|"
    "remove_unused_columns"
)


def _packed(dataset: Any, config: Any) -> list[Row]:
    """A row for each bin that core/trainers/base.py, _create_multipack_sampler, would fill."""
    from axolotl.utils.samplers import MultipackBatchSampler, get_dataset_lengths

    bins = MultipackBatchSampler(
        range(len(dataset)),
        batch_size=1,
        batch_max_len=config.sequence_len,
        lengths=get_dataset_lengths(dataset),
        bin_size=config.sample_packing_bin_size,
        group_size=config.sample_packing_group_size,
        sequential=bool(config.sample_packing_sequentially),
        drop_last=False,
    )
    return [{"input_ids": range(config.sequence_len)} for _ in bins]


def _tokenized_by_trainer(config: Any, loaded: Any) -> tuple[Any, Any]:
    from axolotl.loaders import load_tokenizer
    from axolotl.utils.trainer import setup_trainer
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    def start() -> None:
        kind = AutoModelForSequenceClassification if config.reward_model else AutoModelForCausalLM
        model = kind.from_pretrained(config.base_model, num_labels=1, trust_remote_code=config.trust_remote_code)
        setup_trainer(config, loaded.train_dataset, loaded.eval_dataset, model, load_tokenizer(config), None, 1)

    return datasets_given_to_trainer(start)


def lines(job: Job, scratch: str) -> Iterator[str]:
    os.environ.update(AXOLOTL_DO_NOT_TRACK="1", AXOLOTL_IS_PREPROCESS="1", ACCELERATE_USE_CPU="1")
    from axolotl.cli.config import load_cfg
    from axolotl.common.datasets import load_datasets, load_preference_datasets
    from axolotl.utils.dict import DictDefault

    own = {"output_dir": scratch, "dataset_prepared_path": scratch, "learning_rate": 1e-4, "bf16": False}
    with mock.patch("axolotl.cli.config.compute_supports_fp8", return_value=False, create=True):  # It needs CUDA.
        config = load_cfg(
            DictDefault({"gradient_accumulation_steps": 1} | job.only(FOR_DATA) | own), is_preprocess=True
        )
    loaded = load_preference_datasets(cfg=config) if config.rl else load_datasets(cfg=config)
    train, evaluated = loaded.train_dataset, loaded.eval_dataset
    if config.rl or config.reward_model:
        train, evaluated = _tokenized_by_trainer(config, loaded)
    elif config.sample_packing and hasattr(train, "__len__"):
        train = _packed(train, config)
        evaluated = _packed(evaluated, config) if evaluated and config.eval_sample_packing else evaluated

    yield from lines_of_splits(train, evaluated, lambda row: with_cut(lengths_of(row), config.sequence_len))
    if config.excess_length_strategy != "truncate":
        yield dropped_above(config.sequence_len)
