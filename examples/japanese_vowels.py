"""Tell nine speakers apart by how they say two vowels: measured sequences of unequal length.

The data is the JapaneseVowels set of the UCI repository, by Kudo, Toyama and Shimbo (1999): 640 utterances of 7 to 29
frames, each frame with 12 cepstral coefficients. Their classifier reached 94.1%. It is read from the `aeon` package,
which only this example needs: `pip install aeon`.
"""

import argparse
import sys

import matplotlib.pyplot as plt
import numpy as np
import optax

import luxpy as lux


def load(split):
    """Return the utterances, each (frames, 12), and the speakers, counted from 0."""
    try:
        from aeon.datasets import load_japanese_vowels
    except ImportError:
        sys.exit("This example reads its data from the aeon package. Run `pip install aeon`.")
    utterances, speakers = load_japanese_vowels(split=split)
    return [utterance.T for utterance in utterances], speakers.astype(int) - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for 10 epochs, not 60")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="japanese_vowels.png", metavar="FILE", help="where to save the figure")
    args = parser.parse_args()

    (train, train_speakers), (test, test_speakers) = load("train"), load("test")
    frames = np.concatenate(train)
    mean, deviation = frames.mean(0), frames.std(0)
    # A `Padded` holds sequences of unequal length as one array and a mask. The GRU skips the padding.
    train = lux.Padded.from_sequences((utterance - mean) / deviation for utterance in train)
    test = lux.Padded.from_sequences((utterance - mean) / deviation for utterance in test)

    model = lux.Chain(lux.BidirectionalRNN(lux.GRUCell(12, 64), return_sequence=False), lux.Dense(128, 9))
    batches = lux.DataLoader((train, train_speakers), batch_size=30, shuffle=True, seed=args.seed)
    steps = (10 if args.quick else 60) * len(batches)
    optimizer = optax.adamw(optax.cosine_decay_schedule(5e-3, steps))
    run = lux.TrainState.create(model, *lux.setup(args.seed, model), optimizer)
    run, history = lux.fit(run, lux.CrossEntropyLoss(logits=True, label_smoothing=0.1), batches, steps=steps)
    guesses = np.asarray(lux.predict(model, test, run.params, run.state)).argmax(axis=-1)

    _, (left, right) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
    confusion = np.histogram2d(test_speakers, guesses, bins=np.arange(10))[0]
    left.imshow(confusion / confusion.sum(axis=1, keepdims=True), cmap="Blues", vmax=1.6, extent=(0.5, 9.5, 9.5, 0.5))
    for speaker, guess in np.argwhere(confusion):
        left.text(guess + 1, speaker + 1, int(confusion[speaker, guess]), ha="center", va="center")
    left.set(xlabel="guess", ylabel="speaker", title="test utterances", xticks=range(1, 10), yticks=range(1, 10))
    history.plot(args.plot, axes=[right])
    print(f"saved {args.plot}")
    print(f"test accuracy: {(guesses == test_speakers).mean():.3f}")


if __name__ == "__main__":
    main()
