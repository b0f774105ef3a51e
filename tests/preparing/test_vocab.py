"""`fairseq-tpu vocab`, judged by fairseq without the plugin and by transformers."""

import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers
from fairseq.data import Dictionary
from hypothesis import given, settings
from hypothesis import strategies as st
from support import hub
from support.commands import words
from support.hub import PAIRS, command
from support.jobs import BART, MBART, ROBERTA, TRANSFORMER

from fairseq_tpu.cli.main import main
from fairseq_tpu.preparing.corpus import Text
from fairseq_tpu.preparing.encoder import splitter
from fairseq_tpu.preparing.vocab import choosing
from fairseq_tpu.preparing.vocab.segmenters import PiecesModel, TokenizerJson

CZECH = ["příliš žluťoučký kůň úpěl ďábelské ódy", "žluťoučký pes vidí kočku, kůň 猫"] * 2
ENGLISH = ["the red dog sees a cat", "a small horse sees the dog"] * 2
NEW = {"m2m100": "hsb", "nllb": "hsb_Latn", "mbart50": "hsb_DE"}


@pytest.fixture
def files(tmp_path):
    for name, lines in (("cs", CZECH), ("en", ENGLISH)):
        (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
    return tmp_path / "cs", tmp_path / "en"


def pieces_of(folder, lines):
    dictionary = Dictionary.load(str(next(folder.glob("dict*.txt"))))
    return [[dictionary[x] for x in ids] for ids in splitter(folder, dictionary)(lines)]


def assert_old_logits(old_path, new_path, source):
    """On the tokens that both have. Returns the new dictionary, and the tokens that it lost."""
    found = []
    for model, task in map(hub.stock_model, (old_path, new_path)):
        dictionary = task.source_dictionary
        ids = torch.tensor([[dictionary.indices[x] for x in (*source, "</s>")]])
        inputs = (ids, None, ids.roll(1)) if hasattr(model, "decoder") else (ids,)
        found.append(dict(zip(dictionary.symbols, model(*inputs)[0][0].T, strict=True)))
    old, new = found
    shared = [x for x in old if x in new]
    hub.assert_close(*(torch.stack([side[x] for x in shared]) for side in (new, old)))
    best_old, best_new = (torch.stack(list(x.values())).max(dim=0).values for x in found)
    assert (best_new <= best_old + 1e-5).all()
    return dictionary, old.keys() - new.keys()


@pytest.mark.parametrize("kind", PAIRS)
def test_a_trimmed_model_goes_out_with_its_tokenizer(kind, text, files, tmp_path, capsys):
    old = shutil.copytree(hub.imported(text, kind)[0], tmp_path / "old")
    before = transformers.AutoTokenizer.from_pretrained(hub.published(text, kind))
    search = {"forced_bos_token_id": before("").input_ids[0], "decoder_start_token_id": 2}
    (old / "transformers/generation_config.json").write_text(json.dumps(search))
    command(capsys, "vocab", old / "model.pt", "--trim-to", files[1], "--out", tmp_path / "new")
    split = pieces_of(tmp_path / "new", ENGLISH)
    assert split == pieces_of(old, ENGLISH)
    _, lost = assert_old_logits(old / "model.pt", tmp_path / "new/model.pt", split[0])
    assert "▁perro" in lost
    assert "<unk>" not in pieces_of(tmp_path / "new", ["el perro"])[0]

    command(capsys, "export", tmp_path / "new/model.pt", "--out", tmp_path / "out")
    after = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert type(after) is type(before)
    tokens = [x.convert_ids_to_tokens(x(ENGLISH[0]).input_ids) for x in (before, after)]
    assert tokens[0] == tokens[1]
    search = transformers.GenerationConfig.from_pretrained(tmp_path / "out")
    assert search.forced_bos_token_id == after("").input_ids[0] < before("").input_ids[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", PAIRS)
def test_a_new_language_goes_from_import_to_export(kind, text, files, tmp_path, capsys):
    (old, said), new, (english, like) = hub.imported(text, kind), tmp_path / "new", PAIRS[kind]
    flags = (f"--add-langs {NEW[kind]}={like} --subwords 20 --extend-to", files[0])
    command(capsys, "vocab", old / "model.pt", flags, "--out", new)
    czech = pieces_of(new, CZECH)
    assert "<unk>" in pieces_of(old, CZECH)[0] and "<unk>" not in czech[0] + czech[1]
    assert len(czech[0]) < len(pieces_of(old, CZECH)[0])
    dictionary, lost = assert_old_logits(
        old / "model.pt", new / "model.pt", pieces_of(old, ENGLISH)[0]
    )
    assert not lost
    state = torch.load(new / "model.pt", weights_only=False)
    rows, output = (
        state["model"][f"decoder.{x}.weight"] for x in ("embed_tokens", "output_projection")
    )
    assert rows.data_ptr() == output.data_ptr()
    tag = "[{}]" if kind == "mbart50" else "__{}__"
    assert torch.equal(*(rows[dictionary.indices[tag.format(x)]] for x in (NEW[kind], like)))
    assert len(rows.unique(dim=0)) == len(rows) - 1

    data = hub.prepare_pair(capsys, new, ENGLISH, CZECH, (english, NEW[kind]), tmp_path / "data")
    flags = [x.replace(str(old), str(new)) for x in hub.advice(said, "to fine-tune")]
    _, task = hub.untrained(tmp_path / "model.pt", data, flags, "--lang-pairs", data / "pairs.txt")
    assert task.source_dictionary == dictionary
    said = command(capsys, "export", tmp_path / "model.pt", "--out", tmp_path / "out")
    assert "target/" not in said
    served = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    labels = served(text_target=CZECH[0]).input_ids
    assert [dictionary[x] for x in labels] == [tag.format(NEW[kind]), *czech[0], "</s>"]
    assert served.decode(labels, skip_special_tokens=True) == CZECH[0]


def test_a_new_source_language_of_mbart50_goes_out(text, files, tmp_path, capsys):
    (old, said), new = hub.imported(text, "mbart50"), tmp_path / "new"
    changes = ("--add-langs hsb_DE --extend-to", files[0], "--trim-to", files[1])
    command(capsys, "vocab", old / "model.pt", changes, "--out", new)
    data = hub.prepare_pair(capsys, new, CZECH, ENGLISH, ("hsb_DE", "en_XX"), tmp_path / "data")
    flags = [x.replace(str(old), str(new)) for x in hub.advice(said, "to fine-tune")]
    _, task = hub.untrained(tmp_path / "model.pt", data, flags, "--lang-pairs hsb_DE-en_XX")
    command(capsys, "export", tmp_path / "model.pt", "--out", tmp_path / "out")
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(CZECH[0]).input_ids
    assert [task.source_dictionary[x] for x in ids[:-1]] == ["[hsb_DE]", *pieces_of(new, CZECH)[0]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "model", "tags"),
    [
        ("multilingual", MBART, "--add-langs cs"),
        (
            "pairs",
            f"{BART} --task translation_from_pretrained_bart --langs en,es",
            "--add-langs cs",
        ),
        ("pairs", TRANSFORMER.replace("--share-all-embeddings", ""), ""),
        ("monolingual", ROBERTA, ""),
    ],
    ids=["mbart", "fine-tuned", "untied", "roberta"],
)
def test_a_model_that_was_trained_here(data, model, tags, request, files, tmp_path, capsys):
    data, old, new = request.getfixturevalue(data), tmp_path / "old.pt", tmp_path / "new"
    hub.untrained(old, data, model)
    torch.save(torch.load(old, weights_only=False) | {"last_optimizer_state": {"state": {}}}, old)
    command(
        capsys, "vocab", old, tags, "--extend-to", files[0], "--trim-to", files[1], "--out", new
    )
    split = pieces_of(new, ENGLISH)
    assert split == pieces_of(data, ENGLISH)
    assert "<unk>" not in pieces_of(new, CZECH)[1]
    dictionary, lost = assert_old_logits(old, new / "model.pt", split[0])
    assert lost and not torch.load(new / "model.pt", weights_only=False).get("last_optimizer_state")
    if tags:
        assert dictionary.symbols[-4:] == ["[en]", "[es]", "[cs]", "<mask>"]
    command(capsys, "export", new / "model.pt", "--out", tmp_path / "out")
    served = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert served.tokenize(CZECH[0]) == pieces_of(new, CZECH)[0]


def test_a_trimmed_model_with_untied_embeddings_goes_out(text, files, tmp_path, capsys):
    theirs = shutil.copytree(hub.published(text, "nllb"), tmp_path / "theirs")
    config = transformers.AutoConfig.from_pretrained(theirs, tie_word_embeddings=False)
    transformers.M2M100ForConditionalGeneration(config).save_pretrained(theirs)
    old, new, out = (tmp_path / name for name in ("old", "new", "out"))
    command(capsys, "import", theirs, "--out", old)
    command(capsys, "vocab", old / "model.pt", "--trim-to", files[1], "--out", new)
    command(capsys, "export", new / "model.pt", "--out", out)
    assert transformers.AutoConfig.from_pretrained(out).vocab_size < config.vocab_size


def test_a_piece_in_brackets_is_no_language(text, tmp_path, capsys):
    (vocab := tmp_path / "vocab").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        input=text / "train.en",
        model_prefix=vocab / "sentencepiece",
        hard_vocab_limit=False,
        user_defined_symbols="[BT]",
        minloglevel=2,
    )
    pieces = (vocab / "sentencepiece.vocab").read_text().splitlines()[3:]
    (vocab / "dict.txt").write_text("".join(f"{line.split()[0]} 1\n" for line in pieces))
    data = hub.prepare_pair(capsys, vocab, ENGLISH, ENGLISH, ("en", "es"), tmp_path / "data")
    task = "--task translation_multi_simple_epoch --lang-pairs en-es --langs en,es"
    hub.untrained(tmp_path / "old.pt", data, TRANSFORMER, task, "--decoder-langtok")
    command(capsys, "vocab", tmp_path / "old.pt", "--add-langs cs --out", tmp_path / "new")
    assert (tmp_path / "new/langs.txt").read_text().split() == ["en", "es", "cs"]


def test_pieces_that_a_counted_dictionary_lacks_are_added(own_pairs, files, tmp_path, capsys):
    for path in own_pairs.glob("dict.*.txt"):
        lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join(x for x in lines if not x.startswith("▁dog ")) + "猫 1\n")
    assert pieces_of(own_pairs, ["dog 猫"]) == [["<unk>", "▁", "猫"]]
    hub.untrained(old := tmp_path / "old.pt", own_pairs, TRANSFORMER)
    command(capsys, "vocab", old, "--extend-to", *files, "--out", tmp_path / "new")
    assert pieces_of(tmp_path / "new", ["dog 猫"]) == [["▁dog", "▁", "猫"]]
    assert not assert_old_logits(old, tmp_path / "new/model.pt", ["▁the", "猫"])[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "nothing to change"),
        ("--add-langs hsb_Latn --subwords 5", "--extend-to"),
        ("--add-langs hsb", "in this model's style, as in ace_Arab"),
        ("--add-langs eng_Latn", "has a tag for eng_Latn already"),
        ("--add-langs hsb_Latn,hsb_Latn", "must be named once"),
        ("--add-langs hsb_Latn=pl", "has no tag for pl"),
        ("--add-langs _x", "makes no tag"),
        ("--trim-to nowhere", "there is no file nowhere"),
    ],
)
def test_bad_requests_are_named(flags, message, text, tmp_path, capsys):
    job = ("vocab", hub.imported(text, "nllb")[0] / "model.pt", flags, "--out", tmp_path / "new")
    assert message in command(capsys, job, fails=True)
    assert not list(tmp_path.iterdir())


def test_models_that_cannot_change_are_named(own_pairs, text, files, tmp_path, capsys):
    hub.untrained(tmp_path / "model.pt", own_pairs, TRANSFORMER)
    job = ("vocab", tmp_path / "model.pt", "--out", tmp_path / "new", "--trim-to", files[1])
    assert "this one has none" in command(capsys, job, "--add-langs cs", fails=True)
    (own_pairs / "sentencepiece.model").unlink()
    assert "needs its sentencepiece.model" in command(capsys, job, fails=True)
    shutil.copy(hub.imported(text, "mbart50")[0] / "sentencepiece.model", own_pairs)
    assert "did not make this model's dictionary" in command(capsys, job, fails=True)


def test_prepare_names_the_remedy(text, files, tmp_path, capsys):
    model, _ = hub.imported(text, "nllb")
    for path, language in zip(files, ("cs", "eng_Latn"), strict=True):
        path.rename(tmp_path / f"text.{language}")
    splits = ("--train", tmp_path / "text", "--valid", tmp_path / "text", "--vocab-from", model)
    assert not main(words("prepare translation -s eng_Latn -t cs", splits, "--out", tmp_path / "a"))
    said = capsys.readouterr().err
    assert f"fairseq-tpu vocab {model}/model.pt --extend-to {tmp_path}/text.cs " in said
    assert "has no tag for cs." in said and "text.eng_Latn" not in said


def texts_of(lines):
    return [Text(Path("text"), lambda: iter(lines), len(lines), len(lines))]


WORDS = st.lists(st.sampled_from(["the", "perro", "ll", "a", " ", " ", "ř", "ž", "猫", "."]))
LINES = st.lists(WORDS.map(lambda parts: " ".join(f"a{''.join(parts)}".split())), min_size=1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nllb", "mbart50"])
@settings(max_examples=25)
@given(new=LINES, kept=LINES, subwords=st.integers(0, 12))
def test_both_forms_split_alike_after_any_change(kind, text, new, kept, subwords):
    folder, _ = hub.imported(text, kind)
    theirs = TokenizerJson(folder / "transformers/tokenizer.json")
    both = (theirs, ours := PiecesModel(folder / "sentencepiece.model"))
    old_split = ours.split(ENGLISH)
    characters = choosing.missing_characters(theirs, texts_of(new))
    for segmenter in both:
        segmenter.add(characters)
    assert ours.split(ENGLISH) == old_split
    learned = choosing.frequent_subwords(theirs, texts_of(new), subwords)
    for segmenter in both:
        segmenter.add(learned)
    assert theirs.split(new) == ours.split(new)
    assert {x for pieces in ours.split(new) for x in pieces} <= ours.scores.keys()
    before = [x.split(kept) for x in both]
    needed = choosing.needed_pieces(both, choosing.used_pieces(theirs, texts_of(kept)))
    for segmenter in both:
        segmenter.keep(needed)
    assert [x.split(kept) for x in both] == before
