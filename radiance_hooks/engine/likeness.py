"""Makes an adapter look like the function that it stands for: its kind, its signature and its name."""

import contextlib
import functools
import inspect
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

Function = Callable[..., Any]


def resembling(model: Any, call: Function) -> Function:
    """`call` with the name, documentation, signature and attributes of `model`."""
    functools.update_wrapper(call, model)
    for name in [name for name in vars(call) if name.startswith(("_torchdynamo", "_dynamo"))]:
        delattr(call, name)  # copied marks would send the compiler straight to `model`
    for name in dir(type(model)):  # such as `cache_clear` of an lru_cache, or `func` of a partial
        if not name.startswith("_") and hasattr(model, name):
            setattr(call, name, getattr(model, name))
    # `getfullargspec` does not follow `__wrapped__`. But a stored signature hides annotations from `eval_str`.
    if not any(isinstance(annotation, str) for annotation in call.__annotations__.values()):
        with contextlib.suppress(TypeError, ValueError):  # many functions written in C have none
            call.__signature__ = inspect.signature(model)  # type: ignore[attr-defined]
    return call


def same_kind(call: Function, *models: Any) -> Function:
    """`call` as a coroutine or generator function, if one of `models` is. Frameworks ask before they call."""
    for model in models:
        if inspect.iscoroutinefunction(model):
            return _coroutine(call)
        if inspect.isasyncgenfunction(model):
            return _async_generator(call)
        if inspect.isgeneratorfunction(model):
            flags = model.__code__.co_flags if inspect.isfunction(model) else 0
            generator = _generator(call)
            return types.coroutine(generator) if flags & inspect.CO_ITERABLE_COROUTINE else generator
    return call


def _coroutine(start: Function) -> Function:
    async def call(*args: Any, **kwargs: Any) -> Any:
        result = start(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    return call


def _generator(start: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        items = start(*args, **kwargs)
        return None if items is None else (yield from items)

    return call


def _async_generator(start: Function) -> Function:
    async def call(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        items = start(*args, **kwargs)
        if not hasattr(items, "asend"):  # a replacement may return any asynchronous iterable, or nothing
            if items is not None:
                async for item in items:
                    yield item
            return
        step = items.asend(None)  # there is no `yield from` for these, so pass on what is sent and thrown
        while True:
            try:
                item = await step
            except StopAsyncIteration:
                return
            try:
                sent = yield item
            except GeneratorExit:
                await items.aclose()
                raise
            except BaseException as error:
                step = items.athrow(error)
            else:
                step = items.asend(sent)

    return call
