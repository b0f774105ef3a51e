"""`fairseq-tpu prepare classification`."""

import csv

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import hub
from support.hub import command

from fairseq_tpu.preparing.table import Table

_FIELDS = st.text('ab ,;"é\n', max_size=8).map(lambda text: "x" + text.replace("\n", "x\nx"))


def write(path, rows, **options):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **options).writerows(rows)
    return path


def prepare(capsys, folder, train, valid, flags="--vocab-size 40", **options):
    splits = [
        (f"--{name}", write(folder / name, rows))
        for name, rows in (("train", train), ("valid", valid))
    ]
    return command(
        capsys, "prepare classification", splits, flags, "--out", folder / "out", **options
    )


@given(st.lists(st.lists(_FIELDS, min_size=2, max_size=2), max_size=5), st.sampled_from(",;"))
def test_a_table_reads_as_it_was_written(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "table.csv"
    table = Table.open(write(path, [["text", "label"], *rows], delimiter=delimiter), True)
    assert table.names == ["text", "label"] and [fields for _, fields in table.rows()] == rows


def test_columns_go_by_their_names_and_labels_keep_theirs(tmp_path, capsys):
    rows = [("a cat", "the dog", "+1"), ("a bird", "one fish", "1.0"), ("we", "you", "1")]
    train = [("premise", "hypothesis", "label"), *rows]
    said = prepare(capsys, tmp_path, train, [row[1:] + row[:1] for row in train])
    for field in ("input0", "input1", "label"):
        ours, its = (hub.binarized(tmp_path / "out" / field / x) for x in ("train", "valid"))
        assert ours == its
    assert "+1 (1 examples)" in said and ": 1 (2 examples)" in said


@pytest.mark.parametrize("twin", ["Caf\xe9", "caf\xe9.", "cafe\u0301", "\uff43af\xe9"])
def test_labels_that_look_alike_are_named(tmp_path, capsys, twin):
    train = [("text", "label"), ("a cat", "caf\xe9"), ("a dog", "bar"), ("a bird", twin)]
    said = prepare(capsys, tmp_path, train, train)
    assert said.count("two classes") == 1 and f"line 4: {twin!a} and 'caf" in said


@pytest.mark.parametrize(
    ("valid", "message"),
    [
        ([("text", "label"), ("a", "maybe")], "valid, line 2"),
        ([("text", "label"), ("a", "yes", "b")], "line 2 has 3 columns"),
        ([("text", "label"), (" ", "yes")], "has no text; see --text"),
        ([("words", "label"), ("a", "yes")], "has no column 'text'"),
    ],
)
def test_what_is_wrong_is_named_and_leaves_no_folder(tmp_path, capsys, valid, message):
    train = [("text", "label"), ("a cat", "yes"), ("a dog", "no")]
    assert message in prepare(capsys, tmp_path, train, valid, fails=True)
    assert not list(tmp_path.glob("*out*"))


def test_an_imported_tokenizer_gets_every_space(text, tmp_path, capsys):
    tokenizer = hub.byte_pairs(text)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes |= {"vocab_size": len(tokenizer), "layer_norm_eps": 1e-5}
    hub.save_random(tmp_path / "hub", transformers.RobertaForMaskedLM.__name__, tokenizer, **sizes)
    command(capsys, "import", tmp_path / "hub", "--out", tmp_path / "in")
    texts = ["the dog.  a cat ", "two\nlines", "no\N{NO-BREAK SPACE}break"]
    rows = [("text", "label"), *zip(texts, "010", strict=True)]
    prepare(capsys, tmp_path, rows, rows, ("--vocab-from", tmp_path / "in"))
    expected = [ids[1:] for ids in tokenizer(texts).input_ids]
    assert hub.binarized(tmp_path / "out/input0/valid") == expected
