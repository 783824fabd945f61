"""What the launcher starts for each rank: python -m roundel.recipes STATUS_FILE COMMAND ..."""

import sys
from pathlib import Path

from roundel.recipes.cli import as_rank

if __name__ == "__main__":
    sys.exit(as_rank(sys.argv[2:], Path(sys.argv[1])))
