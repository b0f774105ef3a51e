"""fairseq's user dir for data2vec, with nothing left to chance."""

import sys
from argparse import Namespace
from pathlib import Path

import fairseq
import numpy as np

_FOLDER = Path(fairseq.__file__).parent / "examples/data2vec"
fairseq.utils.import_user_module(Namespace(user_dir=str(_FOLDER)))
_MODULE = sys.modules["data2vec.models.data2vec_audio"]
_MODULE.compute_mask_indices = lambda shape, *args, **kwargs: np.indices(shape)[1] % 3 == 1
