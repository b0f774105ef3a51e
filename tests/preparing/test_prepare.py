"""`fairseq-tpu prepare`: JSON Lines, its bounds on memory, and what a failure leaves behind."""

import errno
import json
import os
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import words

from fairseq_tpu.cli.main import main
from fairseq_tpu.errors import UsageError
from fairseq_tpu.files import text_files
from fairseq_tpu.files.prepared_folder import new_folder
from fairseq_tpu.preparing import encoder, pieces
from fairseq_tpu.preparing.corpus import Wanted, survey

SIDES = {"en": ["the cat", "a dog"], "es": ["el gato", "un perro"]}
PAIRS = [dict(zip(SIDES, pair, strict=True)) for pair in zip(*SIDES.values(), strict=True)]
NESTED = [{"id": "7", "translation": pair} for pair in PAIRS]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("job", "files", "prefix"),
    [
        ("translation -s en -t es", {"t.jsonl": NESTED}, "t.jsonl"),
        ("translation -s en -t es", {"t.jsonl": PAIRS}, "t"),
        (
            "translation -s en -t es --text b,a",
            {"t": [{"a": x["es"], "b": x["en"]} for x in PAIRS]},
            "t",
        ),
        (
            "translation -s en -t es",
            {f"t.{side}.jsonl": [{"text": x} for x in lines] for side, lines in SIDES.items()},
            "t",
        ),
        ("pairs --lang-pairs en-es", {"t.es-en.jsonl": NESTED}, "t"),
        ("multilingual --langs en,es", {"t.jsonl": NESTED}, "t"),
        (
            "multilingual --langs en,es",
            {"t": [{"text": x, "lang": side} for pair in PAIRS for side, x in pair.items()]},
            "t",
        ),
        ("monolingual", {"t": [{"url": "a b", "text": x} for x in SIDES["en"]]}, "t"),
        ("monolingual --text en", {"t.jsonl": NESTED}, "t"),
    ],
)
def test_json_lines_give_what_raw_text_gives(multilingual, tmp_path, job, files, prefix):
    def prepared(out, prefix):
        splits = [(flag, tmp_path / prefix) for flag in ("--train", "--valid")]
        flags = ("--vocab-from", multilingual, "--out", tmp_path / out)
        assert main(words("prepare", job, splits, flags)) == 0
        found = (tmp_path / out).rglob("*.bin")
        return {path.relative_to(tmp_path / out): path.read_bytes() for path in found}

    for name, rows in files.items():
        write(tmp_path / name, rows)
    for side, lines in SIDES.items():
        (tmp_path / f"raw.{side}").write_text("\n".join(lines))
    raw = "raw.en" if job.startswith("monolingual") else "raw"
    assert prepared("a", prefix) == prepared("b", raw) != {}


@given(st.lists(st.text(st.characters(codec="utf-8")).filter(str.strip), min_size=1))
def test_documents_come_back(tmp_path_factory, documents):
    folder = tmp_path_factory.getbasetemp()
    path = write(folder / "documents", [{"id": 1, "text": text} for text in documents])
    assert list(survey([Wanted(path)], folder)[0].lines()) == documents


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"title": "a", "body": "b"}', "--text, from title, body"),
        ('{"text": "a"}\n{"text": ["b"]}', "line 2: 'text' is missing or not a string"),
        ('{"text": "a"}\n{"text": "b', "line 2: .* is not a JSON object"),
        ('{"text": "a\\ud83d"}', "line 1: 'text' has half of a surrogate pair"),
        ('[{"text": "a"}, {"text": "b"}]', "line 1: .* is not a JSON object"),
        ('{\n "text": "a"\n}', "line 1: .* is not a JSON object"),
        ('// note\n{"text": "a"}\n{"text": "b"}', "looks like JSON"),
        ('["a", "b"]\n["c", "d"]', "looks like JSON"),
        ('"a"\n"b\\n"', "looks like JSON"),
    ],
)
def test_json_is_never_taken_for_raw_text(tmp_path, content, message):
    (tmp_path / "text").write_text(content)
    with pytest.raises(UsageError, match=message):
        survey([Wanted(tmp_path / "text")], tmp_path)


def test_raw_text_may_have_braces_and_quotations(tmp_path):
    lines = ["{laughs} Yes.", '"No."', "[1] A note", '{"a": 1} is JSON']
    (tmp_path / "text").write_text("\n".join(lines))
    assert list(survey([Wanted(tmp_path / "text")], tmp_path)[0].lines()) == lines


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_line_beyond_the_limit_is_refused_before_it_is_read(tmp_path, ending):
    longest = "\xe9" * (text_files.LONGEST_LINE // 2)
    with (tmp_path / "text").open("w", encoding="utf-8", newline="") as file:
        file.write(f"one{ending}{longest}{ending}")
        file.truncate(10**11)  # A hole in the file, which reads as one endless line.
    lines = text_files.all_lines(tmp_path / "text", lone_returns=ending == "\r")
    assert [next(lines), next(lines)] == ["one", longest]
    with pytest.raises(UsageError, match="line 3 is longer than 5 MB"):
        next(lines)


def test_long_documents_are_encoded_a_few_at_a_time():
    documents = ["a" * 200_000] * 5 + ["b" * 900_000, "c"]
    assert [len(chunk) for chunk in encoder.chunks(documents)] == [2, 2, 1, 1, 1]


@pytest.mark.parametrize("limit", ["_SAMPLE_BYTES", "_CHARACTERS_OF_DISTINCT_WORDS"])
def test_pieces_are_learned_from_a_bounded_and_even_sample(monkeypatch, limit):
    lines = [f"{number:052}" for number in range(10_000)]
    assert len(pieces.sample(lines)) == len(lines)
    monkeypatch.setattr(pieces, limit, 50_000)
    chosen = list(map(int, pieces.sample(lines)))
    assert 250 <= len(chosen) <= 1000
    assert sum(chosen) / len(chosen) == pytest.approx(5000, rel=0.1)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGABRT, signal.SIGKILL])
def test_a_signal_leaves_no_folder(tmp_path, number):
    program = f"""
import os, pathlib, resource, time
from fairseq_tpu.files.prepared_folder import new_folder
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with new_folder(pathlib.Path("out"), "text") as (folder, _):
    (folder / "half").write_text("a")
    os.kill(os.getpid(), {int(number)})
    time.sleep(60)
"""
    # The output ends once the shell that removes the folder has ended too.
    ended = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert ended.returncode in (-number, 128 + number) and not ended.stderr
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("exists", [False, True])
def test_a_full_disk_names_the_folder(tmp_path, exists):
    out = tmp_path if exists else tmp_path / "out"
    with (
        pytest.raises(UsageError, match=f"cannot write {out}: No space"),
        new_folder(out, "text"),
    ):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert os.listdir(tmp_path) == []
