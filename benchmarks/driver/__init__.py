"""The process that starts the contenders, gives them turns and writes the report."""

import sys
from pathlib import Path

# The hosts are those of the tests.
sys.path.append(str(Path(__file__).resolve().parents[2] / "tests" / "python" / "support"))
