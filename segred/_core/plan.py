"""Joins the traced paths of one signature into one Python function."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final, TypeAlias

from segred._core.tracing import END_OF_BLOCK, Line, Trace

MISS: Final = object()  # what a plan returns for a call that takes a path which it has not seen
_MOST_PATHS = 48

Path: TypeAlias = tuple[Line, ...]


class Plan:
    """It never changes, so threads share it without a lock. A guard at which two paths part becomes a branch."""

    def __init__(self, arity: int, paths: tuple[Path, ...] = (), constants: Mapping[Any, str] | None = None) -> None:
        self._arity, self._paths, self.constants = arity, paths, constants or {}
        self.run: Callable[..., Any] = self._compile_and_run if paths else lambda *arguments: MISS

    def extended(self, trace: Trace) -> "Plan":
        """Return the plan with one more path, for a trace that began with this plan's constants."""
        path = tuple(trace.lines)
        others = [other for other in self._paths if _part_at_a_guard(path, other)]
        return Plan(self._arity, (*others[1 - _MOST_PATHS :], path), trace.constants)

    @property
    def source(self) -> str:
        parameters = ", ".join(f"a{i}" for i in range(self._arity))
        return "\n".join([f"def plan({parameters}):", *_statements(self._paths, 0, 1)])

    def _compile_and_run(self, *arguments: Any) -> Any:
        # Many calls come only once, so compiling waits for the second.
        names: dict[str, Any] = {name: constant for (_, constant), name in self.constants.items()} | {"MISS": MISS}
        exec(compile(self.source, "<segred plan>", "exec"), names)
        self.run = names["plan"]
        return self.run(*arguments)


def _part_at_a_guard(path: Path, other: Path) -> bool:
    """Paths that part elsewhere were traced before and after a change to the planner's constants."""
    partings = ((mine.outcome, theirs.outcome) for mine, theirs in zip(path, other, strict=False) if mine != theirs)
    return None not in next(partings, [None])


def _statements(paths: Sequence[Path], start: int, depth: int) -> Iterator[str]:
    """Write out paths that share their lines before `start`. Each branch ends in a return."""
    at, least_depth = start, depth
    while at < len(paths[0]):
        *others, (text, outcome) = lines = dict.fromkeys(path[at] for path in paths)
        indent = "    " * depth
        for line in others:
            yield f"{indent}if {line.text}:" if line.outcome else f"{indent}if not ({line.text}):"
            yield from _statements([path for path in paths if path[at] == line], at + 1, depth + 1)
        if (text, outcome) == END_OF_BLOCK:
            depth = max(depth - 1, least_depth)  # a branch within a block stays there until it returns
        elif outcome is None:
            yield indent + text
            depth += text.endswith(":")
        elif Line(text, not outcome) not in lines:
            yield f"{indent}if not ({text}): return MISS" if outcome else f"{indent}if {text}: return MISS"
        paths, at = [path for path in paths if path[at] == (text, outcome)], at + 1
