import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor

import pytest
from hypothesis import settings

from fairseq_tpu.families import BUILT_IN
from fairseq_tpu.machine.chips import count_tpu_chips

if not count_tpu_chips():
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# Without a token, gcsfs would ask a cloud metadata server for one.
os.environ["FSSPEC_GS"] = os.environ["FSSPEC_GCS"] = '{"token": "anon", "project": "test"}'
# Each of the many processes would otherwise compile torch's sources anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")])
)

pytest.register_assert_rewrite("support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """All runs share one compile cache, which is not the user's. Workers inherit it."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["XDG_CACHE_HOME"] = folder.name


def pytest_ignore_collect(collection_path):
    """A family's own tests leave with it."""
    if collection_path.parent.name == "families" and collection_path.is_dir():
        return collection_path.name not in BUILT_IN or None
    return None


def pytest_runtest_setup(item):
    for mark in item.iter_markers("family"):
        if mark.args[0] not in BUILT_IN:
            pytest.skip(f"there is no family {mark.args[0]}")


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    import demo_text

    folder = tmp_path_factory.mktemp("text")
    demo_text.write(folder, {"train": 600, "valid": 40, "test": 6}, most_clauses=3)
    return folder


@pytest.fixture(scope="session")
def prepare(tmp_path_factory):
    from support.commands import words

    from fairseq_tpu.cli.main import main

    def prepared(kind, text, *flags, suffix=""):
        out = tmp_path_factory.mktemp(kind) / "data"
        splits = [(f"--{split}", text / f"{split}{suffix}") for split in ("train", "valid", "test")]
        assert main(words("prepare", kind, splits, "--out", out, *flags)) == 0
        return out

    return prepared


@pytest.fixture(scope="session")
def multilingual(prepare, text):
    return prepare("multilingual", text, "--langs en,es,fr --vocab-size 400")


@pytest.fixture(scope="session")
def pairs(prepare, text, multilingual):
    return prepare("translation", text, "-s en -t es --vocab-from", multilingual)


@pytest.fixture(scope="session")
def monolingual(prepare, text, multilingual):
    return prepare("monolingual", text, "--vocab-from", multilingual, suffix=".es")


@pytest.fixture
def own_pairs(pairs, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(pairs, tmp_path / "data")


@pytest.fixture(scope="session")
def speech(request):
    if "wav2vec2" not in BUILT_IN:
        pytest.skip("there is no wav2vec 2.0")
    return request.getfixturevalue("clips")


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """Manifests, letters and units of made-up speech."""
    import demo_audio

    from fairseq_tpu.families.speech.preparing import prepare_audio

    folder = tmp_path_factory.mktemp("speech")
    demo_audio.write(folder, 150)
    prepare_audio(folder / "audio", folder / "data", folder / "transcripts.tsv", 10, 16000)
    demo_audio.write_units(folder / "data")
    return folder / "data"


@pytest.fixture(scope="session")
def made_up(tmp_path_factory):
    """The text of the documented commands."""
    from documented import made_up_data

    folder = tmp_path_factory.mktemp("made_up")
    made_up_data.write_text(folder)
    return folder


@pytest.fixture(scope="module")
def elsewhere():
    """Calls a function in one other process, where the plugin may change fairseq."""
    from support.preloaded import CONTEXT

    # A multiprocessing pool would wait for ever if the function exited.
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()
