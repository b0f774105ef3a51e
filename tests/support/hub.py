"""Tiny random models of transformers, and the commands that convert them."""

import contextlib
import functools
import io
import json
import re
import shlex

import safetensors.torch
import sentencepiece
import stand_ins
import tokenizers
import torch
import transformers
from fairseq import checkpoint_utils, options, tasks
from fairseq.data import data_utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from fairseq_tpu.cli.main import main
from fairseq_tpu.saving import dictionaries
from fairseq_tpu.saving.contents import plain_config
from support.commands import words

SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
PAIRS = {"m2m100": ("en", "es"), "nllb": ("eng_Latn", "spa_Latn"), "mbart50": ("en_XX", "es_XX")}
SENTENCES = ["the red dog sees a cat.", "Zwei  Männer, 12 Katzen 🐈", "it's small"]
LETTERS = ("<pad>", "<s>", "</s>", "<unk>", *"|ETAONIHSRDLUMWCFGYPBVKXJQZ")
SPEECH = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "conv_dim": (8, 8),
    "conv_kernel": (40, 16),
    "conv_stride": (20, 16),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
LARGE_SPEECH = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}


def command(capsys, *parts, fails=False):
    capsys.readouterr()
    status, said = main(words(*parts)), capsys.readouterr()
    assert status == 2 * fails, said.err
    return said.err if fails else said.out


def advice(output, purpose):
    return [shlex.quote(x) for x in shlex.split(re.search(rf"{purpose}.*:\n(.*)", output)[1])]


@functools.cache
def byte_pairs(text):
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train([str(text / "train.en")], 300, special_tokens=SPECIALS, show_progress=False)
    vocab = learner.get_vocab()
    learner.save_model(str(text))
    merges = [tuple(line.split()) for line in (text / "merges.txt").read_text().splitlines()[1:]]
    return transformers.RobertaTokenizer(vocab | {"<mask>": len(vocab)}, merges)


@functools.cache
def unigrams(text, kind, languages=()):
    path = text / "unigrams"
    files = [str(text / f"train.{language}") for language in ("en", "es")]
    sentencepiece.SentencePieceTrainer.train(
        input=files, model_prefix=path, vocab_size=80, hard_vocab_limit=False, minloglevel=2
    )
    model = sentencepiece.SentencePieceProcessor(model_file=f"{path}.model")
    pieces = [(model.id_to_piece(n), model.get_score(n)) for n in range(3, len(model))]
    first, last = ([(x, 0.0) for x in part] for part in (SPECIALS, [*languages, "<mask>"]))
    return kind(vocab=first + pieces + last)


@functools.cache
def published(text, kind):
    """A stand-in's folder. As in the real ones, only mBART-50's pieces are not BPE."""
    style = "unigram" if kind == "mbart50" else "bpe"
    sentencepiece.SentencePieceTrainer.train(
        input=[str(text / f"train.{language}") for language in ("en", "es", "fr")],
        model_prefix=text / kind,
        model_type=style,
        vocab_size=300,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    stand_ins.write(kind, text / f"{kind}.model", text / "published" / kind)
    return text / "published" / kind


@functools.cache
def imported(text, kind):
    """The stand-in's imported folder, and what the command said."""
    out = text / "imported" / kind
    with contextlib.redirect_stdout(io.StringIO()) as said:
        assert main(words("import", published(text, kind), "--out", out)) == 0
    return out, said.getvalue()


def prepare_pair(capsys, model, sources, targets, pair, out):
    """Every split is the same."""
    for language, lines in zip(pair, (sources, targets), strict=True):
        out.with_suffix(f".{language}").write_text("\n".join(lines), encoding="utf-8")
    splits = [(f"--{split}", out) for split in ("train", "valid", "test")]
    command(
        capsys,
        "prepare pairs --lang-pairs",
        "-".join(pair),
        splits,
        "--vocab-from",
        model,
        "--out",
        out,
    )
    return out


def save_random(folder, architecture, *companions, **settings):
    """Every weight differs from every other, so that none can stand in for another."""
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.1)
    for part in (model, *companions):
        part.save_pretrained(folder)
    return model


def parsed(*flags):
    parser = options.get_training_parser()
    parser._optionals.conflict_handler = "resolve"
    return options.parse_args_and_arch(parser, words(*flags))


def untrained(path, *flags):
    """Writes the checkpoint that training would, with random weights. Returns model and task."""
    cfg = convert_namespace_to_omegaconf(parsed(*flags))
    task = tasks.setup_task(cfg.task)
    torch.manual_seed(0)
    model = task.build_model(cfg.model).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.1)
    history = {"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {}}
    state = {
        "args": None,
        "cfg": plain_config(cfg),
        "model": model.state_dict(),
        "optimizer_history": [history],
        "task_state": task.state_dict(),
        "extra_state": {dictionaries.KEY: dictionaries.digests(task)},
    }
    torch.save(state, path)
    return model, task


def stock_model(path):
    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(path)])
    return model.eval(), task


def assert_close(ours, theirs):
    assert ours.std() > 1e-3
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def assert_same_tensors(original, exported):
    before, after = (
        safetensors.torch.load_file(x / "model.safetensors") for x in (original, exported)
    )
    assert before.keys() == after.keys()
    assert [name for name in before if not torch.equal(before[name], after[name])] == []


def binarized(prefix):
    return [row.tolist() for row in data_utils.load_indexed_dataset(str(prefix))]


def assert_prepares_as(capsys, tokenizer, imported, folder):
    (raw := folder / "raw.txt").write_text("\n".join(SENTENCES), encoding="utf-8")
    flags = ("--train", raw, "--valid", raw, "--out", folder / "prepared")
    command(capsys, "prepare monolingual --vocab-from", imported, flags)
    expected = tokenizer(SENTENCES, add_special_tokens=False).input_ids
    assert binarized(folder / "prepared" / "train") == [[*ids, 2] for ids in expected]


def speech_processor(folder, symbols):
    folder.mkdir()
    (folder / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(symbols)}))
    roles = {} if "<pad>" in symbols else {"pad_token": "[PAD]", "unk_token": "[UNK]"}
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), **roles)
    return transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)


def saved_speech_model(folder, architecture, symbols=LETTERS, **settings):
    processor = speech_processor(folder, symbols)
    blank = {"vocab_size": len(symbols), "pad_token_id": processor.tokenizer.pad_token_id}
    return save_random(folder, architecture, processor, **SPEECH | blank | settings), processor
