"""A user dir that lets the model compute all its logits, and autograd differentiate the loss."""

import fairseq_tpu
from fairseq_tpu.modules import passes, transformer

fairseq_tpu.activate()
passes.PASSES = tuple(
    step for step in passes.PASSES if step is not transformer.defer_output_projection
)
