"""The program's first logging.basicConfig takes effect, and its log holds only its own lines."""

import logging

from _training import train

train()
logging.basicConfig(filename="train.txt", level=logging.DEBUG, format="%(threadName)s %(message)s")
train()
logging.debug("trained")
