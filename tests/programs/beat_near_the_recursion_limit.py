"""A first beat with little room left on the stack raises nothing."""

import sys

import watchdog


def descend(levels):
    return descend(levels - 1) if levels else watchdog.beat(0)


sys.setrecursionlimit(100)
print(descend(85))
