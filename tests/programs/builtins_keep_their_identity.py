"""No function or class of the common modules is replaced, and the interpreter's settings stay."""

import atexit
import builtins
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings

from _training import train

MODULES = (atexit, builtins, gc, os, signal, socket, subprocess, sys, threading, time, warnings)


def state():
    found = {(module.__name__, name): value for module in MODULES for name, value in vars(module).items()}
    return {key: value for key, value in found.items() if callable(value)} | {
        "streams": (sys.stdin, sys.stdout, sys.stderr),
        "imports": (list(sys.path), list(sys.meta_path)),
        "limits": (sys.getswitchinterval(), sys.getrecursionlimit(), threading.stack_size()),
        "defaults": (socket.getdefaulttimeout(), list(warnings.filters), dict(os.environ)),
    }


before = state()
train()
after = state()
print([key for key in before if before[key] != after[key]])
