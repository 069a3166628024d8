"""The judge's rules, with related rules in one file.

A timed rule is a function `judge_...(view, graph)` that is listed in `judge._TIMED_RULES`. It returns None if it does
not apply. Otherwise it returns a `Decision`, whose finding becomes the verdict once its budget has run out.
"""
