import copy
import math
import re

import ctranslate2
import pytest
import torch
import transformers
from support import hub
from support.commands import run, train
from support.hub import SENTENCES, command
from support.jobs import ADAM, BART, MBART
from transformers.models.mbart.tokenization_mbart import FAIRSEQ_LANGUAGE_CODES
from transformers.models.mbart50 import tokenization_mbart50

SIZES = {"d_model": 16, "max_position_embeddings": 128} | {
    f"{side}_{name}": value + (side == "decoder") * more
    for side in ("encoder", "decoder")
    for name, value, more in (("layers", 1, 1), ("ffn_dim", 24, 8), ("attention_heads", 2, 2))
}


def saved(folder, text, architecture, missing=0, **options):
    tokenizer = hub.byte_pairs(text)
    if architecture.startswith("M"):
        tokenizer = hub.unigrams(text, transformers.MBartTokenizer, tuple(FAIRSEQ_LANGUAGE_CODES))
    options = {**SIZES, "vocab_size": len(tokenizer) - missing, **options}
    return hub.save_random(folder, architecture, tokenizer, **options), tokenizer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("BartForConditionalGeneration", {}),
        ("BartForConditionalGeneration", {"missing": 1}),
        ("MBartForConditionalGeneration", {"scale_embedding": True}),
        ("BartForSequenceClassification", {}),
        ("MBartForSequenceClassification", {"activation_function": "relu"}),
    ],
)
def test_there_and_back(architecture, options, text, tmp_path, capsys):
    theirs, tokenizer = saved(tmp_path / "hub", text, architecture, **options)
    command(capsys, "import", tmp_path / "hub", "--out", tmp_path / "in")
    ours, _ = hub.stock_model(tmp_path / "in/model.pt")
    head = next(iter(ours.classification_heads), None)
    ids = tokenizer(SENTENCES[0], return_tensors="pt").input_ids
    mine = ours(ids, None, ids.roll(1), classification_head_name=head)[0]
    hub.assert_close(mine, theirs(ids).logits)
    hub.assert_prepares_as(capsys, tokenizer, tmp_path / "in", tmp_path)
    command(capsys, "export", tmp_path / "in/model.pt", "--out", tmp_path / "out")
    hub.assert_same_tensors(tmp_path / "hub", tmp_path / "out")
    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert again(SENTENCES).input_ids == tokenizer(SENTENCES).input_ids


def test_a_bias_on_the_logits_is_named(text, tmp_path, capsys):
    theirs, _ = saved(tmp_path / "hub", text, "BartForConditionalGeneration")
    theirs.final_logits_bias += 1
    theirs.save_pretrained(tmp_path / "hub")
    said = command(capsys, "import", tmp_path / "hub", "--out", tmp_path / "in", fails=True)
    assert "final_logits_bias" in said


def assert_serves(checkpoint, out, lines):
    ours, task = hub.stock_model(checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    task.load_dataset("test")
    examples = list(task.dataset("test"))
    assert tokenizer(lines).input_ids == [example["source"].tolist() for example in examples]
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(out)
    inputs = task.dataset("test").collater(examples[:1])["net_input"]
    before = inputs["prev_output_tokens"]
    assert before[0, 0] == theirs.generation_config.decoder_start_token_id
    hub.assert_close(
        ours(**inputs)[0], theirs(inputs["src_tokens"], decoder_input_ids=before).logits
    )


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["Bart", "MBart"])
def test_the_printed_flags_fine_tune_in_stock(architecture, text, tmp_path, capsys):
    saved(tmp_path / "hub", text, f"{architecture}ForConditionalGeneration")
    said = command(capsys, "import", tmp_path / "hub", "--out", tmp_path / "in")
    for split in ("train", "valid", "test"):
        for language in ("es_XX", "fr_XX"):
            (tmp_path / f"{split}.{language}").symlink_to(text / f"test.{language[:2]}")
    splits = [(f"--{split}", tmp_path / split) for split in ("train", "valid", "test")]
    data = tmp_path / "data"
    command(
        capsys,
        "prepare translation -s es_XX -t fr_XX",
        splits,
        "--out",
        data,
        "--vocab-from",
        tmp_path / "in",
    )
    job = "--cpu --batch-size 4 --max-update 1 --num-workers 0"
    train(data, hub.advice(said, "to fine-tune"), ADAM, job, "--save-dir", tmp_path, plugin="")
    command(capsys, "export", tmp_path / "checkpoint_last.pt", "--out", tmp_path / "out")
    lines = (text / "test.es").read_text().splitlines()
    assert_serves(tmp_path / "checkpoint_last.pt", tmp_path / "out", lines)


@pytest.mark.slow
def test_the_printed_flags_generate(text, tmp_path, capsys):
    saved(tmp_path / "hub", text, "BartForConditionalGeneration")
    said = command(capsys, "import", tmp_path / "hub", "--out", tmp_path / "in")
    job = (tmp_path / "in", hub.advice(said, "to generate"), "--max-len-b 4 --input")
    assert run("interactive", job, text / "test.en").output.count("\nD-") == 6


def saved_mbart(folder, text, fifty):
    """With a token added after <mask>, as one does to fine-tune mBART-50."""
    kind, codes = transformers.MBartTokenizer, FAIRSEQ_LANGUAGE_CODES
    if fifty:
        kind, codes = transformers.MBart50Tokenizer, tokenization_mbart50.FAIRSEQ_LANGUAGE_CODES
    tokenizer = copy.deepcopy(hub.unigrams(text, kind, tuple(codes)))
    tokenizer.add_tokens(["<sep>"] * fifty)
    options = SIZES | {"vocab_size": len(tokenizer), "scale_embedding": True, "init_std": 0.3}
    return hub.save_random(folder, "MBartForConditionalGeneration", tokenizer, **options), tokenizer


@pytest.mark.slow
@pytest.mark.parametrize("fifty", [False, True])
def test_the_printed_flags_translate_as_transformers_does(fifty, text, tmp_path, capsys):
    theirs, tokenizer = saved_mbart(tmp_path / "hub", text, fifty)
    said = command(capsys, "import", tmp_path / "hub", "--out", tmp_path / "in")
    job = (tmp_path / "in", hub.advice(said, "to generate"), "--target-lang ro_RO --beam 1")
    output = run("interactive", job, "--min-len 6 --max-len-b 6 --input", text / "test.en").output
    ids = tokenizer((text / "test.en").read_text().splitlines()[0], return_tensors="pt").input_ids
    written = [2] * fifty + [tokenizer.convert_tokens_to_ids("ro_RO")]
    scores = theirs(ids, decoder_input_ids=torch.tensor([written])).logits[0, -1].log_softmax(-1)
    scores[[1, 2 if fifty else written[0]]] = -99  # The padding, and what would end it at once.
    first = re.search(r"^P-0\t(.*)", output, re.M)[1].split()[fifty]
    assert float(first) == pytest.approx(scores.max().item() / math.log(2), abs=1e-3)


@pytest.mark.parametrize("fifty", [False, True])
def test_ctranslate2_translates_as_fairseq_does(fifty, pairs, text, tmp_path, capsys):
    task = "--task translation_from_pretrained_bart --langs en,es"
    if fifty:
        tags = "--encoder-langtok src --decoder-langtok"
        task = f"--task translation_multi_simple_epoch --lang-pairs en-es {tags}"
    ours, task = hub.untrained(tmp_path / "model.pt", pairs, BART, task)
    command(capsys, "export", tmp_path / "model.pt", "--out", tmp_path / "out")
    ctranslate2.converters.TransformersConverter(str(tmp_path / "out")).convert(tmp_path / "ct2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    source = tokenizer((text / "test.en").read_text().splitlines()[0]).input_ids
    (found,) = ctranslate2.Translator(str(tmp_path / "ct2")).translate_batch(
        [tokenizer.convert_ids_to_tokens(source)],
        [[tokenizer.tgt_lang]],
        beam_size=1,
        max_decoding_length=6,
        return_scores=True,
        length_penalty=0,
    )
    start = 2 if fifty else task.target_dictionary.index("[es]")
    written = [start, *tokenizer.convert_tokens_to_ids(found.hypotheses[0])]
    assert task.target_dictionary[written[fifty]].strip("[]_") == "es"
    logits = ours(torch.tensor([source]), None, torch.tensor([written[:-1]]))[0][0, fifty:]
    assert logits.argmax(dim=-1).tolist() == written[fifty + 1 :]
    score = logits.log_softmax(dim=-1).max(dim=-1).values.sum().item()
    assert found.scores[0] == pytest.approx(score, rel=1e-3)


def test_a_pretrained_mbart_keeps_its_tasks_format(multilingual, text, tmp_path, capsys):
    hub.untrained(path := tmp_path / "model.pt", multilingual, MBART)
    state = torch.load(path, weights_only=False)
    state["cfg"]["task"].no_bos = True
    torch.save(state, path)
    command(capsys, "export", path, "--source-lang es --out", tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    tag, lines = tokenizer.convert_tokens_to_ids("[es]"), (text / "test.es").read_text()
    expected = [[*ids, tag] for ids in hub.binarized(multilingual / "es/test")]
    assert tokenizer(lines.splitlines()).input_ids == expected


@pytest.mark.parametrize(
    ("name", "content", "given", "message"),
    [
        ("pytorch_model.bin", "version 1 of a pointer", "", "Git LFS pointer"),
        ("tokenizer.json", '{"version": ', "", "the tokenizer of"),
        ("other.safetensors", "", "other.safetensors", "would not take other.safetensors"),
    ],
)
def test_bad_files_are_named(text, tmp_path, capsys, name, content, given, message):
    saved(folder := tmp_path / "hub", text, "BartForConditionalGeneration")
    (folder / name).write_text(content)
    if name.endswith(".bin"):
        (folder / "model.safetensors").unlink()
    out = ("--out", tmp_path / "out")
    assert message in command(capsys, "import", folder / given, out, fails=True)
    assert "is no checkpoint" in command(capsys, "export", folder / name, out, fails=True)


@pytest.mark.slow
def test_an_mbart_that_was_trained_here_goes_out(pairs, text, tmp_path, capsys):
    task = "--task translation_from_pretrained_bart --langs en,es,fr"
    train(pairs, task, BART, "--cpu --batch-size 4 --max-update 1 --save-dir", tmp_path)
    command(capsys, "export", tmp_path / "checkpoint_last.pt", "--out", tmp_path / "out")
    lines = (text / "test.en").read_text().splitlines()
    assert_serves(tmp_path / "checkpoint_last.pt", tmp_path / "out", lines)
    said = command(capsys, "import", tmp_path / "out", "--out", tmp_path / "back")
    assert "--langs en,es,fr" in said
