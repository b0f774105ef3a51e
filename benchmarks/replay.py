"""What replay saves the host, and that it holds on to no memory."""

import os
import shlex
import statistics

from runs import ADAM, HERE, PLUGIN, measure, transformer

JOB = (
    "--task dummy_mt --dict-size 96 --src-len 7 --tgt-len 7 --batch-size 2 "
    f"--arch transformer {ADAM}"
)
EIGHT = f"{PLUGIN} --distributed-world-size 8"

os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0"  # The device's speed is not at issue.
)

deep = f"{JOB} {transformer(6, 512)}"
stock = measure(f"{deep} --tpu --dataset-size 4", steady=5)["host_seconds"]
ours = measure(f"{deep} {EIGHT} --dataset-size 32", steady=20)["host_seconds"]
own = f"--user-dir {shlex.quote(str(HERE / 'own_code'))} --arch adapted --criterion penalised"
general = measure(f"{deep} {EIGHT} {own} --dataset-size 32", steady=20)["host_seconds"]
print(
    f"host time per update of Transformer base: stock {1000 * stock:.0f} ms on 1 device, ", end=""
)
print(f"replayed {1000 * ours:.1f} ms on 8, which is 1/{stock / ours:.0f}")
print(f"with an own criterion and own modules: {1000 * general:.1f} ms, {general / ours:.2f} times")

resident = measure(f"{JOB} {transformer(1, 16)} {EIGHT} --dataset-size 3200", steady=2000)[
    "resident_bytes"
]
early, late = (statistics.median(part) / 2**20 for part in (resident[200:300], resident[-100:]))
print(
    f"resident memory over 2,000 updates: {early:.0f} MiB, then {late:.0f} MiB "
    f"({late / early:.3f} times)"
)
