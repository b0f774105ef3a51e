"""The pointer-generator of fairseq's examples."""

from pathlib import Path

import fairseq
import pytest
from support.jobs import TRANSLATION
from support.training import assert_same_training

EXAMPLE = Path(fairseq.__file__).parent / "examples/pointer_generator/pointer_generator_src"


@pytest.mark.slow
def test_training_is_stocks(made_up, tmp_path):
    model = "--arch transformer_pointer_generator --source-position-markers 8"
    assert_same_training(tmp_path, made_up / "pg", TRANSLATION, model, "--user-dir", EXAMPLE)
