"""A user dir that leaves nothing in HuBERT to chance."""

import numpy as np
from fairseq.models.hubert import hubert

hubert.compute_mask_indices = lambda shape, *args, **kwargs: np.indices(shape)[1] % 3 == 1
