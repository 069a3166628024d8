"""The module's objects are finalised after sys.exit(0) in a function."""

import os
import sys

from _training import train


class Writer:
    def __init__(self, name):
        self.name = name

    def __del__(self, write=os.write):
        write(1, self.name + b" finalised\n")


def main():
    _local = Writer(b"local")
    train()
    sys.exit(0)


writer = Writer(b"global")
main()
