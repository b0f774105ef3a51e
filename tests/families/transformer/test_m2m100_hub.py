"""M2M-100 and NLLB, and mBART-50 where it is alike, as tiny models of their classes."""

import json
import re
import shutil
from pathlib import Path

import huggingface_hub.constants
import pytest
import safetensors.torch
import torch
import transformers
from support import hub
from support.commands import run, shell
from support.hub import PAIRS, command
from support.jobs import PRE_NORM, TRANSFORMER

RECIPE = Path(__file__).parents[3] / "recipes/mbart_finetune.sh"
CLASSES = {"m2m100": "M2M100Tokenizer", "nllb": "NllbTokenizer", "mbart50": "MBart50Tokenizer"}


def lines_of(text, language):
    return (text / f"test.{language}").read_text().splitlines()


def theirs(folder, pair=(None, None)):
    languages = {"src_lang": pair[0], "tgt_lang": pair[1]} if pair[0] else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **languages)
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder), tokenizer


@pytest.mark.parametrize("kind", ["m2m100", "nllb"])
def test_there_and_back(kind, text, tmp_path, capsys):
    (folder, _), original = hub.imported(text, kind), hub.published(text, kind)
    (model, tokenizer), (ours, _) = theirs(original), hub.stock_model(folder / "model.pt")
    ids = tokenizer(hub.SENTENCES[0], return_tensors="pt").input_ids
    hub.assert_close(ours(ids, None, ids.roll(1))[0], model(ids, labels=ids).logits)
    hub.assert_prepares_as(capsys, tokenizer, folder, tmp_path)
    command(capsys, "export", folder / "model.pt", "--out", tmp_path / "out")
    hub.assert_same_tensors(original, tmp_path / "out")
    _, again = theirs(tmp_path / "out")
    assert type(again).__name__ == CLASSES[kind]
    assert again(hub.SENTENCES).input_ids == tokenizer(hub.SENTENCES).input_ids


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["m2m100", "nllb"])
def test_the_printed_flags_translate_as_transformers_does(kind, text):
    (folder, said), (source, target) = hub.imported(text, kind), PAIRS[kind]
    job = (folder, hub.advice(said, "to generate"), "-s", source, "-t", target)
    output = run("interactive", job, "--beam 1 --max-len-b 9 --input", text / "test.en").output
    model, tokenizer = theirs(hub.published(text, kind), PAIRS[kind])
    written = model.generate(
        **tokenizer(lines_of(text, "en"), padding=True, return_tensors="pt"),
        forced_bos_token_id=tokenizer(text_target="").input_ids[0],
        max_new_tokens=9,
    )
    _, task = hub.stock_model(folder / "model.pt")
    expected = [task.target_dictionary.string(ids[2:]) for ids in written]
    assert re.findall(r"^H-\d+\t\S+\t(.*)", output, re.M) == expected
    assert len(set(expected)) > 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", PAIRS)
def test_the_recipe_frames_as_the_published_tokenizer(kind, text, tmp_path, capsys):
    (folder, _), sides = hub.imported(text, kind), (lines_of(text, "en"), lines_of(text, "es"))
    data = hub.prepare_pair(capsys, folder, *sides, PAIRS[kind], tmp_path / "data")
    job = (RECIPE, data, f"--finetune-from-model={folder}/model.pt")
    flags = shell(*job, env={"FAIRSEQ_TRAIN": "echo"}).output
    flags = re.sub(r"--(user-dir \S+|tpu|pack|bf16|adam-betas \(.*?\))", "", flags)
    ours, task = hub.untrained(tmp_path / "model.pt", flags)
    ours.load_state_dict(hub.stock_model(folder / "model.pt")[0].state_dict())
    task.load_dataset("test")
    batch = task.dataset("test").collater([task.dataset("test")[0]])
    model, tokenizer = theirs(hub.published(text, kind), PAIRS[kind])
    inputs = tokenizer(sides[0][0], text_target=sides[1][0], return_tensors="pt")
    assert batch["net_input"]["src_tokens"].tolist() == inputs.input_ids.tolist()
    assert batch["target"].tolist() == inputs.labels.tolist()
    # Given labels, their model makes the decoder's input as it does in training.
    hub.assert_close(ours(**batch["net_input"])[0], model(**inputs).logits)

    command(capsys, "export", tmp_path / "model.pt", "--out", tmp_path / "out")
    model, served = theirs(tmp_path / "out")
    assert type(served).__name__ == CLASSES[kind]
    assert served(sides[0], text_target=sides[1]) == tokenizer(sides[0], text_target=sides[1])
    assert model.generation_config.forced_bos_token_id == inputs.labels[0, 0]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("tokenizer_config.json", {"legacy_behaviour": True}, "set legacy_behaviour to false"),
        ("config.json", {"decoder_start_token_id": 0}, "decoder_start_token_id = 0"),
    ],
)
def test_another_framing_is_refused(name, changes, message, text, tmp_path, capsys):
    edit(shutil.copytree(hub.published(text, "nllb"), tmp_path / "hub") / name, **changes)
    job = ("import", tmp_path / "hub", "--out", tmp_path / "in")
    assert message in command(capsys, job, fails=True)


@pytest.mark.slow
def test_a_transformer_without_tags_or_ties_comes_back(pairs, tmp_path, capsys):
    untied = TRANSFORMER.replace("--share-all-embeddings", PRE_NORM)
    ours, _ = hub.untrained(tmp_path / "model.pt", pairs, untied)
    command(capsys, "export", tmp_path / "model.pt", "--out", tmp_path / "out")
    command(capsys, "import", tmp_path / "out", "--out", tmp_path / "in")
    back, _ = hub.stock_model(tmp_path / "in/model.pt")
    ids = torch.tensor([[7, 8, 9, 2]])
    hub.assert_close(back(ids, None, ids.roll(1))[0], ours(ids, None, ids.roll(1))[0])


def test_a_revision_gives_its_own_weights_and_tokenizer(text, tmp_path, capsys, monkeypatch):
    """From a cache in the hub's layout. The old commit also has the sines that were once saved."""
    home = tmp_path / "cache/models--some--model"
    (home / "refs").mkdir(parents=True)
    for name, kind, commit in (("main", "nllb", "a" * 40), ("old", "m2m100", "b" * 40)):
        (home / "refs" / name).write_text(commit)
        path = shutil.copytree(hub.published(text, kind), home / "snapshots" / commit)
    weights = safetensors.torch.load_file(path / "model.safetensors")
    weights["model.encoder.embed_positions.weights"] = torch.ones(4, 16)
    safetensors.torch.save_file(weights, path / "model.safetensors")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "b" * 40 in command(capsys, "import some/model --revision old --out", tmp_path / "in")
    ours, task = hub.stock_model(tmp_path / "in/model.pt")
    assert torch.equal(ours.encoder.embed_tokens.weight, weights["model.shared.weight"])
    assert "__en__" in task.source_dictionary
    for name, message in (("some/model", "cannot get --revision new"), (path, "is a folder")):
        job = ("import", name, "--revision new --out", tmp_path / "no")
        assert message in command(capsys, job, fails=True)
