"""A second start compiles nothing, and a fault of the cache costs no more than a compile."""

import os
import re
import stat

import pytest
from support.commands import TEST_PLUGIN, train, xla
from support.jobs import ONE_SHAPE, TRANSLATION

from fairseq_tpu.xla import compile_cache
from fairseq_tpu.xla.compile_cache import CompileCache

KEYS = [str(digit) * 64 for digit in range(4)]


@pytest.mark.slow
def test_a_second_start_has_the_same_losses_and_another_job_other_graphs(pairs, tmp_path):
    def start(*flags, habit=""):
        job = (pairs, TRANSLATION, ONE_SHAPE, xla(2), "--arch habitual --max-update 3 --no-save")
        env = {"XDG_CACHE_HOME": str(tmp_path), "HABIT": habit}
        return train(job, flags, plugin=TEST_PLUGIN, env=env)

    first, second = start(), start()
    count = first.graphs()[0]
    assert re.findall(r"graph (\d of \d) is", first.output) == [
        f"{number + 1} of {count}" for number in range(count)
    ]
    assert second.compiled() == 0 and second.raw() == first.raw()
    folder = tmp_path / "fairseq_tpu/graphs"
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())}
    assert modes == {0o700, 0o600}

    smoother = start("--disable-validation --label-smoothing 0.2")
    assert smoother.compiled() == 0, "a number is an argument of the graph"
    assert (
        smoother.raw()
        == start("--label-smoothing 0.2 --disable-validation --compile-cache off").raw()
        != first.raw()
    )
    other_code = start("--disable-validation", habit="branches")
    assert other_code.raw()[:2] == first.raw()[:2] and other_code.raw()[2] != first.raw()[2]
    assert other_code.compiled() == 1


@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_what_is_written_is_read(tmp_path, place):
    cache = CompileCache.open(str(tmp_path) if place == "folder" else f"memory:/{tmp_path}")
    assert cache.read(KEYS[0]) is None
    cache.write(KEYS[0], b"graph")
    assert cache.read(KEYS[0]) == b"graph"


@pytest.mark.parametrize("damage", [lambda x: x[:-1], lambda x: b"", lambda x: x[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss(tmp_path, caplog, damage):
    cache = CompileCache.open(str(tmp_path))
    cache.write(KEYS[0], b"graph")
    (path,) = tmp_path.iterdir()
    (tmp_path / f"{KEYS[1]}.graph").write_bytes(path.read_bytes())
    path.write_bytes(damage(path.read_bytes()))
    assert cache.read(KEYS[0]) is cache.read(KEYS[1]) is None
    assert caplog.text.count("is damaged") == 2


def test_the_least_recently_used_go_and_other_files_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "MOST_BYTES", 3500)
    cache = CompileCache.open(str(tmp_path))
    (tmp_path / "notes.graph").write_bytes(bytes(9000))
    for age, key in enumerate(KEYS[:3]):
        cache.write(key, os.urandom(1000))
        os.utime(tmp_path / f"{key}.graph", (age + 1, age + 1))
    cache.read(KEYS[0])
    cache.write(KEYS[3], os.urandom(1000))
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == [*"023n"]


def test_a_folder_that_others_can_write_is_not_used(tmp_path, caplog):
    tmp_path.chmod(0o777)
    assert CompileCache.open(str(tmp_path)) is None
    assert "others can write" in caplog.text


def test_a_home_that_cannot_be_written_costs_only_the_cache(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert CompileCache.open(None) is None
    assert "the next start will compile again" in caplog.text
