"""Where stock's noise cannot be repeated, compare which examples each update holds."""

import re
from pathlib import Path

from support.commands import PLUGIN, reference, train

NAMING = ["--user-dir", Path(__file__).parents[1] / "naming_plugin"]


def batches_of(run):
    return re.findall(r"^BATCH .*", run.output, re.M)


def assert_stocks_examples(*job):
    """The reference run has the batches of `--tpu`, as the parity tests show."""
    job = (*job, "--max-epoch 2 --no-save --disable-validation --num-workers 0")
    ours = batches_of(train(*job, reference(8), plugin=[PLUGIN, NAMING]))
    assert ours == batches_of(train(*job, "--cpu --update-freq 8", plugin=NAMING))
    assert len({line.split()[1] for line in ours}) >= 4, "several updates in each epoch"
