"""Python imports this into each process that the tests start.

At the default threshold, such a short run spends a sixth of its time in the garbage collector,
which walks all that torch and JAX have imported.
"""

import gc

gc.set_threshold(100_000)
