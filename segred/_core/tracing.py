"""Records what a planner does as lines of Python, so that later calls can run the lines without the planner.

A planner is ordinary code that computes with `Symbol`s in place of sizes and addresses. Arithmetic on a symbol gives
another symbol. A comparison gives a bool, and records a guard that later calls must pass too.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, NoReturn, Self


class Untraceable(TypeError):
    """A planner needs something that no plan can repeat."""


class _Unknown:
    """The value of a step that a dry trace did not run."""


class Line(NamedTuple):
    text: str
    outcome: bool | None = None  # of a guard, whose text is its condition


END_OF_BLOCK = Line("")


class Trace:
    """The lines of one path through a planner. It runs each line as it records it, unless it is dry."""

    def __init__(self, constants: Mapping[Any, str], is_dry: bool = False) -> None:
        self.lines: list[Line] = []
        self.constants, self.is_dry = dict(constants), is_dry
        self.is_repeatable = True
        self._first_effect: int | None = None
        self._symbols: dict[Hashable, Symbol] = {}
        self.all_symbols: list[Symbol] = []
        self._contexts = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        for symbol in self.all_symbols:  # a planner leaves cycles, which must not keep the caller's arrays alive
            symbol.value = None
        self._contexts.close()

    def argument(self, number: int, value: Any) -> "Symbol":
        return Symbol(self, "", (), value, f"a{number}")

    def expression(self, template: str, *operands: Any) -> Any:
        """Return the value of an expression with no effects. Its line is recorded once, when another first needs it."""
        operands = tuple(map(_simplest, operands))
        key = template, *map(_identity, operands)
        if key not in self._symbols:
            values = [value_of(each) for each in operands]
            value = _Unknown if any(each is _Unknown for each in values) else _evaluator(template, len(values))(*values)
            self._symbols[key] = Symbol(self, template, operands, value)
        return _simplest(self._symbols[key])

    def lookup(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Like `expression`, for a call."""
        return self.expression(_call_template(len(arguments)), function, *arguments)

    def run(self, template: str, *operands: Any, if_dry: Any = _Unknown) -> "Symbol":
        """Record an expression that has effects, here and now."""
        symbol = Symbol(self, template, operands, if_dry)
        if self._first_effect is None:
            self._first_effect = len(self.lines)
        self._text(symbol)
        if not self.is_dry:
            symbol.value = _evaluator(template, len(operands))(*map(value_of, operands))
        return symbol

    def call(self, function: Callable[..., Any], *arguments: Any, if_dry: Any = _Unknown) -> "Symbol":
        """Like `run`, for a call."""
        return self.run(_call_template(len(arguments)), function, *arguments, if_dry=if_dry)

    def enter(self, manager: "Symbol") -> None:
        """Run the lines up to `leave` inside a context manager."""
        self.lines.append(Line(f"with {self._text(manager)}:"))
        if not self.is_dry:
            self._contexts.enter_context(manager.value)

    def leave(self) -> None:
        if self.lines[-1].text.startswith("with "):
            self.lines.append(Line("pass"))
        self.lines.append(END_OF_BLOCK)
        self._contexts.close()

    def guard(self, condition: "Symbol") -> bool:
        """Return a condition's truth, and keep the rest of the path for calls in which it is the same."""
        if condition.value is _Unknown:
            raise Untraceable("the next step depends on the values of an array")
        outcome = bool(condition.value)
        text = condition.variable or condition.template.format(*map(self._text, condition.operands))
        if Line(text, outcome) not in self.lines:
            self.lines.append(Line(text, outcome))
        return outcome

    def drop_effects(self) -> None:
        """Keep only the lines before the first with effects. From here on, only arguments may be used."""
        self._contexts.close()
        del self.lines[len(self.lines) if self._first_effect is None else self._first_effect :]

    def finish(self, result: Any) -> Any:
        """End the path with a result, which may be tuples of symbols, and return its value."""
        self.lines.append(Line(f"return {self._text(result)}"))
        return value_of(result)

    def _text(self, operand: Any) -> str:
        operand = _simplest(operand)
        if isinstance(operand, Symbol):
            if not operand.variable:
                text = operand.template.format(*map(self._text, operand.operands))
                operand.variable = f"v{len(self.lines)}"
                self.lines.append(Line(f"{operand.variable} = {text}"))
            return operand.variable
        if type(operand) is tuple:
            return f"({''.join(f'{self._text(each)}, ' for each in operand)})"
        if operand is None or type(operand) in (int, bool, str):
            return repr(operand)
        name = re.sub(r"\W", "_", f"{getattr(operand, '__name__', type(operand).__name__)}_{len(self.constants)}")
        return self.constants.setdefault((type(operand), operand), name)


def _arithmetic(sign: str, is_reflected: bool = False) -> Callable[["Symbol", Any], Any]:
    def method(self: "Symbol", other: Any) -> Any:
        return _combined(sign, other, self) if is_reflected else _combined(sign, self, other)

    return method


def _comparison(sign: str) -> Callable[["Symbol", Any], Any]:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, int | Symbol):
            return NotImplemented
        a, b, template = _simplest(self), _simplest(other), f"{{}} {sign} {{}}"
        if a is b or not (isinstance(a, Symbol) or isinstance(b, Symbol)):
            return _evaluator(template, 2)(*((0, 0) if a is b else (a, b)))
        outcome = self.trace.guard(self.trace.expression(template, a, b))
        if outcome and sign == "==":
            # From here on the two are one, which spares guards and arithmetic.
            replaced, kept = (b, a) if _depth(a) <= _depth(b) else (a, b)
            replaced.equal = kept
        return outcome

    return method


class Symbol:
    """A value that each run of a plan works out anew. An integer one can stand wherever a planner takes a size."""

    __slots__ = ("depth", "equal", "operands", "template", "trace", "value", "variable")

    def __init__(self, trace: Trace, template: str, operands: tuple[Any, ...], value: Any, variable: str = "") -> None:
        self.trace, self.template, self.operands, self.value, self.variable = trace, template, operands, value, variable
        self.depth = 1 + max(map(_depth, operands), default=0)  # more than that of any symbol that it is made of
        self.equal: Symbol | int | None = None  # what a guard has shown it to be
        trace.all_symbols.append(self)

    def get(self, suffix: str) -> Any:
        """Return an attribute, an item or a method's result, as in ``array.get(".shape")``."""
        return self.trace.expression("{}" + suffix, self)

    def items(self) -> tuple[Any, ...]:
        """Return the items of a tuple whose length is part of the plan's signature."""
        return tuple(self.get(f"[{i}]") for i in range(len(self.value)))

    __add__, __sub__, __mul__, __floordiv__, __mod__ = map(_arithmetic, ("+", "-", "*", "//", "%"))
    __lshift__, __rshift__, __and__, __or__ = map(_arithmetic, ("<<", ">>", "&", "|"))
    __radd__, __rsub__, __rmul__, __rfloordiv__, __rmod__, __rlshift__, __rand__, __ror__ = (
        _arithmetic(sign, is_reflected=True) for sign in ("+", "-", "*", "//", "%", "<<", "&", "|")
    )
    __eq__, __lt__, __le__, __gt__, __ge__ = map(_comparison, ("==", "<", "<=", ">", ">="))
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Any:
        return 0 - self

    def bit_length(self) -> Any:
        known = _simplest(self)
        return known.get(".bit_length()") if isinstance(known, Symbol) else known.bit_length()

    def __bool__(self) -> bool:
        known = _simplest(self)
        return self.trace.guard(known) if isinstance(known, Symbol) else bool(known)

    def __index__(self) -> int:
        """Fix the value for the rest of the path, as choosing a kernel by it does."""
        value = 0 if self.value is _Unknown else int(self.value)
        self.__eq__(value)
        return value

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise Untraceable("these integers are an array's values, not sizes")

    def __repr__(self) -> str:
        return repr(self.value)


def value_of(operand: Any) -> Any:
    """Return what an operand is in the call that is being traced. Only an error's wording may depend on that."""
    if isinstance(operand, Symbol):
        return operand.value
    return tuple(map(value_of, operand)) if type(operand) is tuple else operand


def _simplest(operand: Any) -> Any:
    while isinstance(operand, Symbol) and operand.equal is not None:
        operand = operand.equal
    return operand


def _depth(operand: Any) -> int:
    return operand.depth if isinstance(operand, Symbol) else 0


def _identity(operand: Any) -> Hashable:
    if isinstance(operand := _simplest(operand), Symbol):
        return id(operand)
    return tuple(map(_identity, operand)) if type(operand) is tuple else (type(operand).__name__, operand)


@functools.lru_cache(1024)
def _evaluator(template: str, count: int) -> Callable[..., Any]:
    names = [f"x{i}" for i in range(count)]
    return eval(f"lambda {', '.join(names)}: {template.format(*names)}")


def _call_template(count: int) -> str:
    return f"{{}}({', '.join(['{}'] * count)})"


def _as_multiple(operand: Any) -> tuple[Any, int]:
    """Split off the constant factor, such as the size of an element in a stride."""
    if isinstance(operand, Symbol) and operand.template == "{} * {}" and isinstance(operand.operands[1], int):
        return operand.operands[0], operand.operands[1]
    return operand, 1


def _combined(sign: str, a: Any, b: Any) -> Any:
    """Return ``a sign b``, with no line for what is known already."""
    a, b, template = _simplest(a), _simplest(b), f"{{}} {sign} {{}}"
    if not (isinstance(a, Symbol) or isinstance(b, Symbol)):
        return _evaluator(template, 2)(a, b)
    if sign in ("+", "*", "&", "|") and not isinstance(a, Symbol):
        a, b = b, a
    if isinstance(b, Symbol):
        (base, factor), (other, other_factor) = _as_multiple(a), _as_multiple(b)
        if sign == "*" and factor * other_factor != 1:
            return base * other * (factor * other_factor)
        if sign in ("-", "%", "//") and a is b:  # no planner divides by 0
            return int(sign == "//")
        return b.trace.expression(template, a, b)
    base, factor = _as_multiple(a)
    if b == (1 if sign in ("*", "//") else 0) and sign not in ("%", "&"):
        return a
    if (sign in ("*", "&") and b == 0) or (sign == "%" and factor % b == 0):
        return 0
    if factor != 1 and (sign == "*" or (sign == "//" and factor % b == 0)):
        return base * (factor * b if sign == "*" else factor // b)
    return a.trace.expression(template, a, b)


def _chosen(sign: str, a: int, b: int) -> int:
    operands = a, b = _simplest(a), _simplest(b)
    template = f"{{0}} if {{0}} {sign} {{1}} else {{1}}"
    symbols = [each for each in operands if isinstance(each, Symbol) and a is not b]
    return symbols[0].trace.expression(template, a, b) if symbols else a if a is b else _evaluator(template, 2)(a, b)


def minimum(a: int, b: int) -> int:
    """Unlike `min`, this needs no guard, so that one path serves both cases."""
    return _chosen("<", a, b)


def maximum(a: int, b: int) -> int:
    return _chosen(">", a, b)


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def common_power_of_two(most: int, *values: int) -> int:
    """Return the largest power of two up to `most`, which is one too, that divides all the values."""
    while any(value % most for value in values):
        most //= 2
    return most


def is_same(a: int | tuple[int, ...], b: int | tuple[int, ...]) -> bool:
    """Tell, with no guard, whether two sizes or shapes are equal in every call on this path."""
    return _identity(a) == _identity(b)
