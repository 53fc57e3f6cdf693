"""Runs first in the Python processes that tests start, and lets them end sooner.

On its way out, Python searches all that was imported for cycles, several times over. That is up to
a fifth of what a short command costs, and the tests run hundreds of them.
"""

import atexit
import gc

atexit.register(gc.freeze)
