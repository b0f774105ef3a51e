"""Run fairseq's commands, each in a process of its own, and read what they print."""

import atexit
import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support.preloaded import CONTEXT, start_with_tracer

PLUGIN = "--user-dir fairseq_tpu"
TEST_PLUGIN = ["--user-dir", Path(__file__).parents[1] / "user_plugin"]
FAULTY = ["--user-dir", Path(__file__).parents[1] / "faulty_plugin"]
LOGGING = "--log-format json --log-interval 1"
TIMEOUT = 900
OPTIMISED = {"XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false"}
"""For a run whose updates take longer than its compiles."""


def words(*parts):
    """Strings are split as a shell would; paths and numbers stay one word."""
    found = []
    for part in parts:
        if isinstance(part, list | tuple):
            found += words(*part)
        else:
            found += shlex.split(part) if isinstance(part, str) else [str(part)]
    return found


def xla(devices=8):
    return f"--tpu --distributed-world-size {devices}"


def reference(replicas=8):
    return f"--cpu --emulate-replicas {replicas}"


def gloo_ranks(count, folder, *parts):
    """As many processes as there would be GPUs. Returns the first one's run."""
    flags = (
        f"--cpu --distributed-world-size {count} --distributed-no-spawn --distributed-backend gloo "
        f"--ddp-backend legacy_ddp --distributed-init-method file://{tempfile.mkdtemp(dir=folder)}/at"
    )
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        Started("train", LOGGING, *parts, flags, f"--distributed-rank {rank}", env=env)
        for rank in range(count)
    ]
    first, *_ = [_checked(rank.result(), fails=False) for rank in ranks]
    return first


@dataclass
class Run:
    status: int
    output: str

    def raw(self):
        """(update, loss, sample size) of each RAWLOSS line."""
        pattern = r"^RAWLOSS @ (\d+) tensor\(([^,]+), device='[^']+'\) sample_size=(\d+)"
        return [(int(u), float(x), int(n)) for u, x, n in re.findall(pattern, self.output, re.M)]

    def losses(self):
        return np.array([loss for _, loss, _ in self.raw()])

    def records(self, tag):
        """The JSON log lines of `train_inner`, `train` or a validation subset."""
        lines = re.findall(rf"(?:\| {tag} \||\[{tag}\]\[INFO\] -) (\{{.*\}})", self.output)
        records = [json.loads(line).items() for line in lines]
        return [{k.removeprefix(f"{tag}_"): float(v) for k, v in items} for items in records]

    def values(self, tag, key):
        return np.array([record[key] for record in self.records(tag)])

    def graphs(self):
        """How many were compiled in all, and how many of them after the start."""
        found = re.search(r"summary: (\d+) graphs \((\d+) after the start\)", self.output)
        return int(found[1]), int(found[2])

    def compiled(self):
        """How many graphs did not come from the cache."""
        return self.output.count(" is being compiled: ")

    def shapes(self):
        """Those of the training's last layout."""
        return re.findall(r"([\dx/]+) \(\d+ steps\)", self.output.rpartition("shapes for each")[2])

    def host_operations(self):
        assert "Metric: CompileTime" in self.output, "run with --metrics-debug"
        return set(re.findall(r"Counter: (aten::\S+)", self.output))


def _keep_digits():
    """fairseq rounds these to three decimals, too few to compare within 1e-4."""
    from fairseq.logging import metrics

    log_scalar = metrics.log_scalar

    def unrounded(key, value, weight=1, priority=10, round=None):
        log_scalar(key, value, weight, priority, None if "loss" in key or key == "gnorm" else round)

    metrics.log_scalar = unrounded


def _child(command, arguments, environment, folder, log):
    gc.freeze()  # Or each collection walks, and so copies, all that was imported before the fork.
    # As in a process of its own. Otherwise a DataLoader would start a server, and import anew.
    multiprocessing.set_start_method("fork", force=True)
    os.environ.update(environment)
    os.setpgrp()
    os.chdir(folder)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.argv = [command, *arguments]
    _keep_digits()
    main = importlib.import_module(f"fairseq_cli.{command}").cli_main
    _as_a_whole_process(main) if "--num-hosts" in arguments else main()


def _as_a_whole_process(main):
    """A pod's hosts part at exit, and multiprocessing would skip that."""
    atexit._clear()
    try:
        main()
        status = 0
    except SystemExit as error:
        status = error.code or 0
    except Exception as error:
        sys.last_value, status = error, traceback.format_exc()
    if not isinstance(status, int):
        print(status, file=sys.stderr)
    atexit._run_exitfuncs()
    sys.exit(status if isinstance(status, int) else 1)


def _checked(result, fails):
    assert (result.status != 0) == fails, f"exit status {result.status}\n{result.output[-2500:]}"
    return result


class Started:
    """`fairseq-COMMAND`, in an empty working directory and a process group of its own."""

    def __init__(self, command, *parts, env=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "output")
        self._log.touch()
        arguments, env = words(*parts), {**environment(), **(env or {})}
        self.process = CONTEXT.Process(
            target=_child, args=(command, arguments, env, self._folder.name, self._log)
        )
        # The other commands seed XLA if they find it imported, before the plugin has set it up.
        if "--tpu" in arguments and command in ("train", "validate", "eval_lm"):
            start_with_tracer(self.process)
        else:
            self.process.start()

    def wait_for(self, text):
        deadline = time.monotonic() + TIMEOUT
        while text not in (output := self._log.read_text()):
            assert self.process.is_alive() or text in self._log.read_text(), output[-5000:]
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def wait_until_silent(self, seconds):
        size = None
        while size != (size := self._log.stat().st_size):
            time.sleep(seconds)

    def result(self, timeout=TIMEOUT):
        self.process.join(timeout)
        self.process.kill()
        while self.process.exitcode is None:  # `join` would wait for its workers too.
            time.sleep(0.02)
        return Run(self.process.exitcode, self._log.read_text())


def free_address():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{free.getsockname()[1]}"


def pod(command, *parts, hosts=2, each=(), timeout=60, homes=None):
    """The started processes of one job. `each` has further flags for the first so many."""
    meeting = f"--coordinator {free_address()} --num-hosts {hosts}"
    return [
        Started(
            command,
            *(parts, meeting, f"--host-index {index} --host-timeout {timeout}", flags),
            env=homes and {"XDG_CACHE_HOME": str(homes / f"home{index}")},
        )
        for index, flags in enumerate(each or [""] * hosts)
    ]


def results(hosts, status=0):
    found = [host.result() for host in hosts]
    assert {x.status for x in found} == {status}, [x.output[-2000:] for x in found]
    return found


def run(command, *parts, env=None, fails=False):
    return _checked(Started(command, *parts, env=env).result(), fails)


def environment():
    # Tests choose their number of devices, which a TPU does not let them.
    flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    flags += " --xla_cpu_use_fusion_emitters=false"
    return {"PJRT_DEVICE": "CPU", "XLA_FLAGS": flags}


def train(*parts, plugin=PLUGIN, **options):
    return run("train", plugin, LOGGING, *parts, **options)


def start(*parts, env=None, **options):
    """An installed command, as a user starts it."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, **environment(), "PATH": path, **(env or {})}
    return subprocess.Popen(
        words(*parts),
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def shell(*parts, fails=False, **options):
    process = start(*parts, **options)
    output, _ = process.communicate(timeout=TIMEOUT)
    return _checked(Run(process.returncode, output), fails)


def refusal(*parts, **options):
    """The message of a training run that has to end cleanly before its first update."""
    result = train(*parts, fails=True, **options)
    assert "Traceback" not in result.output, result.output[-3000:]
    assert not result.raw()
    return result.output[result.output.rindex("error: ") :]
