"""`gs://`, through gcsfs and an emulator on loopback."""

import socket
from http import HTTPStatus

import pytest
import torch
from fairseq.dataclass.configs import CheckpointConfig
from gcp_storage_emulator import server
from omegaconf import OmegaConf
from support.commands import LOGGING, PLUGIN, Started, reference, refusal, train
from support.jobs import ONE_SHAPE, TRANSLATION

from fairseq_tpu.saving import recovery, storage

JOB = f"{TRANSLATION} {ONE_SHAPE} {reference(1)} --disable-validation --num-workers 1"
SAVING = "--save-interval-updates 2 --keep-interval-updates 2 --save-dir gs://bucket/run"


class Bucket:
    def __init__(self):
        self.status, self.requests = None, []

    def answer(self, stock, router, method):
        request = router._request_handler
        self.requests.append((request.path, request.headers.get("Range")))
        if self.status is None:
            return stock(router, method)
        request.rfile.read(int(request.headers.get("Content-Length", 0)))
        response = server.Response(request)
        response.status = self.status
        return response.close()


@pytest.fixture
def bucket(monkeypatch):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    served, stock = Bucket(), server.Router.handle
    served.env = {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}"}
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", served.env["STORAGE_EMULATOR_HOST"])
    monkeypatch.setattr(server.Router, "handle", lambda *args: served.answer(stock, *args))
    with server.create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket"):
        yield served


@pytest.mark.slow
def test_a_run_saves_prunes_resumes_and_outlasts_an_outage(bucket, pairs):
    whole = train(pairs, JOB, "--max-update 12 --no-save")
    train(pairs, JOB, SAVING, "--max-update 6", env=bucket.env)
    bucket.requests.clear()
    started = Started(
        "train", PLUGIN, LOGGING, pairs, JOB, SAVING, "--max-update 12", env=bucket.env
    )
    started.wait_for("Loaded checkpoint")
    bucket.status = HTTPStatus.SERVICE_UNAVAILABLE
    started.wait_for("trying again in")  # By then gcsfs has given up.
    bucket.status = None
    result = started.result()
    assert (result.status, result.raw()) == (0, whole.raw()[6:])
    kept = ["checkpoint_1_10.pt", "checkpoint_1_12.pt", "checkpoint_last.pt"]
    assert sorted(storage.names_in("gs://bucket/run")) == kept


@pytest.mark.slow
def test_a_refused_login_is_one_line(bucket, pairs):
    bucket.status = HTTPStatus.UNAUTHORIZED
    assert "401; check the URL, credentials" in refusal(pairs, JOB, SAVING, env=bucket.env)


def test_a_checkpoint_goes_up_in_one_piece_and_comes_down_once(bucket):
    state = {"optimizer_history": [{"num_updates": 1}], "extra_state": {}, "x": torch.zeros(2**22)}
    path = "gs://bucket/run/checkpoint_last.pt"
    storage.write(path, lambda file: torch.save(state, file))
    assert len(bucket.requests) == 2, "one to begin, and one for all 16 MiB"
    cfg = OmegaConf.structured(CheckpointConfig(save_dir="gs://bucket/run"))
    assert recovery.choose_start(cfg, "", "digest").path == path
    bucket.requests.clear()
    assert torch.load(storage.local_path(path))["x"].shape == (2**22,)
    assert not [address for address, _ in bucket.requests if "alt=media" in address]


def test_gcsfs_opens_no_grpc_channel_for_workers_to_inherit(bucket):
    assert storage.ask("gs://bucket", lambda system, name: type(system).__name__) == "GCSFileSystem"
