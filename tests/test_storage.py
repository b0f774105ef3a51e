"""fairseq's naming and pruning, on fsspec's in-memory file system."""

from types import SimpleNamespace

import pytest
import torch
from fairseq import checkpoint_utils
from fairseq.dataclass.configs import CheckpointConfig

from fairseq_tpu.errors import UsageError
from fairseq_tpu.saving import recovery, storage
from fairseq_tpu.saving.writer import Writer, in_background


@pytest.fixture(params=["memory", "disk"])
def folder(request, tmp_path):
    path = f"memory://{tmp_path.name}" if request.param == "memory" else str(tmp_path / "a [b] #c?")
    storage.make_folder(path)
    return path


def test_a_name_appears_only_when_complete(folder):
    path = f"{folder}/file"
    with storage.writing(path) as file:
        file.write(b"old")
        assert not storage.exists(path)
    with pytest.raises(OSError, match="full"), storage.writing(path) as file:
        file.write(b"ne")
        raise OSError("full")
    with storage.reading(path) as file:
        assert file.read() == b"old"
    assert storage.names_in(folder) == ["file"]


def test_saving_pruning_and_falling_back(folder, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        checkpoint_utils, "PathManager", storage.through_storage(checkpoint_utils.PathManager)
    )
    monkeypatch.setattr(
        checkpoint_utils, "save_checkpoint", in_background(checkpoint_utils.save_checkpoint)
    )
    monkeypatch.setattr(checkpoint_utils, "_upgrade_state_dict", lambda state: state)
    cfg = CheckpointConfig(save_dir=folder, save_interval_updates=1, keep_interval_updates=2)
    iterator = SimpleNamespace(epoch=1, end_of_epoch=lambda: False, state_dict=dict)
    trainer = SimpleNamespace(
        writer=Writer(),
        checkpoint_suffix="",
        should_save_checkpoint_on_current_rank=True,
        consolidate_optimizer=lambda: None,
        get_num_updates=lambda: updates,
        snapshot=lambda: {"extra_state": {}, "optimizer_history": [{"num_updates": updates}]},
    )
    for updates in range(1, 12):
        checkpoint_utils.save_checkpoint(cfg, trainer, iterator, abs(updates - 3.0))
    trainer.writer.wait()
    kept = ["checkpoint_1_10.pt", "checkpoint_1_11.pt", "checkpoint_best.pt", "checkpoint_last.pt"]
    assert sorted(storage.names_in(folder)) == kept
    assert "memory:" not in storage.names_in(".")
    assert torch.load(storage.local_path(f"{folder}/{kept[2]}"))["optimizer_history"] == [
        {"num_updates": 3}
    ]

    last = f"{folder}/checkpoint_last.pt"
    for damaged, fallback in [
        (None, kept[3]),
        (kept[3], kept[1]),
        (kept[1], kept[0]),
        (kept[0], kept[2]),
    ]:
        if damaged:
            with storage.writing(f"{folder}/{damaged}") as file:
                file.write(b"PK\x03\x04")
        assert recovery.resumable(last, folder, "") == f"{folder}/{fallback}"
    storage.remove(last)
    assert recovery.resumable(last, folder, "") == f"{folder}/{kept[2]}"
    with pytest.raises(UsageError, match="does not exist"):
        recovery.resumable(f"{folder}/mistyped.pt", folder, "")
    with pytest.raises(UsageError, match="is damaged; copy it again"):
        recovery.resumable(f"{folder}/{kept[0]}", folder, "")


def test_an_unknown_scheme_is_named():
    with pytest.raises(UsageError, match="nowhere://bucket"):
        storage.exists("nowhere://bucket")
