"""Train a small network on handwritten digits, in torch and through tinyconv, from the same seed.

The digits are the UCI set by E. Alpaydin and C. Kaynak (CC BY 4.0), which scikit-learn ships.
"""

import sys
import time

import torch
from sklearn.datasets import load_digits
from torch import nn

BATCH, HELD_OUT = 64, 261  # that leaves 24 whole batches


def make_model():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()

    head = nn.Flatten(), nn.Dropout(0.2), nn.Linear(64 * 4 * 4, 10)
    return nn.Sequential(*block(1, 32), *block(32, 64), nn.MaxPool2d(2), *block(64, 64), *head)


def train(prepare, images, labels, epochs):
    """Each epoch's mean loss and seconds, and the accuracy on digits that it never saw."""
    torch.manual_seed(0)
    model, history = make_model(), []
    run, optimiser = prepare(model), torch.optim.SGD(model.parameters(), 0.005, momentum=0.9)
    for _ in range(epochs):
        start, losses = time.perf_counter(), []
        for batch in (torch.randperm(len(images) - HELD_OUT) + HELD_OUT).split(BATCH):
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(run(images[batch]), labels[batch])
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        history.append((sum(losses) / len(losses), time.perf_counter() - start))
    with torch.no_grad():
        guesses = model.eval()(images[:HELD_OUT]).argmax(1)
    return history, (guesses == labels[:HELD_OUT]).float().mean().item()


def main(epochs=6):
    digits = load_digits()
    data = torch.tensor(digits.images / 16).float().unsqueeze(1), torch.tensor(digits.target)
    theirs = train(lambda model: model, *data, epochs)
    ours = train(lambda model: torch.compile(model, backend="tinyconv"), *data, epochs)
    print("epoch    torch: loss  seconds    tinyconv: loss  seconds")
    for epoch, (eager, compiled) in enumerate(zip(theirs[0], ours[0], strict=True), 1):
        print("{:5} {:14.5f} {:8.2f} {:17.5f} {:8.2f}".format(epoch, *eager, *compiled))
    print(f"held-out accuracy: torch {theirs[1]:.1%}, tinyconv {ours[1]:.1%}")
    return theirs, ours


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
