import csv
import json
import sys
from argparse import Namespace

import pytest
import safetensors.torch
import torch
import transformers
from fairseq.data.encoders.gpt2_bpe import GPT2BPE
from support import hub
from support.commands import refusal, run, train, xla
from support.hub import SENTENCES, command
from support.jobs import ADAM, ROBERTA

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 130,
    "layer_norm_eps": 1e-5,
}


def saved(folder, text, architecture="RobertaForMaskedLM", **options):
    tokenizer = hub.byte_pairs(text)
    if architecture.startswith("XLM"):
        tokenizer = hub.unigrams(text, transformers.XLMRobertaTokenizer)
    options = {**SIZES, "vocab_size": len(tokenizer), **options}
    return hub.save_random(folder, architecture, tokenizer, **options), tokenizer


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("RobertaForMaskedLM", {}),
        ("RobertaForMaskedLM", {"tie_word_embeddings": False}),
        ("XLMRobertaForMaskedLM", {"type_vocab_size": 1}),
        ("RobertaForSequenceClassification", {"id2label": {0: "so so", 1: "bad", 2: "good"}}),
        ("XLMRobertaForSequenceClassification", {"num_labels": 1, "hidden_act": "gelu_new"}),
    ],
)
def test_there_and_back(architecture, options, text, tmp_path, capsys):
    theirs, tokenizer = saved(tmp_path / "hub", text, architecture, **options)
    command(capsys, "import", tmp_path / "hub", "--out", tmp_path / "in")
    moved = (tmp_path / "in").rename(tmp_path / "moved")
    command(capsys, "export", moved / "model.pt", "--out", tmp_path / "out")
    ours, _ = hub.stock_model(moved.rename(tmp_path / "in") / "model.pt")

    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    head = next(iter(ours.classification_heads), None)
    real = slice(None) if head else batch.attention_mask.bool()
    mine = ours(batch.input_ids, classification_head_name=head)[0]
    hub.assert_close(mine[real], theirs(**batch).logits[real])
    hub.assert_prepares_as(capsys, tokenizer, tmp_path / "in", tmp_path)
    hub.assert_same_tensors(tmp_path / "hub", tmp_path / "out")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert (config.architectures, config.id2label) == ([architecture], theirs.config.id2label)
    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert again(SENTENCES, SENTENCES).input_ids == tokenizer(SENTENCES, SENTENCES).input_ids


def test_fairseqs_own_bpe_reads_the_folder_and_a_pooler_is_kept(text, tmp_path, capsys):
    theirs, tokenizer = saved(tmp_path / "hub", text, "RobertaModel")
    said = command(capsys, "import", tmp_path / "hub/model.safetensors", "--out", tmp_path / "in")
    assert "no use for roberta.pooler.dense.bias" in said and "lacks lm_head" in said
    _, task = hub.stock_model(tmp_path / "in/model.pt")
    files = {"gpt2_encoder_json": "encoder.json", "gpt2_vocab_bpe": "vocab.bpe"}
    bpe = GPT2BPE(Namespace(**{flag: str(tmp_path / "in" / x) for flag, x in files.items()}))
    for line in SENTENCES:
        ids = task.source_dictionary.encode_line(bpe.encode(line), add_if_not_exist=False)
        assert [0, *ids.tolist()] == tokenizer(line).input_ids
    command(capsys, "export", tmp_path / "in/model.pt", "--out", tmp_path / "out")
    back = transformers.AutoModel.from_pretrained(tmp_path / "out")
    assert torch.equal(back.pooler.dense.weight, theirs.pooler.dense.weight)

    (tmp_path / "in/transformers").rename(tmp_path / "gone")  # As in fairseq's own releases.
    hub.assert_prepares_as(capsys, tokenizer, tmp_path / "in", tmp_path)
    command(capsys, "export", tmp_path / "in/model.pt", "--out", tmp_path / "rebuilt")
    rebuilt = transformers.AutoTokenizer.from_pretrained(tmp_path / "rebuilt")
    assert rebuilt(SENTENCES).input_ids == tokenizer(SENTENCES).input_ids


@pytest.mark.slow
@pytest.mark.family("classification")
def test_a_served_classifier_has_the_logs_accuracy(text, tmp_path, capsys):
    saved(tmp_path / "hub", text)
    said = command(capsys, "import", tmp_path / "hub", "--out", tmp_path / "in")
    tables = ("--train", text / "train.csv", "--valid", text / "valid.csv")
    data = tmp_path / "data"
    command(capsys, "prepare classification --vocab-from", tmp_path / "in", tables, "--out", data)
    classes = len((data / "label/dict.txt").read_text().splitlines())
    result = train(
        *(data, hub.advice(said, "to fine-tune"), ADAM, xla(2), "--save-dir", tmp_path / "run"),
        f"--num-classes {classes} --batch-size 8 --num-batch-buckets 1 --max-update 30",
    )
    checkpoint = tmp_path / "run/checkpoint_last.pt"
    assert "lm_head" in command(capsys, "export", checkpoint, "--out", tmp_path / "out")
    rows = list(csv.DictReader((text / "valid.csv").open()))
    answers = transformers.pipeline("text-classification", tmp_path / "out")(
        [x["text"] for x in rows]
    )
    right = sum(answer["label"] == row["label"] for answer, row in zip(answers, rows, strict=True))
    assert result.values("valid", "accuracy")[-1] == round(100 * right / len(rows), 1)

    command(capsys, "import", tmp_path / "out", "--out", tmp_path / "back")
    before, after = (hub.stock_model(x)[0] for x in (checkpoint, tmp_path / "back/model.pt"))
    for name, weight in before.named_parameters():
        assert (
            torch.equal(weight, after.get_parameter(name)) or "_weight" in name or "_bias" in name
        )


@pytest.mark.slow
def test_a_model_that_was_pretrained_here_goes_out(monolingual, text, tmp_path, capsys):
    job = (monolingual, ROBERTA, "--cpu --batch-size 4 --max-update 2 --disable-validation")
    train(job, "--save-dir", tmp_path / "run", plugin="")
    command(capsys, "export", tmp_path / "run/checkpoint_last.pt", "--out", tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    lines = (text / "valid.es").read_text().splitlines()
    assert tokenizer(lines).input_ids == [[0, *x] for x in hub.binarized(monolingual / "valid")]
    ours, task = hub.stock_model(tmp_path / "run/checkpoint_last.pt")
    assert tokenizer.mask_token_id == task.mask_idx
    ids = tokenizer(lines[0], return_tensors="pt").input_ids
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out")
    hub.assert_close(ours(ids)[0], theirs(ids).logits)

    train(job, "--encoder-normalize-before --save-dir", tmp_path / "pre", plugin="")
    said = command(
        capsys, "export", tmp_path / "pre/checkpoint_last.pt", "--out", tmp_path / "no", fails=True
    )
    assert "--encoder-normalize-before has no counterpart" in said
    assert not list(tmp_path.glob("*no*"))


@pytest.mark.parametrize(
    ("architecture", "options", "named"),
    [
        ("RobertaForMaskedLM", {"layer_norm_eps": 1e-12}, "layer_norm_eps = 1e-12"),
        ("RobertaForMaskedLM", {"hidden_act": "silu"}, "hidden_act = 'silu'"),
        ("RobertaForMaskedLM", {"auto_map": {"AutoModel": "mine.Model"}}, "own code is never run"),
        ("RobertaForQuestionAnswering", {}, "qa_outputs.bias, qa_outputs.weight"),
        ("BertForMaskedLM", {}, "model_type 'bert'"),
    ],
)
def test_what_has_no_counterpart_is_named(architecture, options, named, text, tmp_path, capsys):
    saved(tmp_path / "hub", text, architecture, **options)
    assert named in command(
        capsys, "import", tmp_path / "hub", "--out", tmp_path / "in", fails=True
    )
    assert [path.name for path in tmp_path.iterdir()] == ["hub"]


def test_a_damaged_folder_is_named(text, tmp_path, capsys):
    saved(folder := tmp_path / "hub", text)

    def error():
        return command(capsys, "import", folder, "--out", tmp_path / "in", fails=True)

    for path in folder.glob("tokenizer*"):
        path.unlink()
    assert "tokenizer" in error()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    assert "lacks weights" in error()
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 8}))
    assert "other shapes" in error()
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:999])
    assert "cannot load" in error()
    (folder / "config.json").unlink()
    assert "no config.json" in error()


def test_an_import_knows_its_dictionary(text, tmp_path, capsys):
    saved(tmp_path / "hub", text)
    command(capsys, "import", tmp_path / "hub", "--out", folder := tmp_path / "in")
    first, second, *rest = (folder / "dict.txt").read_text().splitlines(keepends=True)
    (folder / "dict.txt").write_text("".join([second, first, *rest]))
    said = command(capsys, "export", folder / "model.pt", "--out", tmp_path / "out", fails=True)
    assert "was trained with another" in said


def test_a_wrong_table_cannot_pass(text, tmp_path, capsys, monkeypatch):
    from fairseq_tpu.families.masked_lm.hub import MASKED

    saved(tmp_path / "hub", text)
    query, key = (f"encoder.sentence_encoder.layers.*.self_attn.{x}_proj" for x in "qv")
    names = dict(MASKED.weights)
    monkeypatch.setitem(MASKED.weights, query, names[key])
    monkeypatch.setitem(MASKED.weights, key, names[query])
    assert "differ by" in command(
        capsys, "import", tmp_path / "hub", "--out", tmp_path / "in", fails=True
    )


def test_without_the_extra(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "`hub` extra" in command(capsys, "import org/model --out", tmp_path / "in", fails=True)


@pytest.mark.slow
def test_other_files_are_not_called_damaged(monolingual, text, tmp_path):
    saved(folder := tmp_path / "hub", text)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    torch.save(weights, folder / "pytorch_model.bin")
    job, fix = (monolingual, ROBERTA, "--cpu --batch-size 4"), f"fairseq-tpu import {folder} --out"
    for name in ("model.safetensors", "pytorch_model.bin", "."):
        said = refusal(job, "--finetune-from-model", folder / name)
        assert "not a fairseq checkpoint" in said and fix in said
    validation = (
        monolingual,
        "--task masked_lm --batch-size 4 --path",
        folder / "pytorch_model.bin",
    )
    assert fix in run("validate", *validation, fails=True).output
