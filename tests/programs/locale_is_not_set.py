"""Where the shell sets no locale, the program is started with none."""

from pathlib import Path

from _training import train

train()
print([line for line in Path("/proc/self/environ").read_bytes().split(b"\0") if line.startswith((b"LC_", b"LANG="))])
