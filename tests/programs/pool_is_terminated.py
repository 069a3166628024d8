"""A sweep may terminate a worker that has beaten, as when it prunes a trial, and then train on."""

import multiprocessing

from _training import train


def endless_trial(started):
    train()
    started.send("started")
    train(1000)


if __name__ == "__main__":
    train()
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    worker = context.Process(target=endless_trial, args=[theirs])
    worker.start()
    while not ours.poll():
        train(0.05)
    worker.terminate()
    worker.join()
    train(1)
    print(worker.exitcode)
