"""An exported tokenizer against stock fairseq's own batches, from raw text to ids and tags."""

import contextlib
import resource
import shutil
import signal
from argparse import Namespace

import pytest
import sentencepiece
import transformers
from fairseq import options
from fairseq.data.encoders.gpt2_bpe import GPT2BPE
from fairseq_cli import preprocess
from support import hub
from support.commands import words
from support.hub import command
from support.jobs import BART, DECODER, ENCODER, PRE_NORM, ROBERTA, TRANSFORMER

from fairseq_tpu.hub import tokenizer_files

MULTI = "--task translation_multi_simple_epoch --lang-pairs en-es,es-en --langs en,es"
TWO_DICTIONARIES = f"--arch transformer {ENCODER} {DECODER}"
UNSEEN = ["Zwei  Männer ½ \ufb01n\tà l'été ", "it's 12 猫猫 sees\xa0a", "gato cat the la"]


def lines_of(text, language):
    return (text / f"test.{language}").read_text().splitlines()


def export(capsys, folder, *flags):
    command(capsys, "export", folder / "model.pt", "--out", folder / "out", flags)
    return transformers.AutoTokenizer.from_pretrained(folder / "out")


def assert_as_in_training(out, task, sources, targets, first=0):
    """Returns whether the main tokenizer does for the targets."""
    task.load_dataset("test")
    tokenizer, dataset = transformers.AutoTokenizer.from_pretrained(out), task.dataset("test")
    search = transformers.GenerationConfig.from_pretrained(out)
    for place, (source, target) in enumerate(zip(sources, targets, strict=True), first):
        batch = dataset.collater([dataset[place]])
        inputs, labels = batch["net_input"], batch["target"][0].tolist()
        assert tokenizer(source).input_ids == inputs["src_tokens"][0].tolist()
        start = [search.decoder_start_token_id, search.forced_bos_token_id]
        start = [token for token in start if token is not None]
        assert inputs["prev_output_tokens"][0, : len(start)].tolist() == start
        does_both = tokenizer(text_target=target).input_ids == labels
        other = tokenizer if does_both else tokenizer_of_targets(out)
        assert other(text_target=target).input_ids == labels
        assert other.decode(labels, skip_special_tokens=True) == target
        bare = other(text_target=target, add_special_tokens=False).input_ids
        assert labels[len(start) - 1 :][: len(bare)] == bare
    return does_both


def tokenizer_of_targets(out):
    return transformers.AutoTokenizer.from_pretrained(out / "target")


@pytest.mark.parametrize(
    ("flags", "does_both"),
    [
        (f"""{TRANSFORMER} {MULTI} --langtoks '{{"main":("src","tgt")}}'""", True),
        (f"{TRANSFORMER} {MULTI} --encoder-langtok tgt --lang-tok-style mbart", False),
        (f"{TRANSFORMER} {MULTI} --decoder-langtok --lang-tok-replacing-bos-eos", True),
        (f"{BART} --task translation_from_pretrained_bart --langs en,es", True),
        (f"{BART} --task translation_from_pretrained_bart --langs es,en --prepend-bos", False),
    ],
)
def test_tags_are_those_of_the_tasks_batches(flags, does_both, pairs, text, tmp_path, capsys):
    _, task = hub.untrained(tmp_path / "model.pt", pairs, flags)
    export(capsys, tmp_path)
    sides = (lines_of(text, "en"), lines_of(text, "es"))
    assert assert_as_in_training(tmp_path / "out", task, *sides) == does_both


def test_another_pair_of_a_model_whose_data_is_gone(own_pairs, text, tmp_path, capsys):
    flags = (TRANSFORMER, MULTI, "--encoder-langtok src --decoder-langtok")
    _, task = hub.untrained(tmp_path / "model.pt", own_pairs, flags)
    moved = own_pairs.rename(tmp_path / "moved")
    for name in ("dict.en.txt", "dict.es.txt", "sentencepiece.model"):
        shutil.copy(moved / name, tmp_path)
    out = ("--out", tmp_path / "no", "--target-lang fr")
    assert "en-es,es-en" in command(capsys, "export", tmp_path / "model.pt", out, fails=True)
    export(capsys, tmp_path, "--target-lang en")
    moved.rename(own_pairs)
    sides = (lines_of(text, "es"), lines_of(text, "en"))
    assert assert_as_in_training(tmp_path / "out", task, *sides, first=6)


def test_a_pair_that_only_the_data_has_named(own_pairs, text, tmp_path, capsys):
    hub.untrained(tmp_path / "model.pt", own_pairs, TRANSFORMER)
    expected = hub.binarized(own_pairs / "test.en-es.en")
    for path in own_pairs.glob("*.en-es.*"):
        path.unlink()
    job = ("export", tmp_path / "model.pt", "--out", tmp_path / "out")
    assert "give --source-lang" in command(capsys, job, fails=True)
    tokenizer = export(capsys, tmp_path, "--source-lang en --target-lang es")
    assert tokenizer(lines_of(text, "en")).input_ids == expected


def counted(folder, text, split_line, flags):
    """The data as fairseq's own examples make it, with a dictionary of the tokens that occur."""
    for language in ("en", "es"):
        lines = "".join(f"{split_line(line)}\n" for line in lines_of(text, language))
        (folder / f"text.{language}").write_text(lines, encoding="utf-8")
    prefix = folder / ("text.en" if "--only-source" in flags else "text")
    splits = [(f"--{split}pref", prefix) for split in ("train", "valid", "test")]
    arguments = words(splits, flags, "--destdir", folder / "data")
    preprocess.main(options.get_preprocessing_parser().parse_args(arguments))
    return folder / "data"


def assert_splits_as(tokenizer, split_line, dictionary, text, before=()):
    lines = [*(text / "valid.en").read_text().splitlines(), *lines_of(text, "fr"), *UNSEEN]
    ids = (dictionary.encode_line(split_line(line), add_if_not_exist=False) for line in lines)
    expected = [[*before, *row.tolist()] for row in ids]
    assert any(dictionary.unk() in row for row in expected)
    assert tokenizer(lines).input_ids == expected


def learn_pieces(folder, text, **settings):
    files = [str(text / f"train.{language}") for language in ("en", "es", "fr")]
    settings = {"vocab_size": 350, "hard_vocab_limit": False, "minloglevel": 2, **settings}
    sentencepiece.SentencePieceTrainer.train(input=files, model_prefix=folder / "spm", **settings)
    model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "spm.model"))
    return lambda line: " ".join(model.encode(line, out_type=str))


@pytest.mark.parametrize(
    ("settings", "model"),
    [
        ({"model_type": "bpe", "user_defined_symbols": ["at"]}, TRANSFORMER),
        ({"model_type": "unigram"}, TWO_DICTIONARIES),
        ({"model_type": "unigram"}, ROBERTA),
    ],
)
def test_sentencepiece_with_a_counted_dictionary(settings, model, text, tmp_path, capsys):
    split_line = learn_pieces(tmp_path, text, **settings)
    flags = "--only-source" if model == ROBERTA else "-s en -t es"
    data = counted(
        tmp_path, text, split_line, flags + " --joined-dictionary" * (model == TRANSFORMER)
    )
    _, task = hub.untrained(tmp_path / "model.pt", data, model)
    tokenizer = export(capsys, tmp_path)
    assert_splits_as(tokenizer, split_line, task.source_dictionary, text, [0] * (model == ROBERTA))
    if model != ROBERTA:
        sides = (lines_of(text, "en"), lines_of(text, "es"))
        assert assert_as_in_training(tmp_path / "out", task, *sides)


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "bpe", "normalization_rule_name": "identity"},
        {"model_type": "unigram", "byte_fallback": True, "vocab_size": 500},
    ],
)
def test_sentencepiece_with_other_rules(settings, text, tmp_path, capsys):
    learn_pieces(tmp_path, text, **settings)
    model = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "spm.model"))
    (tmp_path / "dict.txt").write_text(
        "".join(f"{model.id_to_piece(n)} 1\n" for n in range(3, len(model)))
    )
    splits = ("--train", text / "test.en", "--valid", text / "test.en", "--out", tmp_path / "data")
    command(capsys, "prepare monolingual --vocab-from", tmp_path, splits)
    _, task = hub.untrained(tmp_path / "model.pt", tmp_path / "data", ROBERTA)
    tokenizer, dictionary = export(capsys, tmp_path), task.source_dictionary
    assert tokenizer.is_fast
    pieces = model.encode(UNSEEN, out_type=str)
    assert tokenizer(UNSEEN).input_ids == [[0, *map(dictionary.index, x), 2] for x in pieces]
    the, cat = tokenizer(["the", "cat"], add_special_tokens=False).input_ids
    assert tokenizer("the <mask> cat").input_ids == [0, *the, task.mask_idx, *cat, 2]


def test_gpt2s_bpe_with_a_counted_dictionary(text, tmp_path, capsys):
    theirs = hub.byte_pairs(text)
    merges = tokenizer_files.read_merges(text / "merges.txt")
    tokenizer_files.write_gpt2(list(theirs.get_vocab()), merges, tmp_path)
    paths = {"gpt2_encoder_json": "encoder.json", "gpt2_vocab_bpe": "vocab.bpe"}
    bpe = GPT2BPE(Namespace(**{flag: str(tmp_path / name) for flag, name in paths.items()}))
    data = counted(tmp_path, text, bpe.encode, "--only-source")
    for name in paths.values():
        (tmp_path / name).rename(data / name)
    _, task = hub.untrained(tmp_path / "model.pt", data, ROBERTA)
    tokenizer, dictionary = export(capsys, tmp_path), task.source_dictionary
    assert_splits_as(tokenizer, bpe.encode, dictionary, text, [0])
    line = lines_of(text, "en")[0]
    assert tokenizer.decode(tokenizer(line).input_ids, skip_special_tokens=True) == line
    hub.assert_prepares_as(capsys, tokenizer, data, tmp_path)


def test_a_wrong_or_missing_tokenizer_is_refused(own_pairs, text, tmp_path, capsys):
    _, task = hub.untrained(tmp_path / "model.pt", own_pairs, TRANSFORMER)
    job = ("export", tmp_path / "model.pt", "--out", tmp_path / "out")
    (own_pairs / "sentencepiece.model").unlink()
    assert "lacks their tokenizer" in command(capsys, job, fails=True)
    learn_pieces(own_pairs, text, model_type="bpe", vocab_size=150)
    assert "spm.model is not the tokenizer" in command(capsys, job, fails=True)
    tokenizer, stored = export(capsys, tmp_path, "--pretokenized"), own_pairs / "test.en-es.en"
    rows = hub.binarized(stored)
    assert tokenizer([task.source_dictionary.string(row) for row in rows]).input_ids == rows


def test_another_dictionary_of_the_same_size_is_refused(own_pairs, tmp_path, capsys):
    hub.untrained(tmp_path / "model.pt", own_pairs, TRANSFORMER)
    for path in own_pairs.glob("dict.*.txt"):
        first, second, *rest = path.read_text().splitlines(keepends=True)
        path.write_text("".join([second, first, *rest]))
    said = command(capsys, "export", tmp_path / "model.pt", "--out", tmp_path / "out", fails=True)
    assert "was trained with another" in said


@contextlib.contextmanager
def files_of_at_most(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_is_one_line_and_leaves_nothing(pairs, tmp_path, capsys):
    flags = (BART, PRE_NORM, "--encoder-ffn-embed-dim 8192")
    hub.untrained(tmp_path / "model.pt", pairs, flags)
    export(capsys, tmp_path)
    (full := tmp_path / "full").mkdir()
    jobs = [("export", tmp_path / "model.pt"), ("import", tmp_path / "out")]
    # The tokenizer does not fit, and then the weights do not.
    for job, size in ((jobs[0], 2**12), (jobs[0], 2**20), (jobs[1], 2**20)):
        with files_of_at_most(size):
            said = command(capsys, job, "--out", full / "new", fails=True)
        assert said.splitlines()[-1] == f"error: cannot write {full / 'new'}: File too large"
        assert not list(full.iterdir())
