"""The native checks, against Python's own answers."""

import random
from collections import OrderedDict

import pytest

from rowmill.kernels.jit import checks
from rowmill.kernels.jit.checks import Checks, Probe


@pytest.mark.parametrize("versions", sorted({False, checks._DICTS_HAVE_VERSIONS}))
@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_checks_hold_exactly_while_the_watched_items_are_the_same(kind, versions, monkeypatch):
    monkeypatch.setattr(checks, "_DICTS_HAVE_VERSIONS", versions)
    rng, values = random.Random(0), [object(), object()]
    holders = [kind.fromkeys("abc", values[0]) for _ in range(2)]
    probes = [(Probe.ITEM, holder, key) for key in "ab" for holder in holders]
    holds = Checks([*probes, (Probe.LENGTH, holders[1], None)], values).holds
    answers = set()
    for _ in range(2000):
        holder, key = rng.choice(holders), rng.choice("abc")
        if rng.random() < 0.1:
            holder.pop(key, None)
        else:
            holder[key] = values[rng.random() < 0.1]
        same = len(holders[1]) == 3 and all(h.get(key) is values[0] for _, h, key in probes)
        assert bool(holds()) == same
        answers.add(same)
    assert answers == {False, True}


def test_ctrl_c_during_a_probe_is_not_lost():
    errors = []

    def ask(_):
        if errors:
            raise errors.pop()

    holds = Checks([(Probe.RESULT, ask, None)], None).holds
    errors += KeyboardInterrupt, KeyError
    assert not holds()
    with pytest.raises(KeyboardInterrupt):
        holds()
    assert holds()
