"""sys.exit with a text prints it, and the status is 1."""

import sys

from _training import train

train()
sys.exit("no such data set")
