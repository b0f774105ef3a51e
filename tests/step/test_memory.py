"""The fused loss, recomputation and sharded weights change no result."""

import math
import re

import pytest
import torch
from fairseq.criterions.label_smoothed_cross_entropy import label_smoothed_nll_loss
from support.commands import reference, train, xla
from support.comparisons import assert_same_tensors, assert_same_updates, load
from support.jobs import ONE_SHAPE, TRANSLATION
from support.sharding import dump_graphs, matmul_flops, parse_graph, read_graphs

from fairseq_tpu.criterions import token_loss
from fairseq_tpu.modules.static_model import Settings, StaticModel
from fairseq_tpu.modules.transformer import Projection

slow = pytest.mark.slow


@pytest.mark.parametrize("gathered", [19, 20])
@pytest.mark.parametrize("at_once", [10**6, 150, 1])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_the_loss_in_pieces_is_stocks(monkeypatch, gathered, at_once, smoothing):
    monkeypatch.setattr(token_loss, "MOST_WORDS_TO_GATHER", gathered)
    monkeypatch.setattr(token_loss, "LOGITS_AT_ONCE", at_once)
    torch.manual_seed(0)
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((3, 7, 5), (20, 5), (20,))]
    target = torch.randint(0, 20, (3, 7))
    target[1, 3:] = 1
    model = StaticModel(torch.nn.Identity(), Settings())
    ours = token_loss.token_loss(Projection(*tensors), target, target != 1, smoothing, model)
    log_probs = torch.nn.functional.linear(*tensors).log_softmax(dim=-1)
    stock, nll = label_smoothed_nll_loss(log_probs, target, smoothing, ignore_index=1)
    torch.testing.assert_close((ours.loss, ours.nll.sum()), (stock, nll))
    torch.testing.assert_close(
        *(torch.autograd.grad(3 * loss, tensors) for loss in (ours.loss, stock))
    )


@pytest.mark.parametrize("at_once", [10**6, 150])
def test_the_loss_adds_a_running_sum_to_its_gradient_once(monkeypatch, at_once):
    monkeypatch.setattr(token_loss, "LOGITS_AT_ONCE", at_once)
    torch.manual_seed(0)
    features, weight = torch.randn(21, 5), torch.randn(20, 5, requires_grad=True)
    target, earlier = torch.randint(0, 20, (21,)), torch.randn(20, 5)
    model = StaticModel(torch.nn.Identity(), Settings())
    model.inputs["running_sums"] = sums = token_loss.RunningSums({id(weight): earlier})
    ours = token_loss.token_loss(Projection(features, weight), target, target != 1, 0.1, model)
    log_probs = (features @ weight.t()).log_softmax(dim=-1)
    stock, _ = label_smoothed_nll_loss(log_probs, target, 0.1, ignore_index=1)
    (total,), (alone,) = (torch.autograd.grad(loss, weight) for loss in (ours.loss, stock))
    torch.testing.assert_close(total, earlier + alone)
    assert not sums.offered


@slow
def test_recomputed_layers_keep_their_dropout(pairs, tmp_path):
    job = (
        pairs,
        TRANSLATION,
        ONE_SHAPE,
        "--checkpoint-activations --max-update 5 --no-save --disable-validation",
    )
    assert_same_updates(train(*job, "--parity", xla(2)), train(*job, "--parity", reference(2)))
    for name, flags in {"recomputed": job, "plain": job[:3]}.items():
        dump_graphs(tmp_path / name, *flags, "--dropout 0.3", xla(2))
    recomputed, plain = (
        read_graphs(tmp_path / name, "before")[0] for name in ("recomputed", "plain")
    )
    assert [i.operation for i in recomputed].count("opt-barrier") == 2
    assert matmul_flops([recomputed]) > 1.05 * matmul_flops([plain])

    # With the same masks in both runs, a small step of SGD lowers the loss as its gradient
    # predicts.
    lm = (
        "--task dummy_lm --arch transformer_lm --decoder-layers 2 --decoder-embed-dim 16 "
        "--decoder-ffn-embed-dim 16"
    )
    lm += " --dict-size 40 --tokens-per-sample 16 --batch-size 2 --optimizer sgd --dropout 0.5"
    lm += " --checkpoint-activations --disable-validation --max-update 1 --lr 1e-3"
    first = train(lm, xla(1), "--save-dir", tmp_path / "lm")
    again = train(lm, xla(1), "--no-save --finetune-from-model", tmp_path / "lm/checkpoint_last.pt")
    predicted = 1e-3 * first.values("train_inner", "gnorm")[0] ** 2 * first.raw()[0][2]
    assert first.losses()[0] - again.losses()[0] == pytest.approx(predicted, rel=0.03)


@pytest.fixture(scope="module")
def unsharded(pairs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unsharded")
    job = (pairs, TRANSLATION, ONE_SHAPE, "--parity --update-freq 2 --clip-norm 0.5 --max-update 8")
    return job, train(*job, reference(8), "--save-dir", folder), load(folder)


@slow
@pytest.mark.parametrize(("flag", "share"), [("", 0.45), ("--ddp-backend fully_sharded", 1 / 6)])
def test_sharded_state(unsharded, tmp_path, flag, share):
    job, stock, expected = unsharded
    ours = train(*job, flag, xla(8), "--save-dir", tmp_path)
    assert_same_updates(ours, stock)
    assert ours.graphs() == (3, 0)
    saved = load(tmp_path)
    assert_same_tensors(saved["model"], expected["model"])
    moments = [
        {n: s["exp_avg"] for n, s in c["last_optimizer_state"]["state"].items()}
        for c in (saved, expected)
    ]
    assert_same_tensors(*moments, tolerance=1e-3)

    dump_graphs(tmp_path / "graphs", *job, flag, xla(8))
    results = read_graphs(tmp_path / "graphs", "after")[1][-1]
    assert results.operation == "tuple"
    weights = sum(moment.numel() for moment in moments[0].values())
    assert sum(map(math.prod, results.shapes)) <= share * 3 * weights


@slow
@pytest.mark.parametrize("flags", [xla(1), f"{xla(2)} --bf16 --update-freq 2"])
def test_every_optimizer_output_overwrites_its_own_input(pairs, tmp_path, flags):
    dump_graphs(tmp_path, pairs, TRANSLATION, ONE_SHAPE, flags)
    compiled = max(tmp_path.glob("*after_optimizations.txt")).read_text()
    aliases = re.findall(r"\{(\d+)\}: \((\d+), \{\}", compiled.partition("\n")[0])
    assert len(aliases) >= 3 * 5 and all(output == source for output, source in aliases)
    fresh = parse_graph(compiled[compiled.index("\nENTRY") :])[-1].shapes[len(aliases) :]
    assert len(fresh) == 3, "the metric sums, the norm and the rate"
