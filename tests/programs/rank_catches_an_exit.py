"""A rank that caught a sys.exit and then ended with 0 has not crashed, so its peer may train on."""

import os
import subprocess
import sys

from _training import LONG_S, train

if "RANK" not in os.environ:
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": os.environ["TEST_PORT"]}
    ranks = [subprocess.Popen([sys.executable, __file__], env=os.environ | job | {"RANK": rank}) for rank in "01"]
    print([rank.wait() for rank in ranks])
elif os.environ["RANK"] == "0":
    while not os.path.exists("caught"):
        train(0.05)
    train(LONG_S + 1)
else:
    train(0.5)
    try:
        sys.exit(4)
    except SystemExit:
        open("caught", "w").close()
    raise SystemExit(0)
