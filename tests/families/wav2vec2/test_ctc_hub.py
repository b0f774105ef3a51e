"""Every kind of CTC model through `transcribe` and `export`, and alphabets through `import`."""

import json
import shutil
from argparse import Namespace
from pathlib import Path

import fairseq
import pytest
import soundfile
import torch
import transformers
from fairseq.data.data_utils import post_process
from support import hub
from support.commands import shell
from support.hub import command
from support.jobs import WAVEFORM

CTC = "--task audio_finetuning --labels ltr --criterion ctc --arch wav2vec_ctc"
WAV2VEC = "--task audio_pretraining --arch wav2vec2"
CONFORMER = f"{WAV2VEC} --layer-type conformer --depthwise-conv-kernel-size 5"
DATA2VEC = "--task audio_pretraining --arch data2vec_audio --pos-conv-depth 2"
HUBERT = "--task hubert_pretraining --arch hubert --labels \"['km']\" --label-rate 50"
HUBERT_CTC = (
    "--task hubert_pretraining --fine-tuning --labels \"['ltr']\" --criterion ctc --arch hubert_ctc"
)
OWN_TASK = """
from fairseq.tasks import audio_finetuning as stock, register_task

@register_task("own_finetuning", dataclass=stock.AudioFinetuningConfig)
class Own(stock.AudioFinetuningTask):
    pass
"""


@pytest.fixture
def paths(clips):
    return sorted((clips.parent / "audio").glob("*.*"))[:3]


def fine_tuned(folder, clips, pretraining, flags=CTC):
    """Returns the model and its task. The data that it was trained on is gone."""
    if "data2vec" in pretraining:
        examples = Path(fairseq.__file__).parent / "examples/data2vec"
        fairseq.utils.import_user_module(Namespace(user_dir=str(examples)))
    data = shutil.copytree(clips, folder / "data")
    hub.untrained(folder / "encoder.pt", data, WAVEFORM, pretraining)
    found = hub.untrained(folder / "model.pt", data, flags, "--w2v-path", folder / "encoder.pt")
    shutil.rmtree(data)
    return found


def stock_texts(model, letters, paths, style="letter"):
    texts = []
    for path in paths:
        sound = torch.from_numpy(soundfile.read(path, dtype="float32")[0])
        scores = model.get_normalized_probs(model(source=sound[None], padding_mask=None), True)
        best = [n for n in scores[:, 0].argmax(dim=-1).unique_consecutive().tolist() if n]
        texts.append(post_process(letters.string(best), style).split())
    assert all(texts)
    return texts


def transcribed(output):
    return [line.split("\t")[1].split() for line in output.splitlines() if "\t" in line]


def assert_both_commands_agree(capsys, folder, model, letters, paths, *flags):
    expected = stock_texts(model, letters, paths)
    job = (folder / "model.pt", flags)
    assert transcribed(command(capsys, "transcribe --generate-on-host", job, paths)) == expected
    command(capsys, "export", job, "--out", folder / "out")
    theirs = transformers.AutoModelForCTC.from_pretrained(folder / "out")
    processor = transformers.AutoProcessor.from_pretrained(folder / "out")
    sound = processor(soundfile.read(paths[0])[0], sampling_rate=16000, return_tensors="pt")
    ours = model.get_normalized_probs(model(source=sound.input_values, padding_mask=None), True)
    hub.assert_close(ours.transpose(0, 1), theirs(**sound).logits.log_softmax(dim=-1))
    ids = list(range(4, len(letters)))
    assert processor.decode(ids) == post_process(letters.string(ids), "letter")
    return expected


@pytest.mark.parametrize(
    ("pretraining", "flags"),
    [
        pytest.param(
            f"{DATA2VEC} --extractor-mode layer_norm",
            f"{CTC} --blank-weight 0.5",
            marks=pytest.mark.family("data2vec"),
        ),
        (f"{CONFORMER} --attn-type espnet --pos-enc-type rel_pos", CTC),
        (f"{CONFORMER} --attn-type espnet --pos-enc-type rope --layer-norm-first", CTC),
    ],
)
def test_without_the_pretraining_file(pretraining, flags, clips, paths, tmp_path, capsys):
    model, task = fine_tuned(tmp_path, clips, pretraining, flags)
    (tmp_path / "encoder.pt").unlink()
    assert_both_commands_agree(capsys, tmp_path, model, task.target_dictionary, paths)


@pytest.mark.family("hubert")
def test_hubert(clips, paths, tmp_path, capsys):
    model, task = fine_tuned(tmp_path, clips, HUBERT, HUBERT_CTC)
    expected = assert_both_commands_agree(capsys, tmp_path, model, task.target_dictionary, paths)
    (tmp_path / "encoder.pt").unlink()
    said = command(
        capsys, "transcribe --generate-on-host", tmp_path / "model.pt", paths, fails=True
    )
    assert "does not hold its encoder's options" in said

    state = torch.load(tmp_path / "model.pt", weights_only=False)
    del state["task_state"]
    state["cfg"]["model"]["w2v_args"] = hub.plain_config(model.cfg.w2v_args)
    torch.save(state, tmp_path / "model.pt")
    job = ("transcribe --generate-on-host", tmp_path / "model.pt", paths)
    assert "dict.ltr.txt" in command(capsys, job, fails=True)
    assert transcribed(command(capsys, job, "--data", clips)) == expected


@pytest.mark.slow
def test_a_task_of_a_user_dir(clips, paths, tmp_path):
    (folder := tmp_path / "mine").mkdir()
    (folder / "__init__.py").write_text(OWN_TASK)
    model, task = fine_tuned(tmp_path, clips, WAV2VEC)
    state = torch.load(tmp_path / "model.pt", weights_only=False)
    state["cfg"]["task"]["_name"] = "own_finetuning"
    torch.save(state, tmp_path / "model.pt")
    job = ("fairseq-tpu transcribe", tmp_path / "model.pt", paths, "--data", clips)
    assert "give its --user-dir" in shell(job, fails=True).output
    found = transcribed(shell(job, "--user-dir", folder).output)
    assert found == stock_texts(model, task.target_dictionary, paths)


def test_a_file_of_2020_with_its_letters_beside_it(clips, paths, tmp_path, capsys):
    model, task = fine_tuned(tmp_path, clips, WAV2VEC)
    state = torch.load(tmp_path / "model.pt", weights_only=False)
    args = hub.parsed("/authors/data", CTC, "--w2v-path /authors/encoder.pt")
    args.task, args.w2v_args = "audio_pretraining", hub.parsed("/authors/audio", WAVEFORM, WAV2VEC)
    old = {"args": args, "extra_state": {}, **{x: state[x] for x in ("model", "optimizer_history")}}
    torch.save(old, tmp_path / "model.pt")
    shutil.copy(clips / "dict.ltr.txt", tmp_path)
    assert_both_commands_agree(capsys, tmp_path, model, task.target_dictionary, paths)


@pytest.mark.parametrize(
    ("kind", "symbols", "settings"),
    [
        ("CTC", (*"ABCDEF ", "[UNK]", "[PAD]"), {"do_lower_case": True}),
        ("PhonemeCTC", ("[PAD]", "[UNK]", "a", "ai", "i", "sh", "s", "h"), {"do_phonemize": False}),
    ],
)
def test_an_import_spells_as_their_tokenizer_does(kind, symbols, settings, paths, tmp_path, capsys):
    (vocab := tmp_path / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(symbols)}))
    tokenizer = getattr(transformers, f"Wav2Vec2{kind}Tokenizer")(
        str(vocab), pad_token="[PAD]", unk_token="[UNK]", **settings
    )
    extractor = transformers.Wav2Vec2FeatureExtractor()
    # Such a config is common: its pad_token_id is not the tokenizer's.
    sizes = hub.SPEECH | {"vocab_size": len(symbols), "pad_token_id": 3}
    theirs = hub.save_random(tmp_path / "hub", "Wav2Vec2ForCTC", tokenizer, extractor, **sizes)
    theirs.lm_head.bias.data[tokenizer.unk_token_id] = -9
    theirs.save_pretrained(tmp_path / "hub")
    sound = extractor(soundfile.read(paths[0])[0], sampling_rate=16000, return_tensors="pt")
    expected = tokenizer.decode(theirs(**sound).logits[0].argmax(dim=-1))

    command(capsys, "import", tmp_path / "hub", "--out", tmp_path / "in")
    output = command(capsys, "transcribe --generate-on-host", tmp_path / "in/model.pt", paths[0])
    assert transcribed(output) == [expected.split()] and len(expected) > 9
    command(capsys, "export", tmp_path / "in/model.pt", "--out", tmp_path / "out")
    served = transformers.pipeline("automatic-speech-recognition", tmp_path / "out")
    assert served(soundfile.read(paths[0])[0])["text"] == expected


@pytest.mark.parametrize(
    ("style", "symbols"), [("sentencepiece", "▁a b ▁ ▁cd"), ("@@ ", "a@@ b c@@ de")]
)
def test_subwords_go_out_as_fairseq_joins_them(style, symbols, tmp_path):
    from fairseq_tpu.families.speech.hub_letters import export_letters

    letters = fairseq.data.Dictionary()
    ids = letters.encode_line(symbols, append_eos=False).tolist()
    export_letters(letters, style, tmp_path).save_pretrained(tmp_path)
    spelt = transformers.AutoTokenizer.from_pretrained(tmp_path).decode(ids)
    assert spelt == post_process(symbols, style)
