"""The `meshdog` command, with a daemon that stops itself at a chosen point of a round, for a fault to hit it there.

The first argument names a file, which holds a stage and a count whenever a stop is wanted. The daemon gives an order
to each of its ranks in turn, and then answers for each. The count says how many of those actions come before the stop.
"""

import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from watchdog.cli.main import main
from watchdog.core.saves import orders

PLAN = Path(sys.argv.pop(1))


def follow_plan(order: orders.SaveOrder) -> None:
    try:
        stage, count = PLAN.read_text().split()
    except (FileNotFoundError, ValueError):
        return
    if stage != order.stage.name:
        return
    if int(count):
        PLAN.write_text(f"{stage} {int(count) - 1}")
    else:
        PLAN.unlink(missing_ok=True)
        os.kill(os.getpid(), signal.SIGSTOP)


def pausing(action: Callable[..., Any]) -> Callable[..., Any]:
    def act(*arguments: object) -> Any:
        follow_plan(next(argument for argument in arguments if isinstance(argument, orders.SaveOrder)))
        return action(*arguments)

    return act


if __name__ == "__main__":
    orders.writes_for, orders.rank_save = pausing(orders.writes_for), pausing(orders.rank_save)
    main()
