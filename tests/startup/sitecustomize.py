"""Runs first in the Python processes that tests start, and lets them end sooner.

On its way out, Python searches all that was imported for cycles, several times over. That is up to
a fifth of what a short command costs, and the tests run hundreds of them. Without that search,
what is left in cycles is not finalized, and so cannot complain. A test that expects a silent exit
therefore uses the fixture `ordinary_exit`.
"""

import atexit
import gc
import os

if "TEST_ORDINARY_EXIT" not in os.environ:
    atexit.register(gc.freeze)
