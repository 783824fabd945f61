"""What the launcher starts for each rank: python -m roundel.recipes COMMAND ..."""

import sys

from roundel.recipes.cli import as_rank

if __name__ == "__main__":
    sys.exit(as_rank(sys.argv[1:]))
