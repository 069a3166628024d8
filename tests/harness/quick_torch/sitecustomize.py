"""Keeps the garbage collector off torch's million objects, which are a third of what a test's rank costs."""

import sys


class _OnImport:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "torch":
            import atexit
            import gc

            gc.set_threshold(200_000)
            atexit.register(gc.freeze)


sys.meta_path.insert(0, _OnImport)
