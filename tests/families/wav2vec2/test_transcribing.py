"""`transcribe`: windows, word times, scores and n-gram models."""

import gzip
import re
from collections import Counter
from importlib.util import find_spec

import demo_audio
import numpy as np
import pytest
import soundfile
import torch
from fairseq.data import Dictionary
from fairseq.data.data_utils import post_process
from hypothesis import given
from hypothesis import strategies as st
from support import hub
from support.commands import shell, words
from support.hub import command
from support.jobs import WAVEFORM

from fairseq_tpu.cli.main import main
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.decoding import GreedyDecoder, LanguageModel, NgramDecoder
from fairseq_tpu.families.speech.ngrams import arpa_lines
from fairseq_tpu.families.speech.references import ErrorRates
from fairseq_tpu.families.speech.transcripts import read_transcripts

CTC = "--task audio_finetuning --labels ltr --criterion ctc --arch wav2vec_ctc"
needs_decoder = pytest.mark.skipif(
    not find_spec("ctc_beam_decoder"), reason="it needs `make install EXTRAS=dev,ngram`"
)
ON_HOST = "transcribe --generate-on-host"


@pytest.fixture(scope="module")
def model(clips, tmp_path_factory):
    """Without attention, a frame depends only on the audio nearby, so windows change nothing."""
    folder = tmp_path_factory.mktemp("ctc")
    encoder = "--task audio_pretraining --arch wav2vec2 --extractor-mode layer_norm"
    hub.untrained(folder / "encoder.pt", clips, WAVEFORM, encoder)
    hub.untrained(folder / "model.pt", clips, CTC, "--w2v-path", folder / "encoder.pt")
    state = torch.load(folder / "model.pt", weights_only=False)
    for name, weight in state["model"].items():
        if "self_attn.out_proj" in name:
            weight.zero_()
    state["model"]["w2v_encoder.proj.bias"][1:4] = -9
    state["model"]["w2v_encoder.proj.bias"][4] += 0.3  # More, and so shorter, words.
    torch.save(state, folder / "model.pt")
    return folder / "model.pt"


def long_recording(path, repeats):
    sound = demo_audio.say(" ".join(demo_audio.WORDS * repeats), np.random.default_rng(0))
    soundfile.write(path, sound, 16000)
    return path


def stock_text(model, path):
    stock, task = hub.stock_model(model)
    sound = torch.from_numpy(soundfile.read(path, dtype="float32")[0])
    best = stock(source=sound[None], padding_mask=None)["encoder_out"][:, 0].argmax(dim=-1)
    spelt = task.target_dictionary.string(best.unique_consecutive())
    return " ".join(post_process(spelt, "letter").split())


def test_windows_join_up_to_fairseqs_transcript_of_the_whole(model, tmp_path, capsys):
    path = long_recording(tmp_path / "long.flac", 6)
    expected = stock_text(model, path)
    assert len(expected.split()) > 9
    assert command(capsys, ON_HOST, model, path, "--window 3") == f"{path}\t{expected}\n"
    whole, cut = (
        command(capsys, ON_HOST, model, path, "--word-times --window", n) for n in (30, 3)
    )
    rows = [line.split("\t") for line in cut.splitlines()]
    assert cut == whole and [row[3] for row in rows] == expected.split()
    times = [float(time) for row in rows for time in row[1:3]]
    assert times == sorted(times) and 0.8 < times[-1] / soundfile.info(path).duration <= 1


@pytest.mark.slow
def test_long_recordings_take_one_graph_on_the_devices(model, tmp_path):
    paths = [long_recording(tmp_path / f"{n}.flac", n) for n in (4, 21)]
    flags = ("--distributed-world-size 2 --window 8 --compile-cache", tmp_path / "graphs")
    output = shell("fairseq-tpu transcribe", model, paths, flags).output
    assert output.splitlines()[-2:] == [f"{path}\t{stock_text(model, path)}" for path in paths]
    assert len(list((tmp_path / "graphs").rglob("*.graph"))) == 1


def test_a_bad_file_does_not_end_the_list(model, tmp_path, capsys):
    good = long_recording(tmp_path / "good.flac", 6)
    (tmp_path / "cut.flac").write_bytes(good.read_bytes()[:-9000])
    (tmp_path / "empty.mp3").touch()
    soundfile.write(tmp_path / "short.wav", np.zeros((30, 2)), 44100)
    assert main(words(ON_HOST, model, tmp_path, "--window 3")) == 2
    said = capsys.readouterr()
    assert said.out == f"{good}\t{stock_text(model, good)}\n{tmp_path}/short.wav\t\n"
    assert re.search(r"(?s)cut.flac is damaged.*empty.mp3 cannot.*2 of 4 recordings", said.err)


def test_error_rates():
    rates = ErrorRates()
    rates.add(["A", "CAT"], ["A", "FAT", "CAT"])
    rates.add(["DOG", "NO"], ["DIG"])
    assert (
        str(rates) == "WER 75.00% (3 of 4 words), CER 66.67% (8 of 12 characters), in 2 recordings"
    )


def test_a_manifest_and_transcripts_as_written_give_one_score(model, clips, tmp_path, capsys):
    *lines, score = command(capsys, ON_HOST, model, clips / "valid.tsv").splitlines()
    expected, paths = ErrorRates(), []
    for line, said in zip(lines, (clips / "valid.wrd").read_text().splitlines(), strict=True):
        paths.append(line.split("\t")[0])
        expected.add(line.split("\t")[1].split(), said.split())
    assert score == str(expected)

    rows = (clips.parent / "transcripts.tsv").read_text().lower().splitlines()
    (tmp_path / "said").write_text("path\ttext\n" + "".join(f"{x}, [noise]!\n" for x in rows))
    job = (ON_HOST, model, paths, "--references", tmp_path / "said")
    assert command(capsys, job).splitlines()[-1] == score
    (tmp_path / "said").write_text("other.wav\tCAT\n")
    assert "has no text for any of these recordings" in command(capsys, job, fails=True)
    assert "no effect without --lm" in command(capsys, job, "--beam 5", fails=True)


@pytest.mark.parametrize("suffix", [".wav", ""])
def test_a_reference_for_a_namesake_in_another_folder_is_not_taken(tmp_path, suffix):
    (tmp_path / "audio/speaker").mkdir(parents=True)
    for name in ("audio/1.wav", "audio/speaker/1.wav"):
        (tmp_path / name).touch()
    (said := tmp_path / "said").write_text(f"1{suffix}\tOTHER\nspeaker/1{suffix}\tRIGHT\n")
    found = read_transcripts(said, tmp_path / "audio/speaker", ["1.wav"], partial=True)
    assert found == {"1.wav": "RIGHT"}


def dictionary(symbols):
    letters = Dictionary()
    for symbol in symbols:
        letters.add_symbol(symbol)
    return letters


STYLES = {
    "letter": "| a b",
    "sentencepiece": "▁a b ▁ ▁cd",
    "@@ ": "a@@ b c@@ de",
    "none": "a ai sh",
    "silence": "a ai <SIL>",
}


@given(st.sampled_from(list(STYLES)), st.lists(st.integers(0, 6), max_size=30), st.integers(0, 30))
def test_greedy_words_are_fairseqs(style, best, cut):
    letters = dictionary(STYLES[style].split())
    scores = np.eye(len(letters))[best]
    spelt = letters.string(torch.tensor(best, dtype=torch.long).unique_consecutive())
    found = GreedyDecoder(letters, style)([scores[:cut], scores[cut:]])
    assert [word.text for word in found] == post_process(spelt, style).split()


@given(
    st.lists(st.lists(st.sampled_from("abcde"), min_size=1, max_size=6), min_size=1, max_size=30),
    st.integers(2, 4),
)
def test_each_context_of_an_ngram_model_has_probabilities_that_sum_to_one(sentences, order):
    lines = arpa_lines(map(" ".join, sentences), order)
    rows = [line.split("\t") for line in lines if "\t" in line]
    model = {tuple(row[1].split()): (float(row[0]), float([*row, 0][2])) for row in rows}

    def score(gram):
        if gram in model:
            return model[gram][0]
        return model.get(gram[:-1], (0, 0))[1] + score(gram[1:])

    vocabulary = [gram for gram in model if len(gram) == 1]
    for context in [(), *(gram for gram in model if len(gram) < order)]:
        assert sum(10 ** score(context + word) for word in vocabulary) == pytest.approx(1, abs=1e-4)


def test_a_word_after_many_others_outranks_one_that_is_as_frequent_after_one():
    text = ["san francisco"] * 4 + [f"{word} town" for word in ("old", "new", "my", "big")]
    rows = (line.split("\t") for line in arpa_lines(text, 2) if "\t" in line)
    scores = Counter({row[1]: float(row[0]) for row in rows})
    assert scores["town"] > scores["francisco"] + 0.2


def scores_of(letters, frames):
    """`frames` has the likely symbols of each, the likeliest first. A dot is the blank."""
    scores = np.full((len(frames), len(letters)), -20, np.float32)
    for row, symbols in zip(scores, frames, strict=True):
        for rank, symbol in enumerate(symbols.split("/")):
            row[0 if symbol == "." else letters.index(symbol)] = -0.5 * rank
    return scores


def language_model(folder, capsys, text):
    (folder / "text").write_text(text)
    command(capsys, "prepare ngrams", folder / "text", "--out", folder / "lm")
    return LanguageModel(folder / "lm/lm.arpa", 0.5, 1.5, 100)


@needs_decoder
def test_context_decides_a_doubtful_letter_and_new_words_survive(tmp_path, capsys):
    letters = dictionary("|ACDGNOT")
    ngrams = language_model(tmp_path, capsys, "A cat, no cot!\n" * 9)
    frames = ". D O G | A | C O/A O/A T . | . N O | C A/O T ."
    scores = scores_of(letters, frames.split())
    greedy = list(GreedyDecoder(letters, "letter")([scores]))
    assert [word.text for word in greedy] == ["DOG", "A", "COT", "NO", "CAT"]
    assert greedy[2][1:] == (7, 11)
    search = NgramDecoder(letters, "letter", ngrams)
    expected = [
        x._replace(text=y) for x, y in zip(greedy, ["DOG", "A", "CAT", "NO", "COT"], strict=True)
    ]
    assert list(search([scores])) == expected
    for cut in range(1, len(scores)):
        assert [x[1:] for x in search(np.split(scores, [cut]))] == [x[1:] for x in expected]
    assert list(search([])) == list(search([scores[:1]])) == []


@needs_decoder
def test_pieces_with_a_compressed_model(tmp_path, capsys):
    letters = dictionary(["▁A", "▁C", "AT", "OT"])
    path = language_model(tmp_path, capsys, "a cat\n" * 9).path
    (tmp_path / "lm.gz").write_bytes(gzip.compress(path.read_bytes()))
    search = NgramDecoder(letters, "sentencepiece", LanguageModel(tmp_path / "lm.gz", 0.5, 1.5, 9))
    assert [x.text for x in search([scores_of(letters, ["▁A", "▁C", "OT/AT"])])] == ["A", "CAT"]


@needs_decoder
def test_language_models_that_would_do_harm(tmp_path, capsys):
    ngrams, capitals = language_model(tmp_path, capsys, "a cat\n"), dictionary("|ACT")
    with pytest.raises(UsageError, match="cannot spell 2 of the 2 words"):
        NgramDecoder(dictionary("|act"), "letter", ngrams)
    with pytest.raises(UsageError, match="needs letters with a word boundary"):
        NgramDecoder(dictionary(["A", "C@@", "AT"]), "@@ ", ngrams)
    ngrams.path.write_text(ngrams.path.read_text().partition("\\3-grams")[0])
    with pytest.raises(UsageError, match="cannot be loaded"):
        NgramDecoder(capitals, "letter", ngrams)
    ngrams.path.write_text("A CAT\n")
    with pytest.raises(UsageError, match="is no n-gram model"):
        NgramDecoder(capitals, "letter", ngrams)


@needs_decoder
def test_the_flags_of_the_search_reach_it(model, clips, tmp_path, capsys):
    command(capsys, "prepare ngrams", clips / "train.wrd", "--vocab-from", clips, "--out", tmp_path)
    job = (ON_HOST, model, clips.parent / "audio/0000.flac", "--lm", tmp_path / "lm.arpa")
    few, many = (command(capsys, job, "--beam 5 --word-score", n).split() for n in (-30, 30))
    assert len(few) < len(many)
