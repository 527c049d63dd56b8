"""The one cache of plans, for every operation, front end and backend.

It takes no lock, so it is safe after fork. Threads that race may lose a path, which a later call traces again.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

from segred._core.plan import MISS, Plan
from segred._core.tracing import Trace, Untraceable
from segred._runtime.signatures import SIGNERS, signature_of
from segred._runtime.tracer import Tracer

_MOST_PLANS = 1024

_plans: dict[Hashable, Plan] = {}


def run_public(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: tuple[str, ...] = ()) -> Any:
    """Call a function that is written in primitives. `keywords` names the last arguments.

    Where no plan can stand for it, the function itself runs, and each of its primitives finds a plan of its own.
    """
    key = function, keywords, *[SIGNERS[type(each)](each) for each in arguments]
    if (plan := _plans.get(key)) and (result := plan.run(*arguments)) is not MISS:
        return result
    # Another thread may add a sort to a matrix before the trace has read it.
    return _trace(key, arguments, keywords, True, still_fits=functools.partial(_fits, key, arguments))


def run_direct(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of placeholders, for arrays from `Adapter.as_direct`."""
    return run_keyed((function, *[SIGNERS[type(each)](each) for each in arguments]), arguments)


def run_keyed(key: tuple[Any, ...], arguments: tuple[Any, ...], is_public: bool = False) -> Any:
    """Serve a caller that knows enough to sign its arguments sooner. The key starts with the function."""
    if (plan := _plans.get(key)) and (result := plan.run(*arguments)) is not MISS:
        return result
    return _trace(key, arguments, (), is_public)


def plan_ahead(function: Callable[..., Any], *arguments: Any) -> None:
    """Plan a `run_direct`, and compile its kernels, without touching the arrays' memory.

    A path that depends on the values of ids is left to the call itself.
    """
    with contextlib.suppress(Untraceable):
        _trace((function, *map(signature_of, arguments)), arguments, is_dry=True)


def _trace(
    key: tuple[Any, ...],
    arguments: tuple[Any, ...],
    keywords: tuple[str, ...] = (),
    is_public: bool = False,
    is_dry: bool = False,
    still_fits: Callable[[], bool] = lambda: True,
) -> Any:
    function, plan, is_keyed = key[0], _plans.get(key) or Plan(len(arguments)), True
    with Trace(plan.constants, is_dry) as trace:
        symbols, tracer = [trace.argument(*each) for each in enumerate(arguments)], Tracer(trace, is_public)
        try:
            values = list(map(tracer.substitute, symbols))
            is_keyed = still_fits()
            returned = tracer.finish(_call(function, keywords, *values))
        except TypeError:
            # Untraceable is one. Any other is worded better with the caller's own objects.
            if not is_public:
                raise
            returned = MISS
            trace.drop_effects()
        result = trace.finish(trace.call(_call, function, keywords, *symbols) if returned is MISS else returned)
    if is_keyed and trace.is_repeatable:
        _plans[key] = plan.extended(trace)
        for oldest in list(_plans)[:-_MOST_PLANS]:
            _plans.pop(oldest, None)
    return result


def _fits(key: tuple[Any, ...], arguments: tuple[Any, ...]) -> bool:
    return key[2:] == tuple(map(signature_of, arguments))


def _call(function: Callable[..., Any], keywords: tuple[str, ...], *arguments: Any) -> Any:
    split = len(arguments) - len(keywords)
    return function(*arguments[:split], **dict(zip(keywords, arguments[split:], strict=True)))


def forget() -> None:
    """Drop every plan, after a change to what planners take for constant."""
    _plans.clear()
