"""Atomic instructions, and how a term is combined into a total with them."""

from llvmlite import ir
from numba import types

from segred._codegen import rules
from segred._codegen.vec import I32, Memory, Target, Vec, where
from segred._core.dtypes import FLOAT32, INT32, INT64, UINT32, component, is_integral, unsigned
from segred._core.records import Fold
from segred.cuda._intrinsics import GLOBAL, GPU, SHARED, SUFFIX, address_in, fresh_loader, ptx


def _integer_atomic(operation: str, address: ir.Value, value: Vec) -> ir.Value:
    builder, operand = value.target.builder, value.first
    return builder.atomic_rmw(operation, builder.bitcast(address, operand.type.as_pointer()), operand, "monotonic")


@GPU.bind(types.int32)
def count_up(target: Target, counters: Memory, at: Vec) -> ir.Value:
    """Add 1 to an int32 atomically, and return its old value."""
    return _integer_atomic("add", counters.address(at, INT32), target.constant(1, INT32, 1))


@GPU.bind(types.int32)
def load_count(target: Target, counters: Memory, at: Vec) -> Vec:
    """Read an int32 that other blocks may be counting up."""
    fresh: Vec = fresh_loader(INT32, 1).rule(target, counters, at)  # type: ignore[attr-defined]
    return fresh


@GPU.bind()
def add_to(target: Target, cells: Memory, at: Vec, amount: Vec) -> None:
    _integer_atomic("add", cells.address(at, INT64), amount)


@GPU.bind()
def raise_to(target: Target, cells: Memory, at: Vec, value: Vec) -> None:
    _integer_atomic("max", cells.address(at, INT64), value)


@GPU.bind(types.int32)
def claim_slot(target: Target, tags: Memory, at: Vec, vacant: Vec, tag: Vec) -> ir.Value:
    """Give an int32 that is vacant this tag, and return the tag that it then has."""
    builder, wanted = target.builder, tag.astype(INT32).first
    cell = builder.bitcast(tags.address(at, INT32), I32.as_pointer())
    swap = builder.cmpxchg(cell, vacant.astype(INT32).first, wanted, "monotonic", "monotonic")
    return builder.select(builder.extract_value(swap, 1), wanted, builder.extract_value(swap, 0))


@GPU.bind()
def add_to_count(target: Target, counts: Memory, at: Vec, amount: Vec) -> None:
    _integer_atomic("add", counts.address(at, INT32), amount.astype(INT32))


def _as_real(fold: Fold, at: Vec, term: Vec) -> tuple[Vec, Vec]:
    return (
        (at * 2, term.view(component(term.dtype))) if fold.combine == "add" and term.dtype.kind == "c" else (at, term)
    )


def atomic_combine(fold: Fold, totals: Memory, at: Vec, term: Vec, is_shared: bool = False) -> None:
    """Combine elements of 4 bytes or more into global or shared memory, atomically and in no fixed order."""
    at, term = _as_real(fold, at, term)
    for i, element in enumerate(term.split()):
        _atomic_combine_one(fold, totals.address(at + i, term.dtype), element, is_shared)


def vector_atomic_add(fold: Fold, totals: Memory, at: Vec, term: Vec) -> None:
    """Add 2 or 4 float32s in one step, which flushes a subnormal term or total to zero."""
    at, term = _as_real(fold, at, term)
    _float_atomic_add(totals.address(at, FLOAT32), term, is_shared=False)


def is_tiny(term: Vec) -> Vec:
    """Beside a larger float32 than these, no subnormal matters. Nor can a sum of only larger ones be subnormal."""
    return abs(term) < 2.0**-100


def _float_atomic_add(address: ir.Value, term: Vec, is_shared: bool) -> None:
    builder, values = term.target.builder, [element.first for element in term.split()]
    operands = ", ".join(f"${i + 1}" for i in range(len(values)))
    shape, operands = (f".v{len(values)}", f"{{{operands}}}") if len(values) > 1 else ("", operands)
    text = f"red.{'shared' if is_shared else 'global'}.add{shape}.{SUFFIX[values[0].type]} [$0], {operands};"
    ptx(builder, text, None, address_in(builder, address, SHARED if is_shared else GLOBAL), *values, effects=True)


def _add_by_halves(address: ir.Value, term: Vec) -> None:
    """Shared memory adds 32 bits in one step, and 64 only by trying until no other thread interferes."""
    target, (low, high) = term.target, term.view(UINT32).split()
    old = target.scalar(_integer_atomic("add", address, low), UINT32)
    high = where(old + low < low, high + 1, high)
    with target.when(high.differs(0)):
        _integer_atomic("add", target.builder.gep(address, [I32(4)]), high)


def _atomic_combine_one(fold: Fold, address: ir.Value, term: Vec, is_shared: bool) -> None:
    builder = term.target.builder
    if fold.combine == "multiply":
        _compare_and_swap(fold, address, term)
    elif is_shared and term.dtype.itemsize == 8 and fold.combine != "add":
        _compare_and_swap(fold, address, term, guess=term.like(rules.identity(fold)))
    elif is_shared and term.dtype.itemsize == 8 and is_integral(term.dtype):
        _add_by_halves(address, term)
    elif is_integral(term.dtype):
        _integer_atomic("u" * (term.dtype.kind == "u" and fold.combine != "add") + fold.combine, address, term)
    elif fold.combine != "add":
        # Floats order as signed integers if positive, and backwards as unsigned ones if not. NaN gets the far end.
        bits, is_max = term.bits(), fold.combine == "max"
        bits = where(term.differs(term), bits.like(2 ** (8 * term.dtype.itemsize - is_max) - 1), bits)
        with builder.if_else((bits >> (8 * term.dtype.itemsize - 1)).equals(0).first) as (positive, negative):
            with positive:
                _integer_atomic(fold.combine, address, bits)
            with negative:
                _integer_atomic("umin" if is_max else "umax", address, bits)
    elif term.dtype == FLOAT32 and not is_shared:  # only global memory flushes subnormals
        with builder.if_else(is_tiny(term).first) as (tiny, ordinary):
            with tiny, builder.if_then(term.differs(0).first):
                _compare_and_swap(fold, address, term)
            with ordinary:
                _float_atomic_add(address, term, is_shared)
    else:
        _float_atomic_add(address, term, is_shared)


def _compare_and_swap(fold: Fold, address: ir.Value, term: Vec, guess: Vec | None = None) -> None:
    """It does not try again where the term would change nothing, as is usual for a min or a max."""
    target, builder, word = term.target, term.target.builder, ir.IntType(8 * term.dtype.itemsize)

    def combined(bits: ir.Value) -> ir.Value:
        return rules.combine(fold, target.scalar(bits, unsigned(term.dtype)).view(term.dtype), term).bits().first

    cell = builder.bitcast(address, word.as_pointer())
    first, before = builder.load(cell) if guess is None else guess.bits().first, builder.block
    again, done = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(again)
    builder.position_at_end(again)
    old = builder.phi(word)
    seen = builder.extract_value(builder.cmpxchg(cell, old, combined(old), "monotonic", "monotonic"), 0)
    old.add_incoming(first, before)
    old.add_incoming(seen, builder.block)
    is_done = builder.or_(builder.icmp_unsigned("==", seen, old), builder.icmp_unsigned("==", seen, combined(seen)))
    builder.cbranch(is_done, done, again)
    builder.position_at_end(done)
