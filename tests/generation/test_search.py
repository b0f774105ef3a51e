"""The search's rules against fairseq's generator, on a model that is a table; and its shapes."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from fairseq import search
from fairseq.data import Dictionary
from fairseq.models import BaseFairseqModel
from fairseq.sequence_generator import SequenceGenerator
from hypothesis import given, settings
from hypothesis import strategies as st

from fairseq_tpu.data.batching.search_shapes import STEP_MULTIPLE, SearchShapes
from fairseq_tpu.data.batching.shapes import Limits
from fairseq_tpu.generation import beams as beaming
from fairseq_tpu.generation import rows as looping
from fairseq_tpu.generation.choosing import Blocks, bound_of_nucleus, draw
from fairseq_tpu.generation.rules import Rules

WORDS, PAD, END = 700, 1, 2
TAG = 690
"""An end in the last block of words, as mBART has."""
SAMPLE = {"net_input": {"src_tokens": torch.full((3, 6), 7), "src_lengths": torch.full((3,), 6)}}


class Table(BaseFairseqModel):
    """Its scores depend on the last two words and the step. A few words are likely."""

    def __init__(self, seed):
        super().__init__()
        self.tables = torch.randn(3, WORDS, WORDS, generator=torch.Generator().manual_seed(seed))
        self.tables[0, :, [PAD, END, 3, 130, 300, TAG]] += 5

    def forward(self, tokens):
        last, before = tokens[:, -1], tokens[:, -2:][:, 0]
        logits = self.tables[0, last] + self.tables[1, before] + self.tables[2, tokens.size(1)]
        return logits[:, None], None

    def get_normalized_probs(self, output, log_probs, sample):
        return output[0].log_softmax(dim=-1)


def stock_generator(model, sampling=None, **options):
    words = Dictionary()
    for number in range(WORDS - len(words)):
        words.add_symbol(str(number))
    strategy = sampling and search.Sampling(words, *sampling)
    generator = SequenceGenerator([model], words, search_strategy=strategy, **options)
    if blocker := generator.repeat_ngram_blocker:  # It must not see the padding after the words.
        blocker.register_forward_pre_hook(lambda _, x: (x[0][:, : x[4] + 1], *x[1:]))
    return generator


def our_search(generator, model, sample, prefix=None, rows=2):
    """With fewer rows than sentences, so that those in the rows differ in age."""
    rules = Rules.of(generator)
    sentences, steps = rules.sentences(sample, prefix, None), rules.steps_for(6)
    given = {k: torch.tensor(x) for k, x in beaming.conditions(rules, sentences, steps).items()}
    queue = looping.Encoded(torch.arange(len(sentences), dtype=torch.int32), given, [])

    def decode(state):
        written = zip(state.beams.words.long(), state.beams.age, strict=True)
        logits = [model(words[:, : age + 1])[0][:, 0] for words, age in written]
        return torch.stack(logits) / rules.temperature, []

    state = looping.empty_rows(rules, looping.empty_like(queue, rows), steps, [])
    found, head = {}, 0
    while len(found) < len(sentences):
        orders = torch.tensor([[head], [len(sentences)], [5], [1]], dtype=torch.int32)
        state, report = looping.run(rules, decode, state, queue, looping.Orders(*orders))
        ended, head = report.numbers[: report.ended].tolist(), int(report.head)
        found |= dict(zip(ended, report.finished.numpy(), strict=False))
    return [beaming.hypotheses(rules, found[number]) for number in range(len(sentences))]


OPTIONS = st.fixed_dictionaries(
    {
        "beam_size": st.integers(1, 5),
        "eos": st.sampled_from([END, TAG]),
        "max_len_a": st.sampled_from([0, 0.5]),
        "max_len_b": st.integers(5, 9),
        "min_len": st.integers(0, 5),
        "normalize_scores": st.booleans(),
        "len_penalty": st.sampled_from([0.5, 1, 2]),
        "unk_penalty": st.sampled_from([0, 3, -1]),
        "temperature": st.sampled_from([0.6, 1]),
        "no_repeat_ngram_size": st.sampled_from([0, 2, 3]),
    }
)
PREFIXES = [None, [[9], [400], [695]], [[9, 600, 13], [10, PAD, PAD], [11, END, PAD]]]


@settings(max_examples=120)
@given(st.integers(0, 999), OPTIONS, st.sampled_from(PREFIXES))
def test_every_hypothesis_is_stocks(seed, options, prefix):
    generator = stock_generator(model := Table(seed), **options)
    prefix = prefix and torch.tensor(prefix)
    expected = generator.generate([model], SAMPLE, prefix_tokens=prefix)
    for ours, stock in zip(our_search(generator, model, SAMPLE, prefix), expected, strict=True):
        assert [x["tokens"].tolist() for x in ours] == [x["tokens"].tolist() for x in stock]
        for name in ("score", "positional_scores"):
            torch.testing.assert_close([x[name] for x in ours], [x[name] for x in stock])


@pytest.mark.parametrize("sampling", [(-1, -1), (3, -1), (-1, 0.6), (2, 0.9)])
def test_samples_have_stocks_distribution_and_scores(sampling):
    torch.manual_seed(0)
    generator = stock_generator(model := Table(1), sampling, beam_size=4, max_len_b=2)
    many = {"net_input": {k: x[[0] * 1000] for k, x in SAMPLE["net_input"].items()}}
    sides = our_search(generator, model, many, rows=500), generator.generate([model], many)
    ours, stock = ([(*x["tokens"].tolist(),) for found in side for x in found] for side in sides)
    assert len(ours) == len(stock) == 4000
    counts = Counter(ours), Counter(stock)
    for words in {*ours, *stock}:
        mine, its = (count[words] for count in counts)
        assert abs(mine - its) <= 4 * np.sqrt(mine + its), words
    scores = [
        {(*x["tokens"].tolist(),): x["score"] for found in side for x in found} for side in sides
    ]
    for words in scores[0].keys() & scores[1].keys():
        torch.testing.assert_close(scores[0][words], scores[1][words])


def test_a_sentence_draws_the_same_in_a_longer_cache():
    rules = Rules.of(stock_generator(Table(0), (-1, -1), beam_size=2))
    first, second = rules.sentences(SAMPLE, None, None)[:2]
    short = beaming.conditions(rules, [first, second], 8)["draws"]
    long = beaming.conditions(rules, [replace(second, width=9)], 40)["draws"]
    assert (short[1] == long[0, :8]).all() and (short[0] != short[1]).all()


@given(st.integers(1, 700), st.integers(1, 4), st.integers(1, 12))
def test_the_best_by_blocks_are_the_best(words, beam, count):
    scores = torch.randn(2, beam, words, generator=torch.Generator().manual_seed(words))
    blocks = Blocks(scores)
    torch.testing.assert_close(blocks.log_total(), scores.logsumexp(dim=-1))
    found = blocks.best(count, blocks.tops, lambda values, *unused: values)
    top, parents, chosen = (x[:, : beam * words] for x in found)
    assert top.equal(scores.flatten(1).topk(min(count, beam * words)).values)
    assert top.equal(scores[torch.arange(2)[:, None], parents, chosen])


@given(st.integers(0, 999), st.floats(0.05, 0.99), st.sampled_from([0.5, 3, 10]))
def test_the_nucleus_is_stocks(seed, top_p, spread):
    logits = spread * torch.randn(1, WORDS, generator=torch.Generator().manual_seed(seed))
    scores = logits.log_softmax(dim=-1)
    bound = bound_of_nucleus(scores, top_p)
    probabilities, words = search.Sampling(Dictionary(), -1, top_p)._sample_topp(
        scores[None].clone()
    )
    assert {*words[probabilities > 0].tolist()} == {*(scores >= bound)[0].nonzero()[:, 0].tolist()}


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24])
def test_no_draw_lands_on_a_barred_word(uniform):
    scores = torch.full((1, 400), -torch.inf)
    scores[0, [200, 201]] = -300.0
    assert draw(scores, torch.full((1, 2), uniform), -1, -1)[1].item() in (200, 201)


@given(
    st.lists(st.lists(st.integers(1, 300), min_size=1, max_size=60), min_size=1, max_size=3),
    st.sampled_from([Limits(12000), Limits(max_rows=5), Limits(100, 3)]),
    st.sampled_from([1, 8]),
    st.sampled_from([(0, 200), (1.2, 10), (0, 3)]),
    st.sampled_from([None, 1, 5000]),
)
def test_every_sentence_has_a_shape_in_which_it_can_end(windows, limits, devices, bound, expected):
    def steps_for(width):
        return int(bound[0] * width + bound[1]) + 1

    shapes = SearchShapes(limits, devices, beam=5)
    for lengths in map(np.array, windows):
        widths = np.maximum(lengths, np.roll(lengths, 1))
        first, last = shapes.assign(lengths, widths, steps_for, 1, expected)
        assert sorted(np.concatenate(list(first.values()))) == list(range(len(lengths)))
        for shape, members in first.items():
            assert shape.source >= lengths[members].max() and shape.steps % STEP_MULTIPLE == 0
            assert 1 <= shape.rows <= limits.rows_for(shape.source)
            if shape.steps < steps_for(widths[members].max()):
                assert (
                    last.steps >= steps_for(widths[members].max()) and last.source >= shape.source
                )
