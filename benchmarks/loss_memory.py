"""The update's temporary memory at 250,000 words, by the TPU compiler: our loss, and the plain
one."""

import json
import os
import shlex
import subprocess

from runs import ADAM, HERE, command, stack

JOB = (
    "--task dummy_lm --dict-size 250000 --tokens-per-sample 512 "
    "--arch transformer_lm "
    f"{stack('decoder', 1, 768)} --share-decoder-input-output-embed --bf16 {ADAM} "
    "--dataset-size 256"
)


def temporary_gib(user_dir, tokens):
    plan = [command("fairseq-tpu"), "plan", "--topology", "v5e-8", "--largest-only", "--json"]
    output = subprocess.run(
        [*plan, *shlex.split(JOB), "--max-tokens", str(tokens), "--user-dir", user_dir],
        stdout=subprocess.PIPE,
    ).stdout
    return json.loads(output)["graphs"][0]["temporary_bytes"] / 2**30


for tokens in (8192, 4096):  # The mBART recipe's batch, and half of it.
    fused, plain = (
        temporary_gib(name, tokens) for name in ("fairseq_tpu", os.fspath(HERE / "unfused"))
    )
    print(
        f"{tokens} tokens: {fused:.2f} GiB fused, {plain:.2f} GiB unfused, a ratio of "
        f"{fused / plain:.2f}"
    )
