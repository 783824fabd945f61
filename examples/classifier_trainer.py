"""`roundel resnet` as a script, for job files that name classifier_trainer.py.

mpirun -np 2 python examples/classifier_trainer.py --mode=train_and_eval --model_type=resnet \\
    --dataset=imagenet --model_dir=run --data_dir=imagenet --config_file=imagenet
"""

import sys

from roundel.recipes.resnet.cli import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
