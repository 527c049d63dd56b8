"""Ids that were checked and grouped once, and the primitives that do that. Those have no gradients."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from segred._core.arrays import Array, Shape
from segred._core.device import Device, require_room
from segred._core.dtypes import INT64, LARGEST_INT, UINT8, position_type
from segred._core.records import Grouping, terms_of
from segred._core.tracing import Symbol
from segred._ops.frozen import Frozen, HeldIds, packed, unpacked
from segred._ops.reduce.folds import COUNTING, lengths_of
from segred._runtime.adapters import Operand, Spec
from segred._runtime.arguments import DEFERRED, Validate, as_offsets, as_segment_count, as_validate, require_rank
from segred._runtime.dispatch import apply, apply_all, entry, is_dynamo_reading, kept, to_numpy
from segred._runtime.ids import AnyIds, DeviceIds, GroupedIds, PlainIds, Rule, Segmented, checked_ids, count_of_segments
from segred._runtime.operands import as_ids, device_name
from segred._runtime.primitive import Primitive
from segred._runtime.signatures import Substitute, register


class Segments(Frozen):
    """Segment ids, checked and grouped once, to stand for `segment_ids` in any number of calls.

    The ids may have any order and rank, and a negative id drops its row. `num_segments` defaults to the largest
    id + 1. The object lives where the ids do, keeps no reference to them, and cannot be changed. Calls that take it
    skip the check and the sort, and are deterministic on every device. A pickled one comes back on the host.

    >>> segments = segred.Segments([2, 0, 2], 4)
    >>> segments
    Segments(shape=(3,), num_segments=4, device='cpu')
    >>> segred.unsorted_segment_sum([1.0, 2.0, 4.0], segments)
    array([2., 0., 5., 0.])
    """

    __slots__ = ("_count", "_held", "_shape", "_trusted", "_validated")
    __module__ = "segred"  # pickles name it, so it must not follow the file
    _held: HeldIds
    _count: int
    _shape: Shape
    _trusted: bool  # whether the arrays are known to be those that segred made
    _validated: bool  # whether the ids were checked, so that a fault in them must have come later

    def __new__(cls, segment_ids: Any, num_segments: int | None = None, *, validate: Validate = True) -> Segments:
        if isinstance(segment_ids, Segments):
            ids_of(segment_ids, as_segment_count(num_segments), Rule("segment_ids", validate=as_validate(validate)))
            return segment_ids
        ids, offsets, order = group_ids(segment_ids, num_segments, validate)
        held = HeldIds(ids, offsets, order if order.shape[0] else None)
        return cls._of(held, tuple(ids.shape), offsets.shape[0] - 1, True, was_checked(validate, offsets))

    @classmethod
    def from_offsets(cls, offsets: Any) -> Segments:
        """Group consecutive rows: segment s holds rows ``offsets[s]:offsets[s + 1]``, as with a CSR `indptr`.

        The offsets start at 0, never decrease, and end at the number of rows.

        >>> segred.segment_sum([1, 2, 4], segred.Segments.from_offsets([0, 2, 2, 3]))
        array([3, 0, 4])
        """
        given = as_offsets(offsets, "offsets")
        if not given.may_keep():
            raise ValueError("offsets cannot be traced, since their last value is a shape; pass in a Segments instead")
        offsets = kept(apply(Keep((GroupedIds((), given, Rule("offsets", validate=True), trusted=False),))))
        return cls._of(HeldIds(offsets=offsets), (int(to_numpy(offsets[-1:])[0]),), given.size - 1, True, True)

    @classmethod
    def from_lengths(cls, lengths: Any) -> Segments:
        """Group consecutive rows: segment s holds the next ``lengths[s]`` of them.

        >>> segred.segment_sum([1, 2, 4], segred.Segments.from_lengths([2, 0, 1]))
        array([3, 0, 4])
        """
        given = as_ids(lengths, "lengths")
        require_rank(given, "lengths", 1)
        if not given.may_keep():
            raise ValueError("lengths cannot be traced, since their sum is a shape; pass in a Segments instead")
        checked = PlainIds(given, LARGEST_INT, Rule("lengths", "Segments.from_lengths", True))
        try:
            offsets = apply(LengthsToOffsets(checked)).raw
        except IndexError as error:
            raise ValueError(str(error)) from None
        try:
            return cls.from_offsets(offsets)
        except ValueError:  # they have wrapped round
            raise ValueError("lengths add up to more than 2**63 - 1") from None

    @classmethod
    def _of(cls, held: HeldIds, shape: Shape, count: int, trusted: bool, validated: bool) -> Segments:
        return cls._holding(_held=held, _shape=shape, _count=count, _trusted=trusted, _validated=validated)

    def _ids(self, rule: Rule) -> AnyIds:
        rule = Rule(rule.argument, rule.function, self._validated and rule.validate, may_drop=True)
        return self._held.as_ids(self._shape, self._count, rule, self._trusted)

    def _signature(self) -> Hashable:
        return Segments, self._held.signature(), len(self._shape), self._trusted, self._validated

    @classmethod
    def _placeholder(cls, symbol: Symbol, substitute: Substitute) -> Segments:
        parts = substitute(symbol.get("._held")), symbol.get("._shape").items(), symbol.get("._count")
        return cls._of(*parts, symbol.value._trusted, symbol.value._validated)

    @property
    def num_segments(self) -> int:
        return self._count

    @property
    def counts(self) -> Any:
        """The number of rows in each segment, as a new int64 array beside the ids.

        >>> segred.Segments([2, 0, -1, 2]).counts
        array([1, 0, 2])
        """
        return count_rows(self)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the ids."""
        return self._shape

    def __repr__(self) -> str:
        device = device_name(self._held.arrays[1])
        return f"Segments(shape={self.shape}, num_segments={self.num_segments}, device={device!r})"

    def __deepcopy__(self, memo: object) -> Segments:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle is a public call, so it outlasts any change to how groups are held.
        ids = packed(apply(OffsetsToIds(self._ids(Rule("segments", validate=True)))).raw)
        return Segments, (ids, self.num_segments)


register(Segments, Segments._signature, Segments._placeholder)


@entry
def group_ids(segment_ids: Any, num_segments: int | None, validate: Validate) -> tuple[Any, ...]:
    rule = Rule("segment_ids", "Segments", as_validate(validate), may_drop=True)
    by = ids_of(unpacked(segment_ids), as_segment_count(num_segments), rule)
    return tuple(map(kept, apply_all(Group(by.given.may_keep(), by=by, axis=0))))


@entry
def count_rows(segments: Segments) -> Any:
    return apply(Lengths(segments._ids(Rule("segments", validate=True)))).raw


def was_checked(validate: Validate, array: Any) -> bool:
    """Tell whether a constructor that has returned would have refused a fault."""
    return bool(validate) and (validate != DEFERRED or (not is_dynamo_reading() and device_name(array) == "cpu"))


def ids_of(value: Any, bound: int | None, rule: Rule, lazy: bool = False) -> AnyIds:
    """Take in ids that should obey a rule, or a `Segments`."""
    if not isinstance(value, Segments):
        return PlainIds(as_ids(value, rule.argument, lazy), bound, rule)
    if bound is not None and bound != value.num_segments:
        raise ValueError(f"num_segments is {bound}, but {rule.argument} is a Segments of {value.num_segments}")
    return value._ids(rule)


class Keep(Primitive, stored_as="keep"):
    """Check ids or offsets, and return copies that nobody else can change."""

    all_ids: tuple[AnyIds, ...]

    is_structural = True

    def specs(self) -> list[Spec]:
        return [
            Spec(each.given.shape, position_type(each.size if each.values is None else each.known_bound))
            for each in self.all_ids
        ]

    def plan(self, device: Device) -> list[Array]:
        return [_copied(device, each) for each in checked_ids(device, *self.all_ids, looks_first=True)]


class Group(Segmented, stored_as="group"):
    """Check and group ids. Return a copy of them, the offsets, and the order."""

    may_skip_order: bool  # if so, an empty order stands for ids that proved to be ascending

    is_structural, can_batch = True, False

    def specs(self) -> list[Spec]:
        return [_ids_spec(self.by), *grouping_specs(self.by.size, self.by.known_bound)]

    def after_running(self, result: Operand) -> Group:
        return self.without_checks()

    def plan(self, device: Device) -> list[Array]:
        (by,) = checked_ids(device, self.by, looks_first=True)
        by.ascending &= self.may_skip_order
        offsets, order, _ = _grouped(device, by, count_of_segments(by))
        return [_copied(device, by), offsets, order or device.empty((0,), offsets.dtype)]


class Sort(Primitive, stored_as="sort"):
    """Sort a matrix's entries along one axis. Return the offsets, the order, and the other axis's ids in that order."""

    by: AnyIds
    other: AnyIds
    row_bytes: int = 0  # of the product that the sort is for, which must fit

    sizes, is_structural = ("row_bytes",), True

    def specs(self) -> list[Spec]:
        return [*grouping_specs(self.by.size, self.by.known_bound), _ids_spec(self.other)]

    def plan(self, device: Device) -> list[Array]:
        by, other = DeviceIds(device, self.by), DeviceIds(device, self.other)
        require_room(device, f"the product's {by.bound} rows", (by.bound, self.row_bytes), UINT8)
        offsets, order, _ = _grouped(device, by, f"the offsets of {by.bound} rows")
        terms = terms_of(other.flat().values.reshape((1, by.count, 1)), order, by.count)
        return [offsets, order, device.gather.rows(device, terms, terms.data.dtype).reshape(order.shape)]


class OffsetsToIds(Primitive, stored_as="offsets to ids"):
    """Return the ids behind a grouping, with -1 for each term that it drops."""

    by: AnyIds

    is_structural = True

    def specs(self) -> list[Spec]:
        return [_ids_spec(self.by)]

    def plan(self, device: Device) -> list[Array]:
        return [checked_ids(device, self.by)[0].from_grouping().reshape(self.by.shape)]


class LengthsToOffsets(Primitive, stored_as="lengths to offsets"):
    lengths: PlainIds

    is_structural = True

    def specs(self) -> list[Spec]:
        return [Spec((self.lengths.size + 1,), INT64)]

    def plan(self, device: Device) -> list[Array]:
        lengths, count = checked_ids(device, self.lengths, looks_first=True)[0].flat().values, self.lengths.size
        offsets, terms = device.zeros((count + 1,), INT64), terms_of(lengths.reshape((1, count, 1)), None, count)
        if count:
            fold, whole = COUNTING._replace(data=lengths.dtype), device.group.whole(device, count)
            device.scan.running_sums(device, fold, terms, whole, False, offsets.along(0, 1, count))
        return [offsets]


class Lengths(Primitive, stored_as="lengths"):
    by: AnyIds

    def specs(self) -> list[Spec]:
        return [Spec((self.by.known_bound,), INT64)]

    def plan(self, device: Device) -> list[Array]:
        return [lengths_of(device, checked_ids(device, self.by)[0].grouping().offsets)]


def _ids_spec(ids: AnyIds) -> Spec:
    return Spec(ids.shape, position_type(ids.known_bound))


def grouping_specs(count: int, segments: int) -> list[Spec]:
    return [Spec((length,), position_type(count)) for length in (segments + 1, count)]


def _grouped(device: Device, by: DeviceIds, subject: str) -> Grouping:
    require_room(device, subject, (by.bound,), INT64)
    return device.group.by_id(device, by.flat())


def _copied(device: Device, each: DeviceIds) -> Array:
    # An id out of range stays so in the narrower type.
    dtype, values = position_type(each.count if each.ids.values is None else each.bound), each.tests()[0].values
    return device.elementwise.apply(device, "saturate", [values], values.shape, dtype).reshape(each.ids.given.shape)
