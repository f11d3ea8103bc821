"""The unpacked wheels, in the folder that `./noxw -s engines` names."""

import os
from pathlib import Path

from benchmarks.engines.sources import import_kernels_from

SOURCES = Path(os.environ["ENGINE_SOURCES"])
import_kernels_from(SOURCES)
