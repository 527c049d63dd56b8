"""The view of one instruction that a translation function gets, and the table of those functions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from enum import IntFlag
from typing import TYPE_CHECKING

from ..errors import Unsupported
from ..ptx import BITS, Function, Instruction, Register, Variable, literal_bits

if TYPE_CHECKING:
    from ..translate import FunctionWriter

INTEGERS = frozenset(type for type in BITS if type[0] in "bsu" and type[1].isdigit())
FLOATS = frozenset(type for type in BITS if "f" in type)

_SPECIAL_REGISTERS = {
    f"%{name}.{axis}": f"{field}[{index}]"
    for name, field in {
        "tid": "t->tid",
        "ctaid": "t->block->ctaid",
        "ntid": "vg_now.block",
        "nctaid": "vg_now.grid",
    }.items()
    for index, axis in enumerate("xyz")
} | {
    "WARP_SZ": "32",
    "%laneid": "t->lane",
    "%warpid": "t->warp",
    "%nwarpid": "64",
    "%smid": "(t->block->ctaid[0] % vg_now.sm_count)",
    "%nsmid": "vg_now.sm_count",
    "%lanemask_eq": "(1u << t->lane)",
    "%lanemask_lt": "((1u << t->lane) - 1)",
    "%lanemask_le": "((2u << t->lane) - 1)",
    "%lanemask_ge": "(~0u << t->lane)",
    "%lanemask_gt": "(~1u << t->lane)",
    "%dynamic_smem_size": "vg_now.dynamic_shared",
    "%clock": "t->executed",
    "%clock64": "t->executed",
    "%globaltimer": "t->executed",
}


class Ordering(IntFlag):
    """What an access or a fence means to other blocks; vg_ordering in abi.h."""

    WEAK = 0
    STRONG = 1
    ACQUIRE = 2
    RELEASE = 4
    NON_COHERENT = 8
    NO_RESULT = 16
    COMPARES = 32


def ctype(type: str) -> str:
    """The C type that holds a PTX type. Floats are held as bits."""
    return type if type[0] == "s" else f"u{BITS[type]}"


def elements(operand: str) -> list[str]:
    """The members of a {vector} or a (list); a scalar is its own only member."""
    return [name for name in operand.strip("{}()").split(",") if name]


class Op:
    def __init__(self, instruction: Instruction, site: int, writer: FunctionWriter) -> None:
        self.instruction = instruction
        self.operands = instruction.operands
        self.site = site
        self.writer = writer
        self.ordering = Ordering.WEAK
        self.name, *suffixes = instruction.opcode.split(".")
        self.types = [suffix for suffix in suffixes if suffix in BITS]
        self.type = self.types[-1] if self.types else ""
        self.modifiers = [suffix for suffix in suffixes if suffix not in BITS]

    @property
    def bits(self) -> int:
        return BITS[self.type]

    @property
    def signed(self) -> bool:
        return self.type[0] == "s"

    def take(self, *choices: str) -> str:
        """Removes and returns the first modifier that is among `choices`, or returns ''."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return ""

    def need(self, *choices: str) -> str:
        if modifier := self.take(*choices):
            return modifier
        raise Unsupported(f"expected one of .{', .'.join(choices)}")

    def ignore(self, *prefixes: str) -> None:
        self.modifiers = [modifier for modifier in self.modifiers if not modifier.startswith(prefixes)]

    def value(self, text: str, type: str) -> str:
        """A C expression for a register, literal or address, as `ctype(type)`."""
        if text.startswith("!"):
            return f"!{self.value(text[1:], type)}"
        symbol = self.instruction.scope.find(text)
        if isinstance(symbol, Register):
            expression = self.writer.register(symbol)
        elif isinstance(symbol, (Variable, Function)):
            if BITS[type] < 64 and getattr(symbol, "space", "") not in ("shared", "local"):
                raise Unsupported(f"a 32-bit address of {text}")
            expression = self.writer.address(symbol)
        elif (bits := literal_bits(text, type)) is not None:
            expression = f"{bits:#x}ul"
        elif text in _SPECIAL_REGISTERS:
            expression = _SPECIAL_REGISTERS[text]
        elif (parts := text.partition("+"))[2]:
            expression = f"({self.value(parts[0], type)} + {self.value(parts[2], type)})"
        else:
            raise Unsupported(f"unknown operand {text}")
        return f"(({ctype(type)}){expression})"

    def source(self, index: int, type: str = "") -> str:
        return self.value(self.operands[index], type or self.type)

    def sources(self, type: str = "") -> list[str]:
        return [self.source(index, type) for index in range(1, len(self.operands))]

    def assign(self, target: str, expression: str, type: str = "") -> str:
        """A statement that sets a register. A wider register is extended as `type` says."""
        if target in ("_", ""):
            return ""
        register = self.instruction.scope.find(target)
        if not isinstance(register, Register):
            raise Unsupported(f"unknown destination {target}")
        return f"{self.writer.register(register)} = ({ctype(type or self.type)})({expression});"

    def result(self, expression: str, type: str = "") -> str:
        return self.assign(self.operands[0], expression, type)

    def result_pair(self, first: str, type: str, predicate: str) -> str:
        """Sets `d` or `d|p`."""
        target, _, flag = self.operands[0].partition("|")
        return self.assign(target, first, type) + self.assign(flag, predicate, "pred")


Handler = Callable[[Op], str]
_HANDLERS: dict[str, list[tuple[Collection[str] | None, Handler]]] = defaultdict(list)


def instruction(*names: str, types: Collection[str] | None = None) -> Callable[[Handler], Handler]:
    """Registers a function for these instructions, when their last type is among `types`."""

    def register(handler: Handler) -> Handler:
        for name in names:
            _HANDLERS[name].append((types, handler))
        return handler

    return register


def translate(op: Op) -> str:
    """A modifier that the handler does not take is an error, so none is dropped unnoticed."""
    for types, handler in _HANDLERS.get(op.name, []):
        if types is None or op.type in types:
            code = handler(op)
            if op.modifiers:
                raise Unsupported(f"no translation for .{'.'.join(op.modifiers)}")
            return code
    raise Unsupported("no translation for this opcode")
