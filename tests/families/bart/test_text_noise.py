"""Our noise against fairseq's DenoisingDataset."""

from argparse import Namespace

import numpy as np
import pytest
import torch
from fairseq.data import DenoisingDataset, Dictionary
from fairseq.tasks.denoising import DenoisingTask
from fairseq.tasks.multilingual_denoising import MultilingualDenoisingTask

from fairseq_tpu.data.batching.shapes import Shape
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.families.bart.denoising import TpuDenoisingTask, TpuMultilingualDenoisingTask
from fairseq_tpu.families.bart.text_noise import Noise
from fairseq_tpu.families.masked_lm.tasks import MaskedSource

REFERENCE = {
    "mask": 0.35,
    "mask_random": 0.0,
    "insert": 0.0,
    "rotate": 0.0,
    "permute": 0.0,
    "permute_sentences": 1.0,
    "mask_length": "span-poisson",
    "poisson_lambda": 3.0,
    "replace_length": 1,
    "bpe": None,
}


def figures(source, clean, mask):
    """Source length, masks, masked share, foreign tokens, order, and span lengths."""
    kept = np.isin(clean, source)
    edges = np.diff(np.concatenate([[0], ~kept, [0]]).astype(int))
    spans = np.flatnonzero(edges < 0) - np.flatnonzero(edges > 0)
    surviving = source[np.isin(source, clean) & (source > 3)]
    return [
        len(source),
        (source == mask).sum(),
        1 - kept.mean(),
        (~np.isin(source, clean) & (source != mask)).sum(),
        (np.diff(surviving) < 0).sum(),
        surviving[0],
        *np.bincount(spans.clip(max=7), minlength=8)[1:],
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "whole_words"),
    [
        ({}, False),
        ({"mask_random": 0.3, "permute_sentences": 0.5}, True),
        ({"replace_length": -1, "mask_random": 0.3}, True),
        ({"replace_length": 0, "rotate": 0.5, "poisson_lambda": 1.5}, False),
        ({"mask_length": "word", "replace_length": -1, "insert": 0.1, "mask_random": 0.2}, True),
        ({"mask_length": "subword"}, False),
    ],
)
def test_noise_has_stocks_distribution(changes, whole_words):
    args = Namespace(**{**REFERENCE, **changes})
    dictionary = Dictionary()
    for word in range(1000):
        dictionary.add_symbol(str(word))
    mask = dictionary.add_symbol("<mask>")
    clean = np.arange(4, 68)
    clean[0], clean[[9, 20, 26, 45, 62, 63]] = dictionary.bos(), dictionary.eos()
    starts = np.arange(len(dictionary)) % 3 != 1 if whole_words else None
    table = None if starts is None else torch.from_numpy(starts).byte()
    stock = DenoisingDataset([None], None, dictionary, mask, table, False, 1, args)
    noise = Noise(
        mask,
        len(dictionary),
        dictionary.eos(),
        *(
            getattr(args, name)
            for name in ("mask", "mask_random", "insert", "rotate", "permute_sentences")
        ),
        args.poisson_lambda if args.mask_length == "span-poisson" else None,
        args.replace_length,
    )
    torch.manual_seed(0)
    random, theirs, ours = np.random.default_rng(0), [], []
    for epoch in range(1500):
        stock.dataset, stock.epoch = [torch.tensor(clean)], epoch
        theirs.append(figures(stock[0]["source"].numpy(), clean, mask))
        ours.append(figures(noise.apply(clean, starts, random), clean, mask))
    theirs, ours = np.array(theirs), np.array(ours)
    error = np.sqrt((theirs.var(axis=0) + ours.var(axis=0)) / len(ours))
    assert (abs(theirs.mean(axis=0) - ours.mean(axis=0)) <= 4 * error).all()
    np.testing.assert_allclose(ours.std(axis=0)[:3], theirs.std(axis=0)[:3], rtol=0.12, atol=1e-9)
    assert (ours[:, 0] > noise.room_for(np.array([len(clean)]))).mean() < 0.002


def dataset_of(kind, data, split, **changes):
    defaults = {
        "data": str(data),
        "seed": 1,
        "langs": "en,es",
        "add_lang_token": True,
        "no_whole_word_mask_langs": "",
        "multilang_sampling_alpha": 0.5,
        "tokens_per_sample": 40,
        "sample_break_mode": "complete",
        "shorten_method": "none",
        "shorten_data_split_list": "",
        "dataset_impl": None,
        "train_subset": "train",
        "valid_subset": "valid",
        "tokenizer": None,
    }
    task = kind.setup_task(Namespace(**{**REFERENCE, **defaults, **changes}))
    task.load_dataset(split)
    return task, task.dataset(split)


@pytest.mark.parametrize("mode", ["none", "complete", "complete_doc", "eos"])
def test_targets_are_stocks(multilingual, monolingual, mode, monkeypatch):
    monkeypatch.setattr("logging.raiseExceptions", False)
    monkeypatch.setattr("fairseq.tasks.multilingual_denoising.logger.disabled", True)
    for ours, stock, data in [
        (TpuDenoisingTask, DenoisingTask, monolingual),
        (TpuMultilingualDenoisingTask, MultilingualDenoisingTask, multilingual),
    ]:
        ours, stock = (
            dataset_of(kind, data, "valid", sample_break_mode=mode)[1] for kind in (ours, stock)
        )
        assert len(ours) == len(stock)
        assert all(torch.equal(ours[i]["target"], stock[i]["target"]) for i in range(len(ours)))


def test_noise_depends_on_seed_epoch_and_index_alone(multilingual):
    def sources(split, epoch, order, seed=1):
        _, data = dataset_of(TpuMultilingualDenoisingTask, multilingual, split, seed=seed)
        data.set_epoch(epoch)
        return {index: data[index]["source"].tolist() for index in order}

    forwards, backwards = range(20), range(19, -1, -1)
    assert sources("train", 2, forwards) == sources("train", 2, backwards)
    assert sources("train", 2, forwards) != sources("train", 3, forwards)
    assert sources("valid", 2, forwards) == sources("valid", 3, backwards)
    assert sources("valid", 2, forwards) != sources("valid", 2, forwards, seed=2)


@pytest.mark.parametrize("tagged", [True, False])
def test_no_bos_and_no_input_eos(multilingual, tagged):
    flags = {"mask": 0.0, "add_lang_token": tagged}
    _, plain = dataset_of(TpuMultilingualDenoisingTask, multilingual, "valid", **flags)
    _, bare = dataset_of(
        TpuMultilingualDenoisingTask, multilingual, "valid", no_bos=True, no_input_eos=True, **flags
    )
    source, target = (plain[3][side].tolist() for side in ("source", "target"))
    assert bare[3]["target"].tolist() == target[1:]
    assert bare[3]["source"].tolist() == source[1:-2] + source[-1:]
    assert bare.size(3) == len(target) - 1
    assert bare.collater([bare[3], bare[4]])["nsentences"] == 2


@pytest.mark.parametrize("span_mean", [0.5, 1, 2, 3.5])
@pytest.mark.parametrize("replace_length", [-1, 0, 1])
def test_noise_hardly_ever_outgrows_its_room(span_mean, replace_length):
    noise = Noise(9, 10, 2, mask=0.35, span_mean=span_mean, replace_length=replace_length)
    random, sizes = np.random.default_rng(0), np.tile([8, 25, 40, 200], 150)
    noised = [len(noise.apply(np.full(size, 5), None, random)) for size in sizes]
    assert (noised > noise.room_for(sizes)).mean() < 0.01


@pytest.mark.parametrize("rows", [None, np.zeros(2, int)])
def test_a_source_that_outgrows_its_room_keeps_its_tag_and_is_counted(multilingual, rows):
    task, data = dataset_of(
        TpuMultilingualDenoisingTask, multilingual, "valid", mask=0.0, insert=1.0
    )
    source = task.batch_source(data, None, False)
    source.lengths((40, 40))
    batch, shape = Batch(np.array([0, 1]), rows), Shape(2, (40, 40) if rows is None else (80, 80))
    sample = source.collate(batch, shape, ())
    assert source.count(sample, batch, shape)["truncated"] == 2
    assert sample["net_input"]["src_tokens"][:, -1].tolist() == [task.dictionary.index("[en]")] * 2
    assert source.pad(sample, batch, shape)[0]["src_tokens"].shape == (2, shape.lengths[0])


def test_masked_places_beyond_the_gather_get_another_micro_step():
    from fairseq.benchmark.dummy_masked_lm import DummyMaskedLMConfig

    from fairseq_tpu.families.synthetic.family import TpuDummyMaskedLMTask

    task = TpuDummyMaskedLMTask(
        DummyMaskedLMConfig(dict_size=99, tokens_per_sample=70, batch_size=2)
    )
    task.load_dataset("train")
    source = MaskedSource(task.dataset("train"), task.dictionary, share=0.05, run=0)
    batch, shape = Batch(np.array([0, 1]), None), Shape(2, (70,))
    sample = source.collate(batch, shape, ())
    micro_steps = source.pad(sample, batch, shape)
    gathered = np.concatenate([micro_step["masked_targets"] for micro_step in micro_steps])
    assert len(micro_steps) == 3
    assert gathered[gathered != 1].tolist() == sample["target"][sample["target"] != 1].tolist()
