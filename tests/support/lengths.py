import numpy as np


def sentences(count, median=25, spread=0.6, ratio=1.04, longest=200):
    """Of pairs, with WMT's by default."""
    random = np.random.default_rng(0)
    source = random.lognormal(np.log(median), spread, count)
    target = source * ratio * random.lognormal(0, 0.2, count)
    return np.stack([source, target], axis=1).round().clip(2, longest).astype(np.int32)
