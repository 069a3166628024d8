"""Applies a context manager as a decorator to functions, coroutines, generators and async generators."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

Context = AbstractContextManager[Any]


def run_within(context: Context, function: Any) -> Any:
    """Return a function of the same kind that runs inside `context`.

    A generator enters it each time that it is resumed and leaves it at each `yield`, as with `torch.no_grad`.
    """
    if isinstance(function, (classmethod, staticmethod)):
        return type(function)(run_within(context, function.__func__))
    return functools.wraps(function)(_wrapper_for(function)(context, function))


def _wrapper_for(function: Any) -> Callable[[Context, Any], Any]:
    if inspect.iscoroutinefunction(function):
        return _coroutine
    if inspect.isasyncgenfunction(function):
        return _async_generator
    return _generator if inspect.isgeneratorfunction(function) else _plain


def _plain(context: Context, function: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with context:
            return function(*args, **kwargs)

    return wrapper


def _coroutine(context: Context, function: Any) -> Any:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with context:
            return await function(*args, **kwargs)

    return wrapper


def _generator(context: Context, function: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        generator = function(*args, **kwargs)
        resume, value = generator.send, None
        while True:
            try:
                with context:
                    items = [resume(value)]  # Popped below, so that this frame keeps no yielded batch alive.
            except StopIteration as stop:
                return stop.value
            try:
                resume, value = generator.send, (yield items.pop())
            except GeneratorExit:
                with context:
                    generator.close()
                raise
            except BaseException as error:
                resume, value = generator.throw, error

    return wrapper


def _async_generator(context: Context, function: Any) -> Any:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        generator = function(*args, **kwargs)
        resume, value = generator.asend, None
        while True:
            try:
                with context:
                    items = [await resume(value)]
            except StopAsyncIteration:
                return
            try:
                resume, value = generator.asend, (yield items.pop())
            except GeneratorExit:
                with context:
                    await generator.aclose()
                raise
            except BaseException as error:
                resume, value = generator.athrow, error

    return wrapper
