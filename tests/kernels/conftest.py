import os
import sys
from pathlib import Path

import pytest

# Or each worker would start a pool of compilers as large as the machine, for a few tiny graphs.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

sys.path.insert(0, str(Path(__file__).parent / "support"))
pytest.register_assert_rewrite("kernel_checks")
