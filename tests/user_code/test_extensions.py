"""The constructs of public extensions, against fairseq without the plugin."""

from pathlib import Path

import pytest
from support.commands import PLUGIN, gloo_ranks, refusal, train, xla
from support.comparisons import assert_parity, assert_same_logs_at_each_update, assert_same_run
from support.jobs import ADAM, CTC, DECODER, ENCODER, SMOOTHED, TRANSFORMER, TRANSLATION, WAV2VEC

pytestmark = pytest.mark.slow
OWN = ["--user-dir", Path(__file__).parents[1] / "own_code"]
FEW = "--train-subset valid --valid-subset test --batch-size 8"


def test_a_train_step_with_two_backward_calls_on_longer_batches(pairs):
    job = (pairs, TRANSLATION, FEW, "--task two_backwards --max-epoch 3")
    ours = assert_same_run(job, devices=2, own=OWN, late_graphs=True)
    assert ours.graphs()[1] == 1 and "traced anew" not in ours.output


def test_a_late_teacher_a_branch_the_longest_length_and_a_flag_of_ours(pairs, tmp_path):
    job = (pairs, TRANSLATION, FEW, "--arch taught --parity 0.7 --dropout 0 --num-workers 0")
    job += ("--max-update 4 --batch-size 4",)
    ours = train(job, xla(2), "--save-interval-updates 2 --save-dir", tmp_path, plugin=OWN)
    stock = gloo_ranks(2, tmp_path, job, OWN, "--no-save --validate-interval-updates 2")
    assert_same_logs_at_each_update(ours, stock)
    assert ours.graphs()[1] == 0 and "traced anew" not in ours.output
    middle = ("--no-save --restore-file", tmp_path / "checkpoint_1_2.pt")
    assert train(job, xla(2), middle, plugin=OWN).raw() == ours.raw()[2:]


def test_a_fairseq_model_in_the_criterion_and_an_optimizers_own_step(pairs):
    job = (pairs, TRANSFORMER, FEW, "--criterion with_teacher --optimizer damped --lr 1e-2")
    ours = assert_same_run(job, "--clip-norm 1", devices=2, own=OWN)
    assert "runs on the host" in ours.output


def test_nested_batches_with_strings_from_the_tasks_own_iterator(tmp_path):
    job = (f"--task graphs --arch graph_reader --criterion squares {ADAM} --batch-size 4", OWN)
    job += ("--max-epoch 2 --num-workers 0 --no-save",)
    ours = train(job, xla(2), "--num-workers 1", plugin="")
    assert_same_logs_at_each_update(ours, gloo_ranks(2, tmp_path, job))
    assert "each example is collated once" in ours.output


def test_a_batch_for_each_language_pair(prepare, text):
    data = prepare("pairs", text, "--lang-pairs en-es,en-fr --vocab-size 400")
    job = (data, f"{ENCODER} {DECODER} {SMOOTHED} {ADAM} --lang-pairs en-es,en-fr", FEW)
    job += ("--encoder-normalize-before --decoder-normalize-before",)
    zipped = "--task multilingual_translation --arch multilingual_transformer --share-encoders"
    assert_same_run(job, zipped, devices=2, ours="--num-batch-buckets 1")
    sampled = "--task own_multilingual --arch transformer --encoder-langtok tgt --max-epoch 1"
    assert_same_run(job, sampled, devices=2, own=OWN, ours="--num-batch-buckets 1")


def test_speech_subclasses_with_a_forward_of_their_own(speech, tmp_path):
    brief = "--batch-size 4 --num-batch-buckets 1 --max-update 2 --train-subset valid"
    options = {"devices": 2, "plugin": [PLUGIN, OWN]}
    assert_parity(speech, WAV2VEC, brief, "--arch louder_wav2vec2", **options)
    train(speech, WAV2VEC, brief, "--cpu --disable-validation --save-dir", tmp_path)
    pretrained = ("--arch sharper_ctc --w2v-path", tmp_path / "checkpoint_last.pt")
    assert_parity(speech, CTC, brief, pretrained, **options)
    said = refusal(speech, WAV2VEC, brief, "--arch shallow_wav2vec2", xla(2), plugin=OWN)
    assert "a `layer` of its own" in said and "layer=0" in said
    said = refusal(speech, CTC, brief, pretrained, "--arch unpadded_ctc", xla(2), plugin=OWN)
    assert "a `padding_mask` of its own" in said and "padding_mask=None" in said


def test_a_speech_model_that_draws_its_own_masks(speech):
    job = (speech, f"--task audio_pretraining --arch span_filler --criterion squares {ADAM}")
    job += ("--train-subset valid --batch-size 8 --max-epoch 6 --no-save --disable-validation",)
    ours = train(job, xla(2), plugin=OWN)
    assert ours.graphs()[1] == 0 and "traced anew" not in ours.output
    assert len({size for *_, size in ours.raw()}) > 1, "each update draws its own"
    assert ours.values("train", "loss")[-1] < 0.7 * ours.values("train", "loss")[0]


def test_selections_and_branches_on_the_devices(pairs):
    programs = [
        "if any,thirds,two masks,mean entropy,log,column",
        "asserted,thirds,written back,by length,centred,in place",
        "unless empty,rare,places,by count,across",
        "always,thirds,joined,soft maximum,turned,running",
        "always,real,twice,gathered,norm",
        "always,thirds,where,squares",
        "if counted,rare,index,own word",
        "always,real,index,spread",
    ]
    job = (pairs, TRANSFORMER, ADAM, FEW, "--criterion composed")
    ours = assert_same_run(job, devices=2, own=OWN, env={"PROGRAMS": "\n".join(programs)})
    assert "traced anew" not in ours.output


@pytest.mark.parametrize(
    ("program", "line"),
    [
        ("always,real,index,sum,flipped", "x.flip(0)"),
        ("or else,rare,index,sum", "else 7.0"),
        ("if large,thirds,index,sum", "> 90).any()"),
        ("if few,thirds,index,sum", "sum() < 9"),
    ],
)
def test_what_is_left_is_refused_with_the_users_line(pairs, program, line):
    job = (pairs, TRANSFORMER, ADAM, FEW, "--criterion composed", xla(2))
    said = refusal(job, plugin=OWN, env={"PROGRAMS": program})
    assert "programs.py:" in said and line in said and "site-packages" not in said


def test_a_failed_assertion_stops_the_run_and_is_not_saved(pairs, tmp_path):
    job = (pairs, TRANSFORMER, ADAM, "--criterion asserts --batch-size 16 --disable-validation")
    job += ("--num-batch-buckets 1 --max-epoch 1 --save-dir", tmp_path)
    result = train(job, xla(2), plugin=OWN, fails=True)
    assert "extensions.py:" in result.output and "has failed on the devices" in result.output
    assert "Traceback" not in result.output and not list(tmp_path.glob("*.pt"))
