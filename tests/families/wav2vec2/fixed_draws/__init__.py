"""A user dir that leaves nothing in wav2vec 2.0 to chance."""

import numpy as np
import torch
from fairseq.models.wav2vec import wav2vec2


def every_third(shape, *args, **kwargs):
    return np.tile(np.arange(shape[1]) % 3 == 1, (shape[0], 1))


def in_turn(low, high, size):
    return (torch.arange(np.prod(size)) % (high - low) + low).view(size)


wav2vec2.compute_mask_indices = every_third
torch.randint = in_turn
