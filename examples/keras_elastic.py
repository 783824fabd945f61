"""Trains on Fashion-MNIST with Model.fit, and goes on when ranks are lost or the hosts change.

roundel run -np 2 --min-np 1 python examples/keras_elastic.py
"""

import argparse

import keras
import numpy as np
from fashion_mnist import BATCH_SIZE, build_model, load_dataset

import roundel.keras as hvd

LEARNING_RATE = 0.001  # For one rank.


@hvd.elastic.run
def train(state: hvd.elastic.KerasState, epochs: int, samples: int | None) -> None:
    rank, size = hvd.rank(), hvd.size()
    training, test = load_dataset()
    # Dealt in turns and in a fixed order, so that any number of ranks can go on within an epoch.
    count = len(training[0][:samples]) // size * size
    images, labels = (array[rank:count:size] for array in training)
    test_images, test_labels = (array[:samples][rank::size] for array in test)

    def report(epoch: int, logs: object) -> None:
        predictions = state.model.predict(test_images, verbose=0).argmax(axis=1)
        hits = np.array([np.sum(predictions == test_labels), len(test_labels)])
        correct, tested = hvd.allreduce(hits, op=hvd.Sum)
        if rank == 0:
            print(f"Epoch {epoch + 1} on {size} ranks: accuracy {correct / tested:.4f}")

    state.model.fit(
        images,
        labels,
        batch_size=BATCH_SIZE,
        shuffle=False,
        initial_epoch=state.epoch,
        epochs=epochs,
        callbacks=[
            hvd.elastic.UpdateEpochStateCallback(state),
            hvd.elastic.UpdateBatchStateCallback(state),
            hvd.elastic.CommitStateCallback(state, batches_per_commit=10),
            keras.callbacks.LambdaCallback(on_epoch_end=report),
        ],
        verbose=0,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Train elastically on Fashion-MNIST.")
    parser.add_argument("--epochs", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--samples", type=int, help="use only so many training and test images")
    args = parser.parse_args()

    # All of this runs again after a restart, before the last commit is restored.
    hvd.init()
    if args.epochs < 1 or (args.samples is not None and args.samples < hvd.size()):
        parser.error("needs at least one epoch, and at least one sample for each rank")
    keras.utils.set_random_seed(hvd.rank())
    model = build_model()
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(LEARNING_RATE * hvd.size()))
    model.compile(optimizer, "sparse_categorical_crossentropy")
    state = hvd.elastic.KerasState(model, batch=0, epoch=0)
    state.register_reset_callbacks(
        [lambda: optimizer.learning_rate.assign(LEARNING_RATE * hvd.size())]
    )
    train(state, args.epochs, args.samples)


if __name__ == "__main__":
    main()
