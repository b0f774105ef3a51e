"""The words and letters that `prepare audio` makes of a transcript."""

# ruff: noqa: RUF001

import string

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from support.commands import words

from fairseq_tpu.cli.main import main
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.alphabet import in_alphabet, in_one_case
from fairseq_tpu.families.speech.spelling import spell

UPPER, LOWER = string.ascii_uppercase, string.ascii_lowercase


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("<i>It&#39;s</i>&nbsp;\x1b[32mR&D\x1b[0m", "It's R&D"),
        ("Sil\xadben\u200btren\u200cnung", "Silben trennung"),
        *((f"don{mark}t", "don't") for mark in "‘’ʼ´`′＇"),
        ("‘I don’t,’ he said, 'ever.'", "I don't he said ever"),
        ("'tis the dogs' rock 'n' roll", "'tis the dogs' rock 'n' roll"),
        ("'ERE ARE THE BOYS' HATS", "'ERE ARE THE BOYS' HATS"),
        ("press * or #, 1 + 2 = 3, C++, a@b, %um", "press * or # 1 + 2 = 3 C++ a@b um"),
        ("19 ℃, 41 ㎡, № 9 ✅", "19 ℃ 41 ㎡ № 9"),
        ("a [noise] b <unk> c (Laughter) d {breath} e [[door slams]]f", "a b c d e f"),
        ("a &lt;unk&gt; *coughs* ++garbage++ （笑） 【拍手】 **b**", "a b"),
        ("3.5% of $1,000, at 10:30.", "3.5% of $1,000 at 10:30"),
        ("cafe\u0301 ﬁn Ａ col·legi", "caf\xe9 fin A col·legi"),
        ("你好，世界。ラーメン", "你好 世界 ラーメン"),
        ("हिन्दी में। น้ำ", "हिन्दी में น้ำ"),
        *((word, word) for word in ("می\u200cخواهم", "ශ්\u200dරී", "צה״ל")),
    ],
)
def test_what_is_said(written, said):
    assert spell(written) == said


def test_other_parentheses_are_asked_about():
    with pytest.raises(UsageError, match="--parentheses"):
        spell("he (my uncle) left")
    assert spell("he (my uncle) left (applause)", "spoken") == "he my uncle left"
    assert spell("he (door slams) left", "unspoken") == "he left"


@given(st.text(), st.integers(0, 20), st.sampled_from("\xad\u2060\u200f\ufeff"))
def test_invisible_marks_change_no_spelling(text, place, mark):
    assert spell(text[:place] + mark + text[place:], "spoken") == spell(text, "spoken")


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ("It's caf\xe9|Привет 你好", "IT'S CAF\xc9|ПРИВЕТ 你好"),
        ("I saw İzmir|it is", "I SAW İZMIR|IT IS"),
        ("sıkı siki|İyi|Irmak", "sıkı siki|iyi|ırmak"),
        ("SIKI|İYİ", "SIKI|İYİ"),
        ("Işık|I saw İzmir|I did|It is", "ışık|i saw izmir|i did|it is"),
        ("Maße Masse", "maße masse"),
        ("ΟΔΟΣ της", "οδος της"),
        ("გამარჯობა", "გამარჯობა"),
    ],
)
def test_one_case_keeps_words_apart(texts, expected):
    assert in_one_case(texts.split("|")) == expected.split("|")


@given(st.lists(st.text(st.characters(categories=["Ll", "Lo"]), min_size=1).map(spell)))
def test_small_letters_always_come_back(texts):
    assert [text.lower() for text in in_one_case(texts)] == [text.lower() for text in texts]


@pytest.mark.parametrize(
    ("letters", "text", "expected"),
    [
        (LOWER + "ış", "Sıkı İş Işık", "sıkı iş ışık"),
        (UPPER + "İ", "sıkı siki", "SIKI SİKİ"),
        (LOWER + "ßX", "Straße X", "straße x"),
        (UPPER + "ß", "Straße", "STRAßE"),
        (UPPER, "Straße", "STRASSE"),
        (UPPER + LOWER + "é", "Été in Paris", "été in Paris"),
        (LOWER + "’", "Don't", "don’t"),
        ("میخواه", "می\u200cخواهم", "میخواهم"),
    ],
)
def test_a_models_letters(letters, text, expected):
    assert in_alphabet([text], ["<unk>", "|", *letters]) == [expected]


def test_through_the_command(tmp_path, capsys):
    for name in "abc":
        soundfile.write(tmp_path / f"{name}.wav", np.zeros(2000), 16000)

    def prepared(out, said, *flags):
        (tmp_path / "said").write_text(said, encoding="utf-8")
        job = ("prepare audio", tmp_path, "--transcripts", tmp_path / "said", *flags)
        if main(words(job, "--out", tmp_path / out)):
            return capsys.readouterr().err
        return sorted(path.read_text("utf-8") for path in (tmp_path / out).glob("*.wrd"))

    assert prepared("one", "a\tSıkı [noise]\nb\tsiki\nc\t<unk>") == ["siki\n", "sıkı\n"]
    again = ("a\tKış\nb\tİki", "--vocab-from", tmp_path / "one")
    assert "lacks ş, which the transcripts of 1 clips have, such as a" in prepared("two", *again)
    assert prepared("two", *again, "--allow-unknown") == ["iki\n", "kış\n"]
    assert prepared("three", "a\tSa\nb\tsa", "--keep-case") == ["Sa\n", "sa\n"]
