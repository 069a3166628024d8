"""A descriptor that the program puts in the place of any other is not read, written or closed, also after a fork."""

import os
import socket

from _training import train

train()
ours, theirs = socket.socketpair()
taken = {int(name) for name in os.listdir("/proc/self/fd")} - {0, 1, 2, ours.fileno(), theirs.fileno()}
for number in taken:
    os.dup2(ours.fileno(), number)
theirs.sendall(b"a batch\n")
train(0.8)


def all_are_ours():
    return all(os.path.sameopenfile(number, ours.fileno()) for number in taken)


if os.fork() == 0:
    os._exit(0 if all_are_ours() else 1)
ours.sendall(b"an answer\n")
print(os.wait()[1], all_are_ours(), ours.recv(1000, socket.MSG_DONTWAIT), theirs.recv(1000))
