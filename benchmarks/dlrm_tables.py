"""DLRM's reference job on 8 devices, and the same with tables a tenth of the size."""

from runs import PLUGIN, measure

JOB = (
    "--task dlrm --arch dlrm --criterion dlrm --optimizer sgd --lr 0.01 "
    "--arch-sparse-feature-size 64 "
    "--arch-mlp-bot 512-512-64 --arch-mlp-top 1024-1024-1024-1 --batch-size 256 --num-batches 2 "
    "--num-indices-per-lookup 100 --num-indices-per-lookup-fixed "
    f"{PLUGIN} --distributed-world-size 8 --tpu-model-parallel-group-len 8"
)

small, large = (
    measure(f"{JOB} --arch-embedding-size {'-'.join([str(rows)] * 8)}", steady=8)[
        "seconds_per_update"
    ]
    for rows in (100_000, 1_000_000)
)
print(
    f"8 tables of 1,000,000 rows: {large:.2f} s per update, {large / small:.2f} times "
    "that of 100,000 rows"
)
