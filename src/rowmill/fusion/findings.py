"""What has been compiled of a model so far, and what not."""

from torch import Tensor

from rowmill.fusion.refusal import Cause, StrictError
from rowmill.fusion.trace import Trace


class Findings:
    """Collects what the traces of a model's calls report.

    Args:
        strict: a cause is an error.
    """

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.causes: dict[Cause, None] = {}
        self.traces = 0
        self.failure: Cause | None = None
        self.stretches: list[int] = []  # the number of calls in each
        self.whole_reads: dict[int, str] = {}  # by the id of a table's weight, where it is read

    def add_cause(self, cause: Cause) -> None:
        self.causes[cause] = None

    def add_failure(self, error: Exception) -> None:
        """Note that a recording has raised an error, which is mostly the call's own."""
        self.failure = Cause(f"a call that failed when it was recorded ({error!r})")

    def add_trace(self, trace: Trace) -> None:
        self.causes.update(dict.fromkeys(trace.causes))
        self.traces += 1
        self.stretches += trace.compiled
        self.whole_reads.update((id(weight), where) for weight, where in trace.whole_reads)

    def where_read(self, weight: Tensor) -> str | None:
        return self.whole_reads.get(id(weight))

    def check(self) -> None:
        if self.strict and self.causes:
            raise StrictError.naming(self.causes)
