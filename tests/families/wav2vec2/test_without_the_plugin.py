"""Against fairseq in a process without the plugin, with the draws fixed on both sides."""

from pathlib import Path

from support.commands import PLUGIN
from support.comparisons import assert_whole_set_parity
from support.jobs import WAV2VEC

FIXED = ["--user-dir", Path(__file__).parent / "fixed_draws"]


def test_pretraining(speech):
    job = (speech, WAV2VEC.replace("--quantize-targets", "").replace("[0.1,10]", "[10]"))
    flags = "--batch-size 1 --train-subset valid --dropout-input 0 --attention-dropout 0"
    assert_whole_set_parity(job, flags, plugin=[FIXED, PLUGIN], stock_plugin=FIXED)
