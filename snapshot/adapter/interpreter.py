"""All that reaches into the interpreter: callers' variables, and the insides of generators.

Each is used because Lightning or Python offers no other way to learn the fact, and each has a contract test.
"""

import collections
import ctypes
import gc
import inspect
import signal
import sys
import traceback
import types
from collections.abc import Iterator, Mapping
from typing import Any

_HOOK_CALLERS = ("_call_lightning_module_hook", "_call_callback_hooks", "_call_strategy_hook", "_as_hook")


def callers(*names: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The name and the variables of each calling function that has one of these names, from the innermost out.

    Lightning keeps only in local variables which callback's turn it is in a hook, and what a launcher has launched.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in names:
            yield frame.f_code.co_name, frame.f_locals
        frame = frame.f_back


def calling_hook(not_through: tuple[str, ...]) -> str | None:
    """The step or hook that has called this. None outside any, or if one of these packages comes between."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if f"{frame.f_globals.get('__name__')}.".startswith(not_through):
            return None
        if frame.f_code.co_name in _HOOK_CALLERS:
            return str(frame.f_locals["hook_name"])
    return None


def in_signal_handler() -> bool:
    """Whether the caller is in a signal handler, and so may have come between any two lines of the run."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [getattr(each, "func", each) for each in handlers if callable(each)]
    codes = {getattr(each, "__code__", None) or getattr(type(each).__call__, "__code__", None) for each in functions}
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code in codes)
    # The same function may be called in the ordinary way too. For a signal, it is given the frame that was cut short.
    given = (each if type(each) is tuple else (each,) for frame in frames for each in frame.f_locals.values())
    return any(isinstance(each, types.FrameType) for values in given for each in values)


def held_by(generator: types.GeneratorType) -> list[object]:
    """What a generator holds, in its variables and on its stack. A sampler's shuffled order is nowhere else."""
    if (frame := generator.gi_frame) is None:
        return []
    namespaces = {id(frame.f_globals), id(frame.f_builtins), id(frame.f_locals)}
    found = gc.get_referents(generator)
    # In Python 3.10 the frame holds them. From 3.14 it holds the values that `set_variables` has replaced.
    if sys.version_info < (3, 14) and any(each is frame for each in found):
        found = [part for each in found for part in (gc.get_referents(each) if each is frame else [each])]
    return [each for each in found if id(each) not in namespaces]


def variables_of(generator: types.GeneratorType) -> dict[str, Any] | None:
    """A generator's local variables, or None if it has ended."""
    frame = generator.gi_frame
    return None if frame is None else dict(frame.f_locals)


def on_the_stack_of(generator: types.GeneratorType) -> list[object]:
    """What a generator holds more often than its variables account for."""
    held, variables = held_by(generator), (variables_of(generator) or {}).values()
    spare = collections.Counter(map(id, held)) - collections.Counter(map(id, variables))
    return [each for each in held if id(each) in spare]


def globals_named_by(generator: types.GeneratorType) -> list[object]:
    frame = generator.gi_frame
    return [] if frame is None else [frame.f_globals.get(name) for name in frame.f_code.co_names]


def set_variables(generator: types.GeneratorType, values: Mapping[str, object]) -> None:
    """Overwrite a generator's local variables. It cannot be copied, so a new one gets the counters of the old."""
    if (frame := generator.gi_frame) is not None:
        frame.f_locals.update(values)
        if sys.version_info < (3, 13):  # until then, `f_locals` is a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def held_where_raised(error: BaseException) -> list[object]:
    """The local variables of the functions that an error has come through."""
    return [value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values()]
