import pytest
import torch
import transformers
from support import hub
from support.commands import train
from support.hub import command
from support.jobs import ADAM

JOB = f"{ADAM} --cpu --batch-size 2 --max-update 1 --disable-validation --num-workers 0"
SOUND = torch.randn(2, 9000, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("architecture", "options"), [("HubertModel", {}), ("HubertForCTC", hub.LARGE_SPEECH)]
)
def test_there_and_back(architecture, options, tmp_path, capsys):
    theirs, _ = hub.saved_speech_model(tmp_path / "hub", architecture, **options)
    command(capsys, "import", tmp_path / "hub", "--out", tmp_path / "in")
    ours, _ = hub.stock_model(tmp_path / "in/model.pt")
    if architecture == "HubertModel":
        mine = ours.extract_features(SOUND)[0]
    else:
        mine = ours(source=SOUND, padding_mask=None)["encoder_out"].transpose(0, 1)
    hub.assert_close(mine, theirs(SOUND)[0])
    command(capsys, "export", tmp_path / "in/model.pt", "--out", tmp_path / "out")
    hub.assert_same_tensors(tmp_path / "hub", tmp_path / "out")


@pytest.mark.slow
def test_the_printed_flags_train_and_the_units_head_survives(clips, tmp_path, capsys):
    hub.saved_speech_model(tmp_path / "hub", "HubertModel")
    said = command(capsys, "import", tmp_path / "hub", "--out", tmp_path / "in")
    train(clips, hub.advice(said, "to fine-tune"), JOB, "--save-dir", tmp_path / "ctc")
    command(capsys, "export", tmp_path / "ctc/checkpoint_last.pt", "--out", tmp_path / "served")
    served = transformers.pipeline("automatic-speech-recognition", tmp_path / "served")
    assert served(SOUND[0].numpy())["text"]

    train(clips, hub.advice(said, "to go on"), JOB, "--mask-length 2 --save-dir", tmp_path)
    said = command(capsys, "export", tmp_path / "checkpoint_last.pt", "--out", tmp_path / "out")
    assert "label_embs_concat" in said
    command(capsys, "import", tmp_path / "out", "--out", tmp_path / "back")
    before, after = (
        hub.stock_model(tmp_path / x)[0] for x in ("checkpoint_last.pt", "back/model.pt")
    )
    torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=0)
