"""What the benchmarks share."""

import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PLUGIN = "--user-dir fairseq_tpu --tpu"
ADAM = "--optimizer adam --lr 5e-4"


def stack(side, layers, width):
    sizes = {"layers": layers, "embed-dim": width, "ffn-embed-dim": 4 * width, "attention-heads": 4}
    return " ".join(f"--{side}-{name} {size}" for name, size in sizes.items())


def transformer(layers, width):
    return f"{stack('encoder', layers, width)} {stack('decoder', layers, width)}"


def command(name):
    return str(Path(sys.executable).with_name(name))


def flags_of_hosts(count):
    """For each process of a job, the flags that join it to the others on loopback."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        meeting = f"--coordinator 127.0.0.1:{free.getsockname()[1]} --num-hosts {count}"
    return [f"{meeting} --host-index {n}".split() if count > 1 else [] for n in range(count)]


def measure(flags, data=None, cap=3600, steady=20, checkout=HERE.parent):
    """The figures of one run of measured_train.py, with an empty compile cache."""
    with tempfile.TemporaryDirectory() as folder:
        result, log = Path(folder, "result.json"), Path(folder, "log")
        quiet = (
            "--disable-validation --no-save --num-workers 0 --log-format simple --log-interval 100"
        )
        words = [*([data] if data else []), *shlex.split(f"{flags} {quiet}"), "--save-dir", folder]
        with log.open("w") as output:
            script = [sys.executable, HERE / "measured_train.py", result, str(cap), str(steady)]
            env = {**os.environ, "PYTHONPATH": str(checkout.resolve()), "XDG_CACHE_HOME": folder}
            subprocess.run([*script, *words], stdout=output, stderr=output, env=env)
        if not result.exists():
            sys.exit(f"fairseq-train {flags} failed:\n{log.read_text()[-3000:]}")
        return json.loads(result.read_text())
