"""The block that ends a run's start, and says what will happen."""

import logging
from typing import Any

from fairseq_tpu.config import notices
from fairseq_tpu.data.batching.layout import Kind
from fairseq_tpu.xla import diagnostics, runtime

logger = logging.getLogger("fairseq_tpu")

_LAYOUTS = {
    Kind.PACKED: "packed",
    Kind.BUCKETS: "buckets",
    Kind.FILLED: "whole batches",
    Kind.EXACT_ROWS: "exact rows",
    Kind.EXACT: "exact shape",
}


def log_overview(trainer: Any) -> None:
    choice, (graphs, seconds) = trainer.builder.choices[0], diagnostics.compiles()
    shapes, real_tokens = choice.planner.describe(choice.layout)
    cached = diagnostics.cached_graphs()
    parts = type(choice.planner.survey.source).__name__, type(trainer.objective).__name__
    lines = [
        ("devices", runtime.describe(trainer.devices)),
        ("precision", "bf16 matmuls, fp32 weights" if trainer.settings.bf16 else "fp32"),
        ("model", f"{type(trainer.get_model()).__name__}, through {' and '.join(parts)}"),
        ("layout", _LAYOUTS[choice.layout.kind]),
        ("", shapes),
        ("", real_tokens),
        ("updates", trainer.describe_epoch()),
        ("graphs", f"compiled {graphs} in {seconds:.1f} s, {cached} from the compile cache"),
        *(("flags", notice) for notice in notices.given or ["all as in fairseq"]),
    ]
    logger.info("ready to train", extra={"facts": {"replicas": trainer.replicas}})
    for label, text in lines:
        logger.info("  %-10s %s", label, text)
