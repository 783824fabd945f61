"""Transfer learning on TensorFlow, on ranks that horovodrun or mpirun has started.

horovodrun -np 2 python examples/run_train_tf.py --use-case image_classification \\
    --model-name efficientnet_b0 --dataset-name cifar10 --epochs 3

It is the recipe of `roundel train`, which docs/transfer.md describes.
"""

import sys

from roundel.recipes.script import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
