"""Classify scikit-learn's 8 x 8 images of handwritten digits with a small convolutional network.

A quarter of the 1,797 images are held out. They are used only once, to measure the accuracy after the training.
The script needs scikit-learn and Matplotlib.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import luxpy as lux

BATCH_SIZE = 64

model = lux.Chain(
    lux.Conv(1, 16, (3, 3), lux.relu, padding="same"),
    lux.Conv(16, 32, (3, 3), lux.relu, padding="same"),
    lux.MaxPool((2, 2)),
    lux.Flatten(),
    lux.Dense(4 * 4 * 32, 64, lux.relu),
    lux.Dense(64, 10),
)


def plot(path, history, images, labels, guesses):
    figure = plt.figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(2, 3))
    history.plot(axes=left.subplots())
    right.suptitle("Held-out images and the network's guesses, mistakes first")
    mistakes_first = np.argsort(guesses == labels, stable=True)
    for ax, i in zip(right.subplots(3, 6).flat, mistakes_first, strict=False):
        ax.imshow(images[i, ..., 0], cmap="gray_r")
        if guesses[i] == labels[i]:
            ax.set_title(guesses[i])
        else:
            ax.set_title(f"{guesses[i]} (is {labels[i]})", color="red")
        ax.set_axis_off()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for 2 epochs instead of 30")
    parser.add_argument("--plot", default="digits.png", metavar="FILE", help="where to save the figure")
    parser.add_argument("--seed", type=int, default=0, help="decides the split, the weights and the batches")
    args = parser.parse_args()

    digits = load_digits()
    images = digits.images[..., None] / 16  # (batch, height, width, channels), from 0 to 1
    x, x_test, labels, test_labels = train_test_split(
        images, digits.target, test_size=0.25, stratify=digits.target, random_state=args.seed
    )
    loader = lux.DataLoader((x, labels), BATCH_SIZE, shuffle=True, drop_last=True, seed=args.seed)

    epochs = 2 if args.quick else 30
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, epochs * len(loader)))
    run = lux.TrainState.create(model, *lux.setup(args.seed, model), optimizer)
    print(model)
    run, history = lux.fit(run, lux.CrossEntropyLoss(logits=True, label_smoothing=0.1), loader, epochs=epochs)

    guesses = np.asarray(lux.predict(model, x_test, run.params, run.state)).argmax(-1)
    plot(args.plot, history, x_test, test_labels, guesses)
    print(f"test accuracy: {np.mean(guesses == test_labels):.4f}")


if __name__ == "__main__":
    main()
