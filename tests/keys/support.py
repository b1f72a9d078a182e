import collections

import torch

import rowmill as rm


def keyed(rows=4, dim=3, table=None, **options):
    keys = rm.Keys(**({"seed": 7} | options))
    return rm.Tables({"t": rm.Table(rows, dim, keys=keys, **(table or {}))})


def column(*keys):
    return torch.tensor(keys, dtype=torch.int64)[:, None]


def step(tables, optimizer, *keys):
    out = tables(column(*keys))
    out.sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return out.detach()


def peek(tables, *keys):
    with torch.no_grad():
        return tables(column(*keys))


def first_values(*keys, dim=3, **options):
    """What these keys start as, from a table that has seen nothing else."""
    return keyed(len(keys) or 1, dim, **options)(column(*keys)).detach()


def held(tables, entry="t.keys"):
    """How often each key with a row has been seen."""
    return {key: count for key, count, _ in tables.state_dict()[entry].tolist() if count}


def snapshot(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def assert_unchanged(module, before):
    torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)


class DictionaryModel:
    """The rules of `rm.Keys`, without rows."""

    def __init__(self, rows, min_count, evict, max_waiting):
        self.rows, self.min_count, self.evict = rows, min_count, evict
        self.max_waiting, self.arrivals, self.date = max_waiting, 0, 0
        self.counts, self.dates, self.waiting, self.pinned = {}, {}, {}, set()

    def see(self, keys):
        """The keys that get a row, or None if there is no room."""
        seen = collections.Counter(keys)
        new = {
            k: n + self.waiting.get(k, (0, 0))[0] for k, n in seen.items() if k not in self.counts
        }
        due = [key for key, total in new.items() if total >= self.min_count]
        spare = [key for key in self.counts if self.evict and key not in self.pinned | set(seen)]
        excess = max(0, len(self.counts) + len(due) - self.rows)
        if excess > len(spare):
            return None
        spare.sort(key=lambda k: (self.counts[k] * (self.evict == "lfu"), self.dates[k], k))
        for key in spare[:excess]:
            del self.counts[key]
        self.date += 1
        for key, times in seen.items():
            if key in self.counts or key in due:
                self.counts[key] = new.get(key) or self.counts[key] + times
                self.dates[key] = self.date
                self.pinned.add(key)
                self.waiting.pop(key, None)
            elif key in self.waiting:
                self.waiting[key] = new[key], self.waiting[key][1]
            else:
                self.arrivals += 1
                self.waiting[key] = new[key], self.arrivals
        recent = self.arrivals - (self.max_waiting or 0)
        self.waiting = {key: entry for key, entry in self.waiting.items() if entry[1] > recent}
        return due
