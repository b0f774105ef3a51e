"""Batches that are made in bulk, against fairseq's data sets and collaters."""

import shutil

import numpy as np
import pytest
import torch
from fairseq import data, options, tasks
from fairseq.data import indexed_dataset
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from support.commands import words
from support.jobs import NOISE

from fairseq_tpu.data.batching.custom_batches import CustomBatching, make_custom_steps
from fairseq_tpu.data.batching.layout import Kind, Layout
from fairseq_tpu.data.batching.packing import packed_shapes
from fairseq_tpu.data.batching.shapes import LengthHistogram, Limits, Shape
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.data.feeding.groups import GroupMaker
from fairseq_tpu.data.feeding.survey import Survey
from fairseq_tpu.data.sources.tokens import TokenSource
from fairseq_tpu.families.bart.denoising import TpuDenoisingTask, TpuMultilingualDenoisingTask
from fairseq_tpu.families.bart.finetuning import TpuTranslationFromPretrainedBARTTask
from fairseq_tpu.family import source_for

_OURS = {
    "denoising": TpuDenoisingTask,
    "multilingual_denoising": TpuMultilingualDenoisingTask,
    "translation_from_pretrained_bart": TpuTranslationFromPretrainedBARTTask,
}


def task_of(folder, flags, epoch=2):
    with pytest.MonkeyPatch.context() as patch:
        for name, kind in _OURS.items():
            patch.setitem(tasks.TASK_REGISTRY, name, kind)
        args = options.parse_args_and_arch(options.get_training_parser(), words(folder, flags))
        task = tasks.setup_task(convert_namespace_to_omegaconf(args).task)
    task.load_dataset("train", combine=True)
    task.dataset("train").set_epoch(epoch)
    return task


def source_of(task):
    return source_for(task, task.dataset("train"), None, True)


def compare(source, packed, multiple=1, most=(256, 256)):
    """For each micro-step, whether it was made in bulk. It must equal the padded stock batches."""
    lengths, limits = source.lengths(most), Limits(400, length_multiple=multiple)
    examples = np.flatnonzero(lengths.max(axis=1) <= most[0])
    histogram = [LengthHistogram.of(lengths[examples])]
    bounds = (np.median(lengths[examples], axis=0).astype(int), lengths[examples].max(axis=0))
    named = dict.fromkeys(map(limits.padded_lengths, bounds))
    shapes = tuple(Shape(limits.rows_for(max(sides)), sides) for sides in named)
    shapes = packed_shapes(histogram, limits) if packed else shapes
    survey = Survey("train", source, lengths, examples, most)
    layout = Layout(Kind.PACKED if packed else Kind.FILLED, shapes, 2, limits)
    ways, pad_in_bulk = [], source.pad_in_bulk

    def noting(*args):
        ways.append(pad_in_bulk(*args))
        return ways[-1]

    source.pad_in_bulk = noting
    for chosen in (examples[:: len(examples) // 90 + 1], examples[-3:]):  # The last leaves filler.
        custom_steps = make_custom_steps(
            chosen, lengths, CustomBatching(shapes, 4, packed=packed), (1,)
        )
        for step in range(len(custom_steps)):
            ours, stock = (
                GroupMaker(2, range(2), keep_samples).group(
                    survey, custom_steps, step, layout, (1, 2)
                )
                for keep_samples in (False, True)
            )
            assert list(map(list, ours.samples)) == list(map(list, stock.samples))
            for found, expected in zip(ours.micro_steps, stock.micro_steps, strict=True):
                assert list(found) == list(expected)
                torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return {way is not None for way in ways}


@pytest.fixture(scope="module")
def parts(pairs, tmp_path_factory):
    """With a second part, one of whose sentences holds <pad> and a run of </s>."""
    folder = shutil.copytree(pairs, tmp_path_factory.mktemp("parts") / "data")
    for side in ("en", "es"):
        builder = indexed_dataset.make_builder(f"{folder}/train1.en-es.{side}.bin", "mmap", 999)
        for tokens in [[9, 8, 7, 2]] * 30 + [[2, 5, 1, 2, 6, 2, 2], [7, 2]]:
            builder.add_item(torch.tensor(tokens))
        builder.finalize(f"{folder}/train1.en-es.{side}.idx")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--upsample-primary 2 --truncate-source --max-source-positions 12",
        "--required-seq-len-multiple 8",
        "--task translation_from_pretrained_bart --langs en,es --prepend-bos",
    ],
)
@pytest.mark.parametrize("left", [(True, False), (False, True)])
def test_pairs(parts, flags, left, packed):
    task = task_of(parts, f"--arch transformer --upsample-primary 1 {flags}")
    pairs = task.dataset("train")
    pairs.left_pad_source, pairs.left_pad_target = left
    assert compare(source_of(task), packed, pairs.pad_to_multiple) == {True}


def test_packing_restarts_positions_whichever_side_was_padded(pairs):
    source = source_of(task_of(pairs, "--arch transformer --upsample-primary 1"))
    tokens = torch.tensor([[1, 1, 5], [6, 7, 1], [8, 9, 4]])
    sample = {"net_input": {"src_tokens": tokens, "prev_output_tokens": tokens}, "target": tokens}
    batch = Batch(np.arange(3), np.array([0, 0, 1]))
    (arrays,) = source.pad(sample, batch, Shape(3, (4, 4)))
    assert arrays["src_tokens"].tolist() == [[5, 6, 7, 1], [8, 9, 4, 1], [1, 1, 1, 1]]
    assert arrays["source_segments"].tolist() == [[1, 2, 2, 0], [3, 3, 3, 0], [0, 0, 0, 0]]
    assert arrays["source_positions"].tolist() == [[1, 1, 2, 0], [1, 2, 3, 0], [0, 0, 0, 0]]


MASKED_LM = "--task masked_lm --criterion masked_lm --arch roberta_base --tokens-per-sample 48"


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("flags", "whole_words"),
    [
        ("--sample-break-mode none", False),
        ("--sample-break-mode eos --freq-weighted-replacement --mask-prob 0.4", True),
        ("--sample-break-mode complete --random-token-prob 0 --mask-multiple-length 3", False),
        ("--leave-unmasked-prob 0 --mask-multiple-length 2 --mask-stdev 1.5", True),
        ("--leave-unmasked-prob 0 --random-token-prob 0 --seed 7", False),
        ("--shorten-method truncate --tokens-per-sample 12 --sample-break-mode none", False),
    ],
)
def test_masked_lm_makes_stocks_draws(monolingual, monkeypatch, flags, whole_words, packed):
    table = (torch.arange(999) % 3 != 1).byte()
    monkeypatch.setattr("fairseq.tasks.masked_lm.get_whole_word_mask", lambda *args: table)
    monkeypatch.setattr("fairseq.tasks.masked_lm.MaskedLMTask.args", None, raising=False)
    monkeypatch.setattr("fairseq_tpu.families.masked_lm.tasks.TpuMaskedLMTask.args", None)
    task = task_of(monolingual, f"{MASKED_LM} {flags} {'--mask-whole-words' * whole_words}")
    assert compare(source_of(task), packed) == {True}


def test_masks_follow_the_epoch_at_once(monolingual):
    source = source_of(task_of(monolingual, MASKED_LM))  # That has fetched example 0.
    source.dataset.set_epoch(3)
    assert compare(source, packed=False) == {True}


def test_more_masks_than_the_gather_holds_take_the_stock_path(monolingual):
    source = source_of(task_of(monolingual, MASKED_LM))
    source._share, source._run = 0.05, 0
    assert False in compare(source, packed=False)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("folder", "flags"),
    [
        ("multilingual", "--task multilingual_denoising --langs en,es --add-lang-token --no-bos"),
        ("monolingual", "--task denoising --insert 0.5 --mask-random 1 --no-input-eos"),
    ],
)
def test_denoising(request, folder, flags, packed):
    flags += f" --arch mbart_base {NOISE} --tokens-per-sample 40 --sample-break-mode complete"
    source = source_of(task_of(request.getfixturevalue(folder), flags))
    assert compare(source, packed, most=(40, 40)) == {True}


class Reversed(data.PrependTokenDataset):
    def __getitem__(self, index):
        item = super().__getitem__(index)
        return item.flip(0) if index % 50 == 49 else item


class OwnSource(TokenSource):
    pass


def test_code_that_we_do_not_know_takes_the_stock_path(pairs, monolingual, monkeypatch):
    task = task_of(pairs, "--arch transformer")
    dataset = task.dataset("train")
    assert compare(OwnSource(dataset, task.tgt_dict), False) == {False}

    with monkeypatch.context() as patch:
        patch.setattr(dataset, "tgt", Reversed(dataset.tgt, 0))
        patch.setattr(dataset, "tgt_sizes", dataset.tgt.sizes)
        assert compare(source_of(task), False) == {False}

    stock = type(dataset).__getitem__

    def changed(self, index):
        return {**stock(self, index), "source": stock(self, index)["source"].clamp(max=9)}

    monkeypatch.setattr(type(dataset), "__getitem__", changed)
    assert compare(source_of(task), False) == {False}
    cropped = task_of(monolingual, f"{MASKED_LM} --shorten-method random_crop")
    assert compare(source_of(cropped), False) == {False}
