"""torch_xla traces, and JAX runs. No other package reaches either."""

import os

from fairseq_tpu.machine.chips import count_tpu_chips

if not count_tpu_chips():
    # Otherwise libtpu may ask a cloud metadata server about chips that are not there.
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
