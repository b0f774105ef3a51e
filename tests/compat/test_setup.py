"""The start-up hook, the patch table, and the choice of devices."""

import ast
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import fairseq
import fairseq_cli
import pytest
from fairseq import utils
from omegaconf import OmegaConf
from support.commands import shell

import fairseq_tpu
from fairseq_tpu import patches
from fairseq_tpu.cli.doctor import check_environment
from fairseq_tpu.compat import fairseq_release
from fairseq_tpu.config import job
from fairseq_tpu.errors import UsageError
from fairseq_tpu.machine.chips import count_tpu_chips, generation_of
from fairseq_tpu.xla import runtime


def python(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout


def test_the_hook_is_inert_until_fairseq_is_imported():
    assert (
        python("import sys; print({'torch', 'numpy', 'fairseq', 'hydra'} & set(sys.modules))")
        == "set()\n"
    )


def test_importing_fairseq_changes_nothing_for_other_code():
    code = """
import dataclasses, sys, numpy, torch
before = dataclasses.dataclass, torch.load
import fairseq, fairseq_tpu
fairseq.utils.set_torch_seed(1)
assert (dataclasses.dataclass, torch.load) == before
assert not {"int", "float", "compat"} & set(vars(numpy))
print("torch_xla" in sys.modules, fairseq_tpu.is_active())
"""
    assert python(code).splitlines()[-1] == "False False"


def test_the_checksums_are_the_releases():
    found = fairseq_release.checksums_of(Path(fairseq.__path__[0]).parent)
    assert found == fairseq_release.CHECKSUMS.read_text()


@pytest.mark.slow
def test_another_fairseq_is_named_in_one_line(tmp_path):
    ignored = shutil.ignore_patterns("examples")
    shutil.copytree(fairseq.__path__[0], tmp_path / "fairseq", ignore=ignored)
    shutil.copytree(fairseq_cli.__path__[0], tmp_path / "fairseq_cli")
    (tmp_path / "fairseq/models/mine.py").touch()
    env = {"PYTHONPATH": str(tmp_path)}
    assert "ready to train" in shell("fairseq-tpu doctor --no-self-test", env=env).output
    with (tmp_path / "fairseq/trainer.py").open("a") as file:
        file.write("CHANGED = True\n")
    for command in ("fairseq-tpu doctor", "fairseq-train data --tpu"):
        output = shell(command, env=env, fails=True).output
        assert output.count("is not the release 0.12.2") == 1 and "Traceback" not in output
        assert "differs in fairseq/trainer.py. Run" in output


def ways_to_torch_xla(source):
    """Imports, the function that loads it, its name as a string, and the handles to it."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        names = [getattr(node, key, None) for key in ("module", "name", "attr", "id", "value")]
        found |= {name.partition(".")[0] for name in names if isinstance(name, str)}
    return found & {"torch_xla", "load_tracer", "_XLAC", "_native", "jax"}


def test_only_one_package_reaches_torch_xla_or_jax():
    root = Path(fairseq_tpu.__file__).parent
    outside = {
        str(path.relative_to(root)): ways
        for path in root.rglob("*.py")
        if path.parent.name != "xla" and (ways := ways_to_torch_xla(path.read_text()))
    }
    assert outside == {
        "cli/doctor.py": {"torch_xla", "jax"},  # Their versions.
        "compat/importing.py": {"torch_xla"},  # To keep fairseq from importing it.
        "compat/libraries.py": {"torch_xla"},  # To see whether it is loaded.
        "user_code/foreign.py": {"torch_xla", "jax"},  # To tell their code from a user's.
    }
    for line in ("import torch_xla.core", "library.load_tracer()", "devices._native.f()"):
        assert ways_to_torch_xla(line)


def test_a_script_that_imported_fairseqs_parser_first_takes_our_flags():
    code = """
import sys
from fairseq.options import get_training_parser, parse_args_and_arch
sys.argv[1:] = "data --user-dir fairseq_tpu --arch transformer --pack".split()
print(parse_args_and_arch(get_training_parser()).fairseq_tpu_pack)
"""
    assert python(code).splitlines()[-1] == "True"


def test_every_change_to_fairseq_is_listed():
    code = """
import inspect, sys, fairseq_cli.train, fairseq_tpu
from fairseq_tpu.config import job
from fairseq_tpu import patches
def attributes():
    for name, module in list(sys.modules.items()):
        for key, value in list(vars(module).items()) if name.startswith("fairseq.") else ():
            if name != module.__name__: continue
            yield f"{name}:{key}", value
            if inspect.isclass(value) and value.__module__ == name:
                yield from ((f"{name}:{key}.{k}", v) for k, v in vars(value).items())
before = dict(attributes())
fairseq_tpu.activate()
from fairseq import options
options.parse_args_and_arch(options.get_generation_parser(), "data --tpu --path model.pt".split())
changed = {name for name, value in attributes() if before.get(name, value) is not value}
print(len(changed) > 9, changed - {patch.target for patch in patches.PLUGIN})
"""
    assert python(code).splitlines()[-1] == "True set()"
    with pytest.raises(RuntimeError, match="not listed"), patches.replaced(utils, "item", None):
        pass


@pytest.mark.parametrize(("chips", "extras"), [("false", ["dev"]), ("true", ["dev", "tpu"])])
def test_make_asks_for_libtpu_only_where_there_are_chips(tmp_path, chips, extras):
    root = Path(__file__).parents[2]
    for name in ("Makefile", "pyproject.toml", "fairseq_tpu_startup.pth"):
        shutil.copy(root / name, tmp_path)
    (tmp_path / ".venv").mkdir()
    command = ["make", "-s", "install", f"UV={shutil.which('echo')}", f"HAS_CHIPS={chips}"]
    env = {"PATH": os.environ["PATH"]}
    printed = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    assert re.findall(r"\.\[(.*)\]", printed) == extras
    needed = [
        line for line in metadata.requires("fairseq-tpu") if re.match(r"libtpu|jax\[tpu", line)
    ]
    assert sorted(line.split("'")[-2] for line in needed) == ["plan", "tpu"]


@pytest.mark.parametrize(
    ("environment", "named"),
    [
        ({"TPU_LIBRARY_PATH": "/lib/libtpu.so"}, "TPU_LIBRARY_PATH"),
        ({"TPU_PROCESS_ADDRESSES": "local"}, "TPU_PROCESS_ADDRESSES"),
        ({"TPU_PROCESS_ADDRESSES": "job-0.svc:8471,job-1.svc:8471"}, "environment"),
    ],
)
def test_the_doctor_tells_a_pods_settings_from_harmful_ones(environment, named):
    assert [finding.subject for finding in check_environment(environment, chips=4)] == [named]


def test_chips_are_told_from_googles_other_devices(tmp_path):
    for slot, (vendor, device) in enumerate(
        [("0x1ae0", "0x0063"), ("0x1ae0", "0x0042"), ("0x8086", "0x0063")]
    ):
        (tmp_path / str(slot)).mkdir()
        (tmp_path / str(slot) / "vendor").write_text(vendor + "\n")
        (tmp_path / str(slot) / "device").write_text(device + "\n")
    assert count_tpu_chips(tmp_path) == 1


def test_chips_without_libtpu_are_an_error(monkeypatch):
    monkeypatch.setattr(runtime, "find_spec", lambda name: None)
    for name in ("PJRT_DEVICE", "TPU_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    assert not runtime.wants_tpu(0)
    with pytest.raises(UsageError, match=r"4 TPU chips, but libtpu is not installed.*`tpu` extra"):
        runtime.wants_tpu(4)


def test_the_tracer_leaves_nothing_in_the_environment():
    code = """
import os
from fairseq_tpu.xla import library
before = dict(os.environ)
library.load_tracer()
print(dict(os.environ) == before)
"""
    assert python(code).splitlines()[-1] == "True"


def test_jaxs_names_for_chips():
    kinds = ("cpu", "TPU v3", "TPU v4", "TPU v5 lite", "TPU v5", "TPU v6 lite")
    assert list(map(generation_of, kinds)) == ["", "v3", "v4", "v5e", "v5p", "v6e"]


def replicas(requested):
    cfg = OmegaConf.create({"fairseq_tpu": {"emulate_replicas": 0}})
    cfg.distributed_training = {"distributed_world_size": requested}
    job.settle_replicas(cfg, 8)
    return cfg.fairseq_tpu.emulate_replicas or 8


def test_the_world_size_names_the_replicas_whatever_the_devices():
    assert list(map(replicas, (0, 8, 64, 2, 12))) == [8, 8, 64, 2, 12]
