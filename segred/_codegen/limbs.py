"""The sure way to an exact sum: one long integer, in units of the least subnormal.

Each int64 limb holds a 32-bit digit and room for carries, so two sums merge by adding their limbs. Two more words count
the positive and the negative infinities, with a NaN as one of each. A complex sum is two of these.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from segred._codegen import exact
from segred._codegen.vec import Memory, Target, Vec, joined, where
from segred._core.dtypes import FLOAT32, FLOAT64, INT64, DType, component
from segred._core.records import Fold

_DIGITS = {FLOAT32: 10, FLOAT64: 67}  # enough for 2**43 terms
_DIGIT = 2**32 - 1


def words_of(accumulator: DType) -> int:
    return (_DIGITS[component(accumulator)] + 2) * (2 if accumulator.kind == "c" else 1)


@dataclass(frozen=True)
class Limbs:
    """One sum in memory. It takes 2**30 terms, or as many sums that were carried, before it must be carried itself."""

    memory: Memory
    first: Vec
    dtype: DType

    @classmethod
    def local(cls, target: Target, dtype: DType) -> Limbs:
        zero = target.zeros(INT64, 1)
        limbs = cls(target.local(INT64, words_of(dtype)), zero, dtype)
        target.loop(zero, zero.like(words_of(dtype)), 1, lambda word: limbs.__setitem__(word, zero))
        return limbs

    def __getitem__(self, word: Vec | int) -> Vec:
        return self.memory.load(self.first + word, INT64, 1)

    def __setitem__(self, word: Vec | int, value: Vec) -> None:
        self.memory.store(self.first + word, value)

    def _parts(self) -> Iterator[Limbs]:
        part = component(self.dtype)
        return (Limbs(self.memory, self.first + at, part) for at in range(0, words_of(self.dtype), words_of(part)))

    def merge(self, other: Limbs, replaces: bool = False) -> None:
        def move(word: Vec) -> None:
            self[word] = other[word] if replaces else self[word] + other[word]

        self.first.target.loop(self.first.like(0), self.first.like(words_of(self.dtype)), 1, move)

    def add(self, term: Vec) -> None:
        for part, value in zip(self._parts(), term.view(component(self.dtype)).split(), strict=True):
            with term.target.either(abs(value) < math.inf, likely=True) as (finite, special):
                with finite:
                    part._add_finite(value)
                with special:
                    for word, counts in enumerate((~(value < 0), ~(value > 0)), _DIGITS[part.dtype]):
                        part[word] += where(counts, self.first.like(1), self.first.like(0))

    def _add_finite(self, value: Vec) -> None:
        fraction_bits, bits = np.finfo(self.dtype).nmant, value.view(np.dtype(f"i{self.dtype.itemsize}")).astype(INT64)
        sign, magnitude = bits >> 63, bits & (2 ** (8 * self.dtype.itemsize - 1) - 1)
        exponent = magnitude >> fraction_bits
        place = where(exponent > 0, exponent - 1, exponent)
        significand = ((magnitude - (place << fraction_bits)) ^ sign) - sign
        pieces = [significand] if self.dtype == FLOAT32 else [significand & _DIGIT, significand >> 32]
        carry = sign.like(0)
        for i, piece in enumerate(pieces):
            shifted = piece << (place & 31)
            self[(place >> 5) + i] += (shifted & _DIGIT) + carry
            carry = shifted >> 32
        self[(place >> 5) + len(pieces)] += carry

    def carry(self, sign: Vec | int = 1) -> None:
        """Multiply by a sign, and bring every digit but the last, which holds the sum's sign, into its range."""
        for part in self._parts():
            part._carry(self.first.like(sign))

    def _carry(self, sign: Vec) -> None:
        def step(word: Vec, carry: Vec) -> list[Vec]:
            total = self[word] * sign + carry
            self[word] = total & _DIGIT
            return [total >> 32]

        last = _DIGITS[self.dtype] - 1
        (carry,) = sign.target.loop(sign.like(0), sign.like(last), 1, step, sign.like(0))
        self[last] = self[last] * sign + carry

    def rounded(self, fold: Fold) -> Vec:
        """Return the sum in the accumulator's type. This uses up the limbs."""
        return joined(*(exact.to_accumulator(fold, part._as_float64(fold)) for part in self._parts())).view(self.dtype)

    def _as_float64(self, fold: Fold) -> Vec:
        zero, digits, loop = self.first.like(0), _DIGITS[self.dtype], self.first.target.loop
        self.carry()
        sign = (self[digits - 1] >> 63) | 1
        self.carry(sign)
        (top,) = loop(zero + 2, zero + digits, 1, lambda word, top: [where(self[word] > 0, word, top)], zero + 2)
        (below,) = loop(zero, top - 2, 1, lambda word, below: [below | self[word]], zero)

        # Three digits have more bits than a float64, so the lowest can stand for all that are below them.
        high = (self[top] << 16) | (self[top - 1] >> 16)
        low = ((self[top - 1] & 0xFFFF) << 32) | self[top - 2] | where(below > 0, zero + 1, zero)
        value = exact.sum_of_two(fold, (high * sign).astype(FLOAT64) * 2.0**48, (low * sign).astype(FLOAT64))
        exponent = (top - 2) * 32 + (np.finfo(self.dtype).minexp - np.finfo(self.dtype).nmant)
        for part in (exponent >> 1, exponent - (exponent >> 1)):  # the whole may be out of range
            value *= ((part + 1023) << 52).view(FLOAT64)

        rises, falls = self[digits] > 0, self[digits + 1] > 0
        special = where(rises & falls, value.like(math.nan), where(rises, value.like(math.inf), value.like(-math.inf)))
        return where(rises | falls, special, value)
