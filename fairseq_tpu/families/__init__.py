"""One folder for each model family: `family.py` has its `FAMILY`, and `commands.py` any of its
`fairseq-tpu` commands. The command line reads this file too, so it imports nothing.
"""

SHARED = ("speech",)
"""Folders that several families use. They may have commands, but have no `FAMILY`."""

BUILT_IN = (
    "common",
    "transformer",
    "bart",
    "masked_lm",
    "fconv",
    "synthetic",
    "classification",
    "multilingual",
    "adaptive",
    "xlm",
    "alignment",
    "lightconv",
    "masked_translation",
    "wav2vec2",
    "hubert",
    "data2vec",
    "speech_to_text",
    "dlrm",
)
