"""A checkpoint knows the dictionaries that it was trained with."""

from types import SimpleNamespace

import pytest
import torch
from fairseq.data import Dictionary
from support import hub
from support.commands import PLUGIN, refusal, run, train, words
from support.jobs import TRANSLATION

from fairseq_tpu.cli.main import main
from fairseq_tpu.errors import UsageError
from fairseq_tpu.saving import dictionaries


def task_with(**roles):
    def dictionary(symbols):
        made = Dictionary()
        for symbol in symbols.split():
            made.add_symbol(symbol)
        return made

    def held(value):
        if isinstance(value, dict):
            return {key: dictionary(symbols) for key, symbols in value.items()}
        return list(map(dictionary, value)) if isinstance(value, list) else dictionary(value)

    return SimpleNamespace(**{role: held(value) for role, value in roles.items()})


def verdicts(trained, used, rows=()):
    """Whether it may go on with the same job, and be fine-tuned."""
    stored = dictionaries.digests(task_with(**trained))
    rows = rows or [role["size"] for role in stored["roles"].values()]
    state = {"extra_state": {dictionaries.KEY: stored}, "model": {n: torch.ones(n) for n in rows}}
    for fine_tuning in (False, True):
        try:
            dictionaries.require_same(state, task_with(**used), "model.pt", fine_tuning)
            yield True
        except UsageError:
            yield False


@pytest.mark.parametrize(
    ("role", "trained", "used", "expected"),
    [
        ("source_dictionary", "a b", "a b", [True, True]),
        ("source_dictionary", "a b", "b a", [False, False]),
        ("target_dictionary", "a b", "a b c", [False, False]),
        ("target_dictionary", "a [en] [de] <mask>", "a __en__ __de__ <mask>", [True, True]),
        ("target_dictionary", "a [en] [de] <mask>", "a [de] [en] <mask>", [False, True]),
        ("target_dictionary", "a [en] <mask>", "a [en] [de] <mask>", [True, False]),
        ("target_dictionary", "a <mask>", "a", [True, True]),
        ("target_dictionary", "a [en] [cs] <mask>", "a [en] <mask> [cs]", [False, False]),
        ("target_dictionary", "a b [en] <mask>", "b a [en] [de] <mask>", [False, False]),
        ("label_dictionary", "yes no", "no yes", [False, True]),
        ("dictionaries", ["0 1"], ["0 1 2"], [False, True]),
        ("dictionaries", ["0 1"], ["1 0"], [False, False]),
        ("dicts", {"en": "a", "de": "b"}, {"de": "c"}, [False, False]),
    ],
)
def test_what_counts_as_another_dictionary(role, trained, used, expected):
    assert list(verdicts({role: trained}, {role: used})) == expected


def test_any_language_may_be_the_source():
    both = {"en": "a", "de": "b"}
    roles = [{"dicts": both, "source_dictionary": source} for source in "ab"]
    assert all(verdicts(*roles))


def test_a_script_may_have_trimmed_the_embeddings():
    assert all(verdicts({"source_dictionary": "a b c"}, {"source_dictionary": "c"}, rows=[5]))


@pytest.mark.slow
def test_two_more_languages_name_the_sizes_and_the_remedy(pairs, tmp_path):
    task = "--task translation_multi_simple_epoch --lang-pairs en-es --cpu --batch-size 4 --langs"
    _, trained = hub.untrained(path := tmp_path / "model.pt", pairs, TRANSLATION, task, "en,es")
    size, job = len(trained.source_dictionary), (pairs, task, "en,es,cs,pl")
    for said in (
        refusal(job, TRANSLATION, "--finetune-from-model", path),
        run("generate", job, PLUGIN, "-s en -t es --path", path, fails=True).output,
    ):
        assert f"for {size} tokens, and this job's dictionary has {size + 2}" in said
        assert "fairseq-tpu vocab" in said and "Traceback" not in said


@pytest.mark.slow
def test_commands_stop_at_another_dictionary_of_the_same_size(own_pairs, tmp_path, capsys):
    job = (own_pairs, TRANSLATION, "--cpu --batch-size 4 --num-workers 0 --disable-validation")
    old, new = (tmp_path / name / "checkpoint_last.pt" for name in ("old", "new"))
    train(*job, "--max-update 1 --save-dir", old.parent)
    for path in own_pairs.glob("dict.*.txt"):
        first, second, *rest = path.read_text().splitlines(keepends=True)
        path.write_text("".join([second, first, *rest]))
    said = "was trained with another source dictionary"
    assert said in refusal(*job, "--max-update 2 --new-dictionary --save-dir", old.parent)
    assert said in run("generate", own_pairs, PLUGIN, "--path", old, fails=True).output
    tuning = (*job, "--max-update 1 --finetune-from-model", old, "--save-dir", new.parent)
    assert "add --new-dictionary" in refusal(*tuning)
    assert train(*tuning, "--new-dictionary").raw()
    assert main(words("average", old, new, "--out", tmp_path / "mean.pt")) == 2
    assert "different dictionaries" in capsys.readouterr().err
    wider = ("--no-save --encoder-ffn-embed-dim 8 --finetune-from-model", new)
    assert "size mismatch for encoder.layers.0.fc1" in refusal(*job, wider)
