"""Running an optimizer's rule on stand-ins for a row, with decay and `max_norm` around it."""

import traceback
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from rowmill.ops.symbols import RuleError, Tape


def record(optimizer: Any, kinds: Mapping[str, str], h: SimpleNamespace) -> Tape:
    tape, state = Tape(), SimpleNamespace()
    w, g = tape.add(("weight", 0), True), tape.add(("gradient", 0), True)
    for number, (name, kind) in enumerate(kinds.items()):
        setattr(state, name, tape.add((kind, number), kind == "vector"))
    decays = h.weight_decay and (h.decay == "exact" or not optimizer._rule_decays)
    try:
        new = optimizer.rule(
            w, g + h.weight_decay * w if decays and h.decay == "l2" else g, state, h
        )
        if new is None:
            raise RuleError("it must return the row's new value")
        if len(vars(state)) != len(kinds):
            raise RuleError(f"it sets undeclared state {sorted(vars(state).keys() - kinds)}")
        new = tape.number(new)
        if decays and h.decay != "l2":
            new = new - optimizer._decay_rate(h) * w
        if h.max_norm is not None:
            new = new if new.wide else new + 0 * w
            new = new * (h.max_norm / new.norm()).clamp(max=1)
        tape.results.append(new.index)
        for name, kind in kinds.items():
            result = tape.number(getattr(state, name))
            if result.wide and kind != "vector":
                raise RuleError(f"{name!r} is a {kind}, but gets a whole row; try .mean()")
            tape.results.append(result.index)
    except (TypeError, AttributeError) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "rule"]
        place = "".join(f" ({f.filename}, line {f.lineno}: {f.line})" for f in frames[-1:])
        name = type(optimizer).__name__
        raise TypeError(f"{name}.rule cannot be compiled: {error}{place}") from error
    return tape
