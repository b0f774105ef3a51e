"""Python imports this into each process that the tests start.

The garbage collector walks all that torch and JAX have imported. At its default threshold that
takes a sixth of such a short run, and two more seconds at the exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
