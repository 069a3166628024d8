"""With a limit of 16 descriptors, the program can open eight files, and its limit stays."""

import resource

from _training import train

resource.setrlimit(resource.RLIMIT_NOFILE, (16, 64))
train()
files = [open(f"part{number}", "w") for number in range(8)]
train()
print([file.fileno() for file in files], resource.getrlimit(resource.RLIMIT_NOFILE))
