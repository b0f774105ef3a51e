"""The update's temporary memory at 250,000 words, by the TPU compiler: our loss, and the plain
one."""

import json
import os
import shlex
import subprocess

from runs import ADAM, HERE, command, stack

JOB = (
    "--task dummy_lm --dict-size 250000 --tokens-per-sample 512 --batch-size 8 "
    "--arch transformer_lm "
    f"{stack('decoder', 1, 512)} --share-decoder-input-output-embed --bf16 {ADAM} --dataset-size 64"
)


def temporary_gib(user_dir):
    plan = [command("fairseq-tpu"), "plan", "--topology", "v5e-8", "--largest-only", "--json"]
    output = subprocess.run(
        [*plan, *shlex.split(JOB), "--user-dir", user_dir], stdout=subprocess.PIPE
    ).stdout
    return json.loads(output)["graphs"][0]["temporary_bytes"] / 2**30


fused, plain = temporary_gib("fairseq_tpu"), temporary_gib(os.fspath(HERE / "unfused"))
print(
    f"temporary memory: {fused:.2f} GiB fused, {plain:.2f} GiB unfused, a ratio of "
    f"{fused / plain:.2f}"
)
