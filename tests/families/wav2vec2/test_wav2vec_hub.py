import pytest
import soundfile
import torch
import transformers
from support import hub
from support.commands import refusal, shell, train
from support.hub import command
from support.jobs import ADAM, WAV2VEC

JOB = "--cpu --batch-size 2 --max-update 1 --disable-validation --num-workers 0"
SOUND = torch.randn(2, 9000, generator=torch.Generator().manual_seed(0))


def assert_same_vectors(ours, theirs):
    its, context = theirs(SOUND), ours(SOUND, mask=False, features_only=True)["x"]
    hub.assert_close(ours.final_proj(context), its.projected_states)
    hub.assert_close(ours.project_q(ours.quantize(SOUND)[0]), its.projected_quantized_states)


@pytest.mark.parametrize("options", [{}, hub.LARGE_SPEECH])
def test_pretrained_there_and_back(options, tmp_path, capsys):
    sizes = {"codevector_dim": 12, "proj_codevector_dim": 10, "num_codevectors_per_group": 6}
    theirs, _ = hub.saved_speech_model(
        tmp_path / "hub", "Wav2Vec2ForPreTraining", **sizes, **options
    )
    command(capsys, "import", tmp_path / "hub", "--out", tmp_path / "in")
    assert_same_vectors(hub.stock_model(tmp_path / "in/model.pt")[0], theirs)
    command(capsys, "export", tmp_path / "in/model.pt", "--out", tmp_path / "out")
    hub.assert_same_tensors(tmp_path / "hub", tmp_path / "out")


def test_ctc_there_and_back(tmp_path, capsys):
    theirs, processor = hub.saved_speech_model(tmp_path / "hub", "Wav2Vec2ForCTC")
    command(capsys, "import", tmp_path / "hub", "--out", tmp_path / "in")
    ours, _ = hub.stock_model(tmp_path / "in/model.pt")
    logits = ours(source=SOUND, padding_mask=None)["encoder_out"].transpose(0, 1)
    hub.assert_close(logits, theirs(SOUND).logits)
    command(capsys, "export", tmp_path / "in/model.pt", "--out", tmp_path / "out")
    hub.assert_same_tensors(tmp_path / "hub", tmp_path / "out")
    again = transformers.AutoProcessor.from_pretrained(tmp_path / "out")
    assert again.tokenizer.get_vocab() == processor.tokenizer.get_vocab()
    assert again.feature_extractor.do_normalize


@pytest.mark.slow
def test_an_alphabet_with_the_blank_last_transcribes_on_the_devices(speech, tmp_path, capsys):
    symbols = (*"abcdefg|", "[UNK]", "[PAD]")
    theirs, processor = hub.saved_speech_model(tmp_path / "hub", "Wav2Vec2ForCTC", symbols)
    with torch.no_grad():
        theirs.lm_head.bias[-2] = -9
    theirs.save_pretrained(tmp_path / "hub")
    assert "renumbered" in command(capsys, "import", tmp_path / "hub", "--out", tmp_path / "in")
    paths, expected = sorted((speech.parent / "audio").glob("*.*"))[:5], []
    for path in paths:
        sound = processor(soundfile.read(path)[0], sampling_rate=16000, return_tensors="pt")
        said = processor.decode(theirs(sound.input_values).logits[0].argmax(dim=-1))
        expected.append([str(path), *said.split()])
    flags = "--tpu --distributed-world-size 2"
    output = shell("fairseq-tpu transcribe", flags, tmp_path / "in/model.pt", paths).output
    assert [line.split() for line in output.splitlines()[-5:]] == expected
    assert all(len(words) > 1 for words in expected)


@pytest.mark.slow
def test_fine_tuning_keeps_the_models_letters(speech, tmp_path, capsys):
    hub.saved_speech_model(tmp_path / "hub", "Wav2Vec2ForCTC")
    said = command(capsys, "import", tmp_path / "hub", "--out", tmp_path / "in")
    flags = (hub.advice(said, "to fine-tune"), ADAM, JOB)
    assert "--vocab-from" in refusal(speech, flags)
    raw = (speech.parent / "audio", "--transcripts", speech.parent / "transcripts.tsv")
    command(
        capsys, "prepare audio", raw, "--vocab-from", tmp_path / "in", "--out", tmp_path / "data"
    )
    train(tmp_path / "data", flags, "--save-dir", tmp_path, plugin="")
    command(capsys, "export", tmp_path / "checkpoint_last.pt", "--out", tmp_path / "out")
    letters = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab()
    assert tuple(sorted(letters, key=letters.get)) == hub.LETTERS
    assert len(train(speech, hub.advice(said, "another alphabet"), ADAM, JOB).raw()) == 1


@pytest.mark.slow
def test_a_model_that_was_pretrained_here_goes_out_and_in(speech, tmp_path, capsys):
    train(speech, WAV2VEC, JOB, "--save-dir", tmp_path)
    command(capsys, "export", tmp_path / "checkpoint_last.pt", "--out", tmp_path / "out")
    theirs = transformers.AutoModelForPreTraining.from_pretrained(tmp_path / "out")
    assert_same_vectors(hub.stock_model(tmp_path / "checkpoint_last.pt")[0], theirs)
    said = command(capsys, "import", tmp_path / "out", "--out", tmp_path / "in")
    for purpose in ("to fine-tune", "to go on"):
        assert (
            len(train(speech, hub.advice(said, purpose), ADAM, JOB, "--mask-length 2").raw()) == 1
        )
