"""`fairseq-tpu prepare classification`."""

import csv
import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import hub
from support.hub import command

from fairseq_tpu.errors import UsageError
from fairseq_tpu.preparing.classification import read_splits
from fairseq_tpu.preparing.columns import Columns
from fairseq_tpu.preparing.inputs import Input
from fairseq_tpu.preparing.labels import write_classes, write_scores
from fairseq_tpu.preparing.table import open_table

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


def read(folder, *contents, text="", label="", header=True, regression=False):
    paths = {name: folder / name for name in ("train", "test")[: len(contents)]}
    for path, content in zip(paths.values(), contents, strict=True):
        path.write_text(content, encoding="utf-8")
    return read_splits(
        paths, Columns(text.split(), label.split(), header, regression, False), folder
    )


def examples(split):
    labels = [[labels[0] for _, labels in split.labels]] if split.labels else []
    return list(zip(*(text.lines() for text in split.texts), *labels, strict=True))


def rows_of(path):
    table = open_table(Input(path, path, True), True, {"text", "label"})
    assert table.names == ["text", "label"]
    return [fields for _, fields in table.rows()]


@given(
    st.lists(st.lists(_FIELDS, min_size=2, max_size=2), max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_table_reads_as_it_was_written(tmp_path_factory, rows, delimiter, quoting):
    path, rows = tmp_path_factory.getbasetemp() / "table", [[x + "x" for x in row] for row in rows]
    write(path, [["text", "label"], *rows], delimiter=delimiter, quoting=quoting)
    assert rows_of(path) == rows


@given(st.lists(st.text('a ,"', max_size=6).map(str.strip), max_size=5))
def test_quotation_marks_that_no_csv_writer_made_are_text(tmp_path_factory, texts):
    path, texts = tmp_path_factory.getbasetemp() / "table", [*texts, 'say "a"']
    path.write_text("text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert rows_of(path) == [[text, "1"] for text in texts]


@pytest.mark.parametrize(
    ("written", "texts"),
    [
        (['"It is ours."', "a cat"], None),
        (['"It is ours."', '"We stay," he said.'], None),
        (['"Yes, we stay."', "no, we go"], None),
        (['"Yes', 'no"'], None),
        (['"Yes, we stay."', "a cat"], ["Yes, we stay.", "a cat"]),
        (['"""It is ours."""', '"two\nlines"'], ['"It is ours."', "two\nlines"]),
    ],
)
def test_quotation_marks_in_a_tsv(tmp_path, written, texts):
    (tmp_path / "table").write_text("text\tlabel\n" + "".join(f"{x}\t1\n" for x in written))
    assert rows_of(tmp_path / "table") == [[text, "1"] for text in texts or written]


ROWS = [("a cat", "1"), ("a dog", "0"), ("one bird", "1"), ("two fish", "0")]


def table(header, row, end=""):
    lines = (
        row.format(text=text, label=label, word=["bad", "good"][int(label)], n=n, odd="ab"[n < 2])
        for n, (text, label) in enumerate(ROWS)
    )
    return "\n".join([header, *lines, end])


@pytest.mark.parametrize(
    "content",
    [
        table("text,label,label_text", "{text},{label},{word}"),
        table("review,label,sentiment", "{text},{label},{word}"),
        table("text,label,stars", "{text},{label},{label}.{n}"),
        table(",Tweet ID,text,label,annotator_1", "{n},{odd},{text},{label},{odd}"),
        table("day,Label ,body,split", "2024-01-0{n},{label},{text},train"),
        table('"Reviews, March",\n\ntext,label', "{text},{label}"),
        table("Reviews, March\n# by us\ntext;label", "{text};{label}"),
        table("Reviews, March\nreview,label", "{text},{label}"),
        table("sep=;\ntext;label", "{text};{label}", "text;label"),
        table("text,label", "{text},{label}", "Total,2"),
        table("id,text,label", "{n},{text},{label}", "Sum:,,2"),
        table("", '{{"label": {label}, "text": "{text}", "label_text": "{word}", "v": [{n}]}}'),
    ],
)
def test_the_text_and_nothing_else(tmp_path, content):
    assert examples(read(tmp_path, content)["train"]) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table("review,why,label", "{text},is {text},{label}"), r"1 \(review\), 2 \(why\).*--text"),
        (table("aspect,text,label", "{odd},{text},{label}"), r"1 \(aspect\), 2 \(text\).*--text"),
        (table("sentence2,label", "{text},{label}"), "not plain.*--text"),
        (table("label,sentiment", "{label},{word}"), "not plain.*--text"),
        (table("text,label,gold_label", "{text},{label},{label}"), "name it with --label"),
        (table("text,label,text", "{text},{label},{text}"), "2 columns 'text'"),
        (table("text,label", "{text},{label}", "Average,0.5"), "line 6: .* a summary"),
        (table("text,label", "{text},{label}", "a cow,1\nYhteensä,3"), "line 7: .* a summary"),
        (table("text\tlabel", '"{text}"\t{label}'), "they may belong to the text"),
        (table("text\tlabel", "{text}\t{label}", "half a row"), "line 6 has 1 columns"),
        ('{"text": "a", "label": 0}\n{"text": null, "label": 1}', "line 2: 'text' is missing"),
        ('[\n{"text": "a", "label": 0}\n]', "line 1: .* is not a JSON object"),
    ],
)
def test_a_table_that_is_not_plain_is_asked_about(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, content)


def test_numbered_columns(tmp_path):
    content = table("", "{text};{label},5")
    with pytest.raises(UsageError, match="add --no-header"):
        read(tmp_path, content, text="1", label="2")
    splits = read(tmp_path, content, "a cow", label="2", header=False)
    assert examples(splits["train"]) == [(text, f"{label},5") for text, label in ROWS]
    assert examples(splits["test"]) == [("a cow",)]


_NLI = "index|promptID|pairID|genre|sentence1_binary_parse|sentence2_parse|sentence1|sentence2"
_STS = "index|genre|filename|year|old_index|source1|source2|sentence1|sentence2"
# In each, the rows of the training split, those of the test split, and fairseq's columns.
GLUE = {
    "CoLA": ("gj04|1||A\ngj04|0|*|B", "index|sentence\n0|E", "4", "2"),
    "SST-2": ("sentence|label\nA |1\nB |0", "index|sentence\n0|E", "1", "2"),
    "MRPC": (
        "\ufeffQuality|#1 ID|#2 ID|#1 String|#2 String\n1|7|8|A|C\n0|5|6|B|D",
        "index|#1 ID|#2 ID|#1 String|#2 String\n0|1|2|E|F",
        *("4 5", "1"),
    ),
    "QQP": (
        'id|qid1|qid2|question1|question2|is_duplicate\n0|1|2|A|C|1\n1|3|4|"G\n"|H|0\n2|5|6|B|D|0',
        "id|question1|question2\n0|E|F",
        *("4 5", "6"),
    ),
    "QNLI": (
        "index|question|sentence|label\n0|A|C|1\n1|B|D|0",
        "index|question|sentence\n0|E|F",
        *("2 3", "4"),
    ),
    "MNLI": (
        f"{_NLI}|label1|gold_label\n0|1|1n|slate|( a )|(S c)|A|C|0|1\n1|2|2e|travel|( b )|(S d)|B|D"
        "|1|0|0|0|1|0\n2|3|3e|travel|( g )|(S h)|G|H|1|-",
        f"{_NLI}\n0|1|1|slate|( e )|(S f)|E|F",
        *("7 8", "10"),
    ),
    "STS-B": (
        f"{_STS}|score\n0|news|MSRvid|2012|1|none|none|A|C|1\n1|forum|images|2014|4|a|b|B|D|0",
        f"{_STS}\n0|news|MSRvid|2012|1|none|none|E|F",
        *("8 9", "10"),
    ),
}


@pytest.mark.parametrize("numbered", [False, True])
@pytest.mark.parametrize("task", GLUE)
def test_glue_as_fairseqs_script_reads_it(tmp_path, task, numbered):
    *contents, text, label = (part.replace("|", "\t") for part in GLUE[task])
    flags = {"text": text, "label": label, "header": task != "CoLA"} if numbered else {}
    splits = read(tmp_path, *contents, regression=task == "STS-B", **flags)
    found = ["".join(row) for split in splits.values() for row in examples(split)]
    assert found == (["AC1", "BD0", "EF"] if " " in text else ["A1", "B0", "E"])


def test_snli_from_the_hub_loses_its_pairs_without_a_label(tmp_path):
    rows = [{"hypothesis": "b", "premise": "a", "label": label} for label in (0, -1, 1, 2)]
    found = examples(read(tmp_path, "\n".join(map(json.dumps, rows)))["train"])
    assert found == [("a", "b", label) for label in "012"]


def labelled(folder, labels, delimiter=";"):
    rows = "".join(f"word {n}{delimiter}{label}\n" for n, label in enumerate(labels.split("|")))
    return read(folder, f"text{delimiter}label\n{rows}")


@pytest.mark.parametrize(
    ("labels", "delimiter", "scores"),
    [
        ("0,5|1,250|\N{MINUS SIGN}3", ";", [0.5, 1.25, -3]),
        ("3.800|5.000|1E+01", "\t", [3.8, 5, 10]),
        ("1,250|3", ";", "could be a fraction"),
        ("1.250|3", ";", "could be a fraction"),
        ("1.250|0,5", "\t", "could be a fraction"),
        ("1.234,5|3", ";", "is not a number"),
    ],
)
def test_scores(tmp_path, labels, delimiter, scores):
    if isinstance(scores, str):
        with pytest.raises(UsageError, match=f"line 2: .* {scores}"):
            write_scores(labelled(tmp_path, labels, delimiter), tmp_path)
    else:
        write_scores(labelled(tmp_path, labels, delimiter), tmp_path)
        assert list(map(float, (tmp_path / "train.label").read_text().split())) == scores


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        *((f"caf\xe9|bar|{x}", "two classes") for x in ("Caf\xe9", "caf\xe9.", "\uff43af\xe9")),
        ("1|0|+1", "two classes"),
        ("1|0|0,5", "add --regression"),
        ("1|0|NaN", "a missing label"),
        ("yes|no|#N/A", "a missing label"),
        ("yes|no|NA|NA", "a missing label"),
        ("1|0|one", "alone among numbers"),
        ("a|b|[1, 2]", "is a list"),
    ],
)
def test_classes_that_nobody_meant(tmp_path, labels, message):
    with pytest.raises(UsageError, match=f"line 4: .*{message}.*--classes"):
        write_classes(labelled(tmp_path, labels), tmp_path, None, as_spelled=False)
    assert write_classes(labelled(tmp_path, labels), tmp_path, None, as_spelled=True) == 3


def test_spellings_of_one_class(tmp_path):
    splits = labelled(tmp_path, "10|2|2.0|1E+01|caf\xe9|cafe\u0301")
    write_classes(splits, tmp_path, None, as_spelled=False)
    assert (tmp_path / "dict.txt").read_text() == "caf\xe9 2\n2 2\n10 2\n"


def test_columns_go_by_their_names(tmp_path, capsys):
    rows = [("a cat", "the dog", "0"), ("a bird", "one fish", "1.0"), ("we", "you", "1")]
    train = [("premise", "hypothesis", "label"), *rows]
    said = prepare(capsys, tmp_path, train, [row[1:] + row[:1] for row in train])
    for field in ("input0", "input1", "label"):
        ours, its = (hub.binarized(tmp_path / "out" / field / x) for x in ("train", "valid"))
        assert ours == its
    assert ": 0 (1 examples)" in said and ": 1 (2 examples)" in said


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
