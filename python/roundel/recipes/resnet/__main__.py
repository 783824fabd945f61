import sys

from roundel.recipes.resnet.cli import main

sys.exit(main(sys.argv[1:]))
