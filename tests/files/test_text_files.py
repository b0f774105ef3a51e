"""Compression, encodings, line ends, tables and pipes, and what `prepare` makes of raw text."""

import bz2
import contextlib
import csv
import gzip
import io
import lzma
import os
import random
import threading

import demo_clicks
import pytest
from fairseq.data import Dictionary, indexed_dataset
from hypothesis import given
from hypothesis import strategies as st
from support.commands import words
from xopen import xopen

from fairseq_tpu.cli.main import main
from fairseq_tpu.errors import UsageError
from fairseq_tpu.files import text_files
from fairseq_tpu.files.text_files import all_lines, find, read_lines, split_fields, whole_number


def zstd(content):
    buffer = io.BytesIO()
    with xopen(buffer, "wb", threads=0, format="zst") as file:
        file.write(content)
    return buffer.getvalue()


PACKERS = {".gz": gzip.compress, ".xz": lzma.compress, ".bz2": bz2.compress, ".zst": zstd}
line = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff"))


@given(
    st.lists(line.filter(str.strip)),
    st.sampled_from(["\n", "\r\n", "\r\r\n", "\r"]),
    st.sampled_from([("", "utf-8"), *(("\ufeff", f"utf-{x}") for x in ("8", "16-le", "16-be"))]),
    st.integers(0, 3),
    st.sampled_from([bytes, *PACKERS.values()]),
    st.sampled_from(["text", "text.gz"]),
    st.sampled_from([1, 7, 4096]),
)
def test_ordinary_variants_read_the_same(
    tmp_path_factory, lines, ending, encoding, final_newlines, pack, name, chunk
):
    content = (encoding[0] + ending.join(lines) + ending * final_newlines).encode(encoding[1])
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(pack(content))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_BYTES_AT_ONCE", chunk)
        assert list(read_lines(path, lone_returns=ending == "\r")) == lines


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files_are_found_joined_and_checked(tmp_path, suffix):
    path, packed = tmp_path / f"text{suffix}", PACKERS[suffix](b"one\n" * 999)
    path.write_bytes(packed * 2)
    assert list(read_lines(find(tmp_path / "text"))) == ["one"] * 1998
    for damaged in (packed[:-5], packed[:12] + bytes(40)):
        path.write_bytes(damaged)
        with pytest.raises(UsageError, match=f"text{suffix} is damaged or cut off"):
            list(read_lines(path))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_wide_encodings_that_pass_for_utf_8(tmp_path, encoding):
    (tmp_path / "text").write_bytes("one\r\ntwo\r\n".encode(encoding))
    with pytest.raises(UsageError, match="line 1: this is not UTF-8"):
        list(all_lines(tmp_path / "text"))


@given(st.lists(line, min_size=2), st.sampled_from("\t,;"), st.booleans())
def test_rows_come_back(fields, delimiter, quote_all):
    row = io.StringIO()
    quoting = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    csv.writer(row, delimiter=delimiter, quoting=quoting, lineterminator="").writerow(fields)
    assert split_fields(row.getvalue(), delimiter) == [field.strip() for field in fields]


def test_bare_quotes_and_numbers():
    assert split_fields('a\t"Hello\tb') == ["a", '"Hello', "b"]
    assert {whole_number(x) for x in ("120", "+120", "120.0", "1.2E+02")} == {120}
    assert {whole_number(x) for x in ("", "1.5", "17.000", "1,000", "nan", "1.25e1")} == {None}


@contextlib.contextmanager
def piped(content):
    """What a shell makes of `<(command)`."""
    reading, writing = os.pipe()

    def write():
        with open(writing, "wb") as file:
            file.write(content)

    threading.Thread(target=write, daemon=True).start()
    yield f"/dev/fd/{reading}"
    os.close(reading)


def prepared(out, *job):
    assert main(words("prepare", job, "--out", out)) == 0
    return {path.name: path.read_bytes() for path in out.iterdir()}


def test_pipes_give_what_files_give(text, tmp_path, capsys):
    train, valid = text / "train.en", text / "valid.en"
    job = "monolingual --vocab-size 100 --train"
    expected = prepared(tmp_path / "a", job, train, "--valid", valid, "--test", valid)
    with piped(gzip.compress(train.read_bytes())) as one, piped(valid.read_bytes()) as two:
        assert prepared(tmp_path / "b", job, one, "--valid", two, "--test", two) == expected
    with piped(b"") as empty:
        assert main(words("prepare", job, train, "--valid", empty, "--out", tmp_path / "c")) == 2
    assert f"{empty} has no text" in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


@pytest.mark.family("dlrm")
def test_clicks_come_through_a_pipe(tmp_path):
    demo_clicks.write(tmp_path / "clicks", 20)
    with piped(lzma.compress((tmp_path / "clicks").read_bytes())) as clicks:
        assert prepared(tmp_path / "d", "criteo", clicks) == prepared(
            tmp_path / "e", "criteo", tmp_path / "clicks"
        )


def test_one_program_may_fill_both_sides_in_turn(text, multilingual, tmp_path):
    sides = [tmp_path / "train.en", tmp_path / "train.es"]
    for side in sides:
        os.mkfifo(side)

    def write():
        with sides[1].open("w") as target, sides[0].open("w") as source:
            source.write("one\ntwo\n")
            target.write("uno\ndos\n")

    threading.Thread(target=write, daemon=True).start()
    job = ("translation -s en -t es --train", tmp_path / "train", "--valid", text / "valid")
    prepared(tmp_path / "data", job, "--vocab-from", multilingual)
    assert len(indexed_dataset.make_dataset(str(tmp_path / "data/train.en-es.es"), "mmap")) == 2


@pytest.mark.parametrize(
    ("source", "target", "pairs"),
    [
        ("a\nb\n", "x\n\n", 2),
        ("a\n \n\n", "x\ny\n\n", 2),
        ("a\n\n\n", "x", 1),
        ("a\nb\n", "x\n\n\n", 0),
    ],
)
def test_an_empty_last_sentence_keeps_its_pair(multilingual, tmp_path, source, target, pairs):
    (tmp_path / "t.en").write_text(source)
    (tmp_path / "t.es").write_text(target)
    job = words(
        "prepare translation -s en -t es --train", tmp_path / "t", "--valid", tmp_path / "t"
    )
    status = main(words(job, "--vocab-from", multilingual, "--out", tmp_path / "data"))
    assert status == (0 if pairs else 2)
    for side in ("en", "es") if pairs else ():
        prefix = str(tmp_path / f"data/train.en-es.{side}")
        assert len(indexed_dataset.make_dataset(prefix, "mmap")) == pairs


def test_documents_teach_the_pieces_that_their_sentences_do(text, tmp_path):
    sentences = (text / "train.en").read_text().splitlines()
    (tmp_path / "document").write_text(" ".join(sentences))
    job = ("monolingual --vocab-size 150 --valid", text / "valid.en", "--train")
    short = prepared(tmp_path / "a", job, text / "train.en")
    assert prepared(tmp_path / "b", job, tmp_path / "document")["dict.txt"] == short["dict.txt"]


def test_a_long_line_without_spaces(tmp_path):
    document = "".join(random.Random(0).choices("天地玄黄宇宙", k=70_000))
    path = tmp_path / "document"
    path.write_text(f"title\n{document}\n", encoding="utf-8")
    prepared(tmp_path / "data", "monolingual --vocab-size 50 --train", path, "--valid", path)
    dictionary = Dictionary.load(str(tmp_path / "data/dict.txt"))
    tokens = indexed_dataset.make_dataset(str(tmp_path / "data/train"), "mmap")
    assert len(dictionary) == 50
    assert dictionary.string(tokens[1], "sentencepiece") == document
