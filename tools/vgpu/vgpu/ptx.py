"""Parses PTX text into functions, variables and instructions."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field

from .errors import Unsupported

BITS = {f"{kind}{bits}": bits for kind in "bsu" for bits in (8, 16, 32, 64)}
BITS |= {"pred": 8, "b128": 128, "f16": 16, "bf16": 16, "f16x2": 32, "bf16x2": 32, "f32": 32, "f64": 64}

_NAME = r"[A-Za-z_$%][\w$]*"
_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.S)
_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"]*)"[^\n]*')
_NOISE = re.compile(r"\.section\s+\S+\s*\{[^}]*\}|\.(?:version|target|address_size|file)\s[^\n]*|\.pragma\s[^;]*;")
_LINKAGE = r"(?P<linkage>(?:\.(?:visible|extern|weak|common)\s+)*)"
_FUNCTION = re.compile(
    rf"\s*{_LINKAGE}\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>{_NAME})\s*"
    r"(?:\((?P<params>[^)]*)\))?(?P<directives>[^;{]*)(?P<end>[;{])"
)
_STATEMENT = re.compile(
    rf"\s*(?:(?P<brace>[{{}}])|\.loc\s+(?P<file>\d+)\s+(?P<line>\d+)[^\n]*|(?P<label>{_NAME})\s*:(?!:)|(?P<text>[^;]*);)"
)
_DECLARATION = re.compile(
    rf"\s*{_LINKAGE}\.(?P<space>reg|global|const|shared|local|param)\b"
    r"(?P<qualifiers>(?:\s*\.(?:align\s+\d+|attribute\([^)]*\)|\w+))*)\s*(?P<names>[^=]*)(?:=(?P<values>.*))?",
    re.S,
)
_INSTRUCTION = re.compile(rf"(?:@\s*(!?\s*{_NAME})\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"(?:\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,])+")


@dataclass(eq=False)
class Register:
    type: str


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    type: str
    size: int  # 0 for dynamic shared memory
    align: int
    values: list[str]
    scope: Scope


@dataclass(eq=False)
class Label:
    targets: list[str] = field(default_factory=list)  # of a .branchtargets list


@dataclass(eq=False)
class Instruction:
    opcode: str
    operands: list[str]
    guard: str | None
    scope: Scope
    source: str  # file:line, if the PTX has line information

    def __str__(self) -> str:
        text = f"{self.opcode} {', '.join(self.operands)}".strip()
        return f"`{text}` ({self.source})" if self.source else f"`{text}`"


@dataclass(eq=False)
class Function:
    name: str
    is_kernel: bool
    directives: dict[str, list[int]]  # such as maxntid
    results: list[Variable] = field(default_factory=list)
    params: list[Variable] = field(default_factory=list)
    body: list[Instruction | Label] = field(default_factory=list)


Symbol = Register | Variable | Label | Function


class Scope:
    def __init__(self, parent: Scope | None = None) -> None:
        self.parent = parent
        self.symbols: dict[str, Symbol] = {}

    def find(self, name: str) -> Symbol | None:
        scope: Scope | None = self
        while scope and name not in scope.symbols:
            scope = scope.parent
        return scope.symbols[name] if scope else None


def literal_bits(text: str, type: str) -> int | None:
    """Returns the bits of a literal as a value of `type`, or None if `text` is no literal."""
    if match := re.fullmatch(r"(-?)(0[xX][\da-fA-F]+|0[bB][01]+|\d+)U?", text):
        number = int(match[1] + match[2], 8 if re.fullmatch(r"0\d+", match[2]) else 0)
        if type not in ("f32", "f64"):
            return int(number != 0) if type == "pred" else number % (1 << BITS[type])
        value = float(number)
    elif match := re.fullmatch(r"(-?)0[fFdD]([\da-fA-F]{8}|[\da-fA-F]{16})", text):
        width = 4 * len(match[2])
        bits = int(match[2], 16) ^ bool(match[1]) << width - 1
        if width == BITS[type]:
            return bits
        (value,) = struct.unpack(">f" if width == 32 else ">d", bits.to_bytes(width // 8, "big"))
    elif re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        value = float(text)
    else:
        return None
    return int.from_bytes(struct.pack({16: ">e", 32: ">f", 64: ">d"}[BITS[type]], value), "big")


class Program:
    """The PTX units of one link."""

    def __init__(self, units: Iterable[str]) -> None:
        self.kernels: dict[str, Function] = {}
        self.functions: list[Function] = []
        self.variables: list[Variable] = []  # those in global and constant memory
        self._exports = Scope()
        for text in units:
            self._parse_unit(text)

    def _parse_unit(self, text: str) -> None:
        text = _COMMENT.sub(lambda match: match[1] or " ", text.rstrip("\0"))
        files = dict(_FILE.findall(text))
        text = _NOISE.sub("", text).rstrip()
        scope, position = Scope(self._exports), 0
        while position < len(text):
            if header := _FUNCTION.match(text, position):
                position = header.end()
                if header["end"] == "{":
                    position = self._parse_function(header, scope, files)
            else:
                end = text.index(";", position)
                self._declare(text[position:end], scope)
                position = end + 1

    def _parse_function(self, header: re.Match[str], unit: Scope, files: dict[str, str]) -> int:
        directives = {
            name: [int(number) for number in re.findall(r"\d+", values)]
            for name, values in re.findall(r"\.(\w+)([^.]*)", header["directives"])
        }
        function = Function(header["name"], header["kind"] == "entry", directives)
        self._define(function.name, function, header["linkage"], unit)
        self.functions.append(function)
        if function.is_kernel:
            self.kernels[function.name] = function
        scope = Scope(unit)
        for group, variables in ("results", function.results), ("params", function.params):
            for declaration in filter(str.strip, (header[group] or "").split(",")):
                if ".param" not in declaration:
                    raise Unsupported(f"unsupported PTX parameter `{declaration.strip()}`")
                variables += self._declare(declaration, scope)

        position, source, label = header.end(), "", Label()
        while scope is not unit:
            match = _STATEMENT.match(header.string, position)
            assert match and scope.parent, "ptxas accepted this text"
            position, text = match.end(), (match["text"] or "").strip()
            if match["brace"]:
                scope = Scope(scope) if match["brace"] == "{" else scope.parent
            elif match["line"]:
                source = f"{files.get(match['file'], '?')}:{match['line']}"
            elif match["label"]:
                label = scope.symbols[match["label"]] = Label()
                function.body.append(label)
            elif text.startswith((".branchtargets", ".calltargets", ".callprototype")):
                label.targets = re.findall(_NAME, text)[1:]
            elif text.startswith("."):
                self._declare(text, scope)
            elif parts := _INSTRUCTION.fullmatch(text):
                guard, opcode, operands = (part and "".join(part.split()) for part in parts.groups())
                function.body.append(Instruction(opcode, _OPERAND.findall(operands), guard, scope, source))
            elif text:
                raise Unsupported(f"unsupported PTX statement `{text}`")
        return position

    def _declare(self, text: str, scope: Scope) -> list[Variable]:
        match = _DECLARATION.fullmatch(text)
        qualifiers = re.findall(r"\.(\w+)", match["qualifiers"]) if match else []
        type = next((word for word in qualifiers if word in BITS), None)
        if not match or not type or {"v2", "v4"} & set(qualifiers):
            raise Unsupported(f"unsupported PTX declaration `{text.strip()}`")
        space, names = match["space"], "".join(match["names"].split()).split(",")
        if space == "reg":
            for name in names:
                stem, _, count = name.rstrip(">").partition("<")
                for suffix in range(int(count)) if count else [""]:
                    scope.symbols[f"{stem}{suffix}"] = Register(type)
            return []

        values = re.findall(r"[^{},]+", "".join((match["values"] or "").split()))
        align = re.search(r"\.align\s+(\d+)", match["qualifiers"].partition(".ptr")[0])
        variables = []
        for declarator in names:
            name, *extents = declarator.replace("]", "").split("[")
            size = BITS[type] // 8 * math.prod(int(extent) if extent else len(values) for extent in extents)
            if "extern" in match["linkage"] and (space != "shared" or size):
                continue  # another unit defines it
            variable = Variable(name, space, type, size, int(align[1]) if align else BITS[type] // 8, values, scope)
            variables.append(variable)
            if self._define(name, variable, match["linkage"], scope) and space in ("global", "const"):
                self.variables.append(variable)
        return variables

    def _define(self, name: str, symbol: Symbol, linkage: str, scope: Scope) -> bool:
        """Returns False for a weak definition that loses to an earlier one."""
        if linkage and "visible" not in linkage and name in self._exports.symbols:
            return False
        (self._exports if linkage else scope).symbols[name] = symbol
        return True
