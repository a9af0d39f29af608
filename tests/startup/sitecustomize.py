"""Under `make test`, Python runs this first in every process, which saves a quarter of its time.

The garbage collector would scan torch's objects many times during the imports, and again at exit.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
