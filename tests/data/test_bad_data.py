"""Files as people save them, and files that are wrong."""

import gzip
import os
import shutil

import numpy as np
import pytest
import soundfile
from fairseq.data import Dictionary, LanguagePairDataset, indexed_dataset
from fairseq.data.text_compressor import TextCompressionLevel, TextCompressor
from support.commands import refusal, train, words, xla
from support.jobs import MBART, ONE_SHAPE, TRANSLATION, WAV2VEC

from fairseq_tpu.cli.main import main
from fairseq_tpu.compat import data_checks
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.clips import Clips
from fairseq_tpu.files.text_files import read_lines


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"one\ntwo\rthree\n", "train.es, line 2: a carriage return stands alone"),
        (b"one\n\ncaf\xe9\n", "train.es, line 3: this is not UTF-8"),
        (b"one\n", "train.en has 600 lines and"),
        (b"\n", "train.es has no text"),
        (gzip.compress(b"one\n" * 999)[:-9], "damaged or cut off"),
    ],
    ids=["return", "latin-1", "short", "empty", "gzip"],
)
def test_bad_raw_text_is_named_and_leaves_nothing(text, tmp_path, capsys, content, message):
    shutil.copy(text / "train.en", tmp_path)
    (tmp_path / "train.es").write_bytes(content)
    job = words(
        "prepare translation -s en -t es --train", tmp_path / "train", "--valid", text / "valid"
    )
    assert main([*job, "--out", str(tmp_path / "data")]) == 2
    assert message in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["train.en", "train.es"]


def test_prepare_overwrites_nothing(text, pairs, capsys):
    assert (
        main(
            words(
                "prepare monolingual --train",
                text / "train.en",
                "--valid",
                text / "valid.en",
                "--out",
                pairs,
            )
        )
        == 2
    )
    assert "exists and is not empty" in capsys.readouterr().err


def test_prepared_text_decodes_to_the_original(text, pairs):
    dictionary = Dictionary.load(str(pairs / "dict.es.txt"))
    tokens = indexed_dataset.make_dataset(str(pairs / "valid.en-es.es"), "mmap")
    decoded = [dictionary.string(tokens[n], "sentencepiece") for n in range(len(tokens))]
    assert decoded == (text / "valid.es").read_text().splitlines()


def load_dictionary(path, content):
    path.write_bytes(content)
    dictionary = Dictionary()
    data_checks.checking_dictionary(Dictionary.add_from_file)(dictionary, str(path))
    return dictionary.symbols[4:]


def test_dictionaries(tmp_path):
    path = tmp_path / "dict.txt"
    assert load_dictionary(path, b"\xef\xbb\xbfa 2\r\n \r\nb 1 \r\n\r\n") == ["a", "b"]
    assert load_dictionary(path, b"a 2\na 1 #fairseq:overwrite") == ["a", "a"]
    for content, message in [
        (b"a 2\nb 1\na 1\n", "line 3: 'a' is already on line 1"),
        (b"a 2\nb\t1\n", "line 2: .* replace the tab with a space"),
        (b"<unk> 2\n", "line 1: '<unk>' is already among"),
    ]:
        with pytest.raises(UsageError, match=f"dict.txt, {message}"):
            load_dictionary(path, content)


def test_binarised_files(own_pairs):
    load = data_checks.checking_tokens(indexed_dataset.make_dataset)
    prefix = str(own_pairs / "train.en-es.en")
    with pytest.raises(
        UsageError, match=r"en\.bin, example \d+ \(line \d+ of its text\): token \d+ is beyond"
    ):
        load(prefix, "mmap", dictionary=range(50))
    sides = load(prefix, "mmap"), load(str(own_pairs / "valid.en-es.es"), "mmap")
    with pytest.raises(
        UsageError,
        match=r"train\.en-es\.en\.bin has 600 examples and .*valid\.en-es\.es\.bin has 40",
    ):
        data_checks.checking_pairs(LanguagePairDataset.__init__)(
            None, sides[0], None, None, sides[1]
        )
    prefix = str(own_pairs / "train.en-es.es")
    os.truncate(f"{prefix}.bin", 1)
    with pytest.raises(UsageError, match=r"es\.bin is cut off in example 0"):
        load(prefix, "mmap")
    os.truncate(f"{prefix}.idx", 99)
    with pytest.raises(UsageError, match=r"es\.idx is cut off"):
        load(prefix, "mmap")
    indexed_dataset.make_builder(f"{prefix}.bin", "mmap", 99).finalize(f"{prefix}.idx")
    with pytest.raises(UsageError, match="this split has no examples"):
        load(prefix, "mmap")


@pytest.mark.slow
def test_training_stops_before_it_compiles(own_pairs, multilingual):
    for language in ("en", "es"):
        path = own_pairs / f"dict.{language}.txt"
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:99]))
    assert "beyond the dictionary's 103 entries" in refusal(
        own_pairs, TRANSLATION, ONE_SHAPE, xla(1)
    )
    assert f"no folder {multilingual}/de" in refusal(
        multilingual, MBART, ONE_SHAPE, "--langs en,de", xla(1)
    )


@pytest.fixture
def audio(tmp_path):
    folder = tmp_path / "my audio"
    folder.mkdir()
    noise = np.random.default_rng(0).normal(0, 0.1, (4000, 2))
    for name, samples in {
        "a b.wav": noise,
        "c.flac": noise[:3000, 0],
        "tiny.wav": noise[:100, 0],
    }.items():
        soundfile.write(folder / name, samples, 16000)
    return folder


def clips_of(folder, *entries):
    manifest = folder / "train.tsv"
    manifest.write_bytes("\r\n".join([str(folder), *entries, "", ""]).encode("utf-8-sig"))
    return Clips(manifest, TextCompressor(TextCompressionLevel.none), sample_rate=16000)


def test_stereo_spaces_crlf_and_a_bom(audio):
    clips = clips_of(audio, "a b.wav\t4000", "c.flac\t3000")
    assert [clips[n]["source"].shape for n in range(2)] == [(4000,), (3000,)]
    (audio / "train.ltr").write_bytes(b"\xef\xbb\xbfA |\r\nB |\r\n\r\n")
    assert clips.labels(audio / "train.ltr") == [b"A |", b"B |"]
    (audio / "train.ltr").write_text("A |\n")
    with pytest.raises(
        UsageError, match=r"train\.ltr has 1 lines, but .*train\.tsv lists 2 clips, so its line 3"
    ):
        clips.labels(audio / "train.ltr")
    (audio / "c.flac").unlink()
    with pytest.raises(UsageError, match=r"c\.flac \(.*line 3\) does not exist"):
        clips[1]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("gone.wav\t9", r"gone\.wav \(.*train\.tsv, line 3\) does not exist"),
        ("c.flac\t3000\t7", "line 3: there are 3 columns, and fairseq takes two"),
        ("c.flac\t3000\tOK", "line 3: there are 3 columns, and fairseq takes two"),
        ("c.flac\t3.000", "line 3: .* is not a path, a tab"),
        ("gone.zip:0:9\t9", r"line 3\) does not exist"),
        ("slow.wav\t900", r"line 3\) is sampled at 8000 Hz"),
        ("train.tsv\t9", r"line 3\) cannot be read"),
        ("c.flac 3000", "line 3: 'c.flac 3000' is not a path, a tab"),
    ],
)
def test_bad_manifest_lines(audio, entry, message):
    soundfile.write(audio / "slow.wav", np.zeros(900), 8000)
    with pytest.raises(UsageError, match=message):
        clips_of(audio, "a b.wav\t4000", entry)


@pytest.mark.slow
@pytest.mark.family("wav2vec2")
def test_a_clip_too_short_for_the_extractor_is_a_counted_skip(audio):
    clips_of(audio, "a b.wav\t4000", "tiny.wav\t100", "c.flac\t3000")
    result = train(audio, WAV2VEC, ONE_SHAPE, "--cpu --max-epoch 1 --valid-subset train --no-save")
    assert (
        f"skipping 1 clips that are too short for the feature extractor, such as {audio}/tiny.wav"
        in result.output
    )
    assert result.values("train_inner", "bsz").tolist() == [2]


@pytest.mark.family("wav2vec2")
def test_prepare_audio(audio, tmp_path, capsys):
    (tmp_path / "said.tsv").write_text(
        "file\ttext\na b.wav\t4000\tIt's café-time.\nc\tOK\ntiny.wav\tno\n"
    )
    job = words("prepare audio", audio, "--transcripts", tmp_path / "said.tsv", "--out")
    assert main([*job, str(tmp_path / "data")]) == 0
    assert "skipping 1 clips that are too short, such as tiny.wav" in capsys.readouterr().out
    written = {
        kind: {
            line
            for split in ("train", "valid")
            for line in read_lines(tmp_path / f"data/{split}.{kind}")
        }
        for kind in ("tsv", "ltr")
    }
    assert written["tsv"] == {str(audio), "a b.wav\t4000", "c.flac\t3000"}
    assert written["ltr"] == {"I T ' S | C A F É | T I M E |", "O K |"}
    assert (tmp_path / "data/dict.ltr.txt").read_text().startswith("| 4\n")

    (tmp_path / "said.tsv").write_text("c.flac\tOK\tspeaker\n")
    assert main([*job, str(tmp_path / "more")]) == 2
    assert "line 1: there are 2 columns that could be the text" in capsys.readouterr().err
    (tmp_path / "said.tsv").write_text("c.flac\tOK\nd.flac\tno\n")
    assert main([*job, str(tmp_path / "more")]) == 2
    assert "said.tsv, line 2: 'd.flac' is no clip" in capsys.readouterr().err
