"""Files and sockets that are opened after os.closerange keep all their data."""

import os
import socket

from _training import train

train()
os.closerange(3, os.sysconf("SC_OPEN_MAX"))
pairs = [socket.socketpair() for _ in range(4)]
files = [open(f"part{number}", "wb", buffering=0) for number in range(4)]
for left, right in pairs:
    left.sendall(b"to the right\n")
    right.sendall(b"to the left\n")
train(0.8)
for file, pair in zip(files, pairs, strict=True):
    for end in pair:
        file.write(end.recv(1000, socket.MSG_DONTWAIT))
