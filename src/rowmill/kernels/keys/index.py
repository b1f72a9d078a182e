"""Two hash tables from int64 keys to numbers: a simple one, and one that keys can leave quickly."""

from typing import Any

from rowmill.kernels.jit.code import (
    I1,
    I8,
    I16,
    I32,
    I64,
    LINE,
    Array,
    Value,
    Variable,
    as_value,
    intrinsic,
    load,
    prefetch,
    repeat,
    select,
    vector,
    when,
)

PADDING = -2  # in place of a row, for the padding key
MAX_ROWS = 2**31 - 2
SLOT_SIZE = 12  # the key, and its number plus one; 0 marks a free slot
_PLACES = 5  # in a bucket
_HALF = 2**32 - 1


def slot_count(entries: Any) -> Any:
    return 2 * entries + 1


def bucket_count(entries: Any) -> Any:
    return (7 * entries >> 4) + 1


def _hash(key: Value, salt: Value, size: Value) -> Value:
    mixed = (key ^ salt) * 0x2545F4914F6CDD1D
    return ((mixed ^ (mixed >> 32)) * 0x61C8864680B583EB >> 32) * size >> 32


class HashIndex:
    """This hash table uses open addressing, in slots that are at most half full."""

    def __init__(self, address: Value, entries: Value, salt: Value) -> None:
        self._keys = Array(address, stride=SLOT_SIZE)
        self._numbers = Array(address + 8, I32, SLOT_SIZE)
        self._size, self._salt = slot_count(entries), salt

    def _slot(self, key: Value) -> Value:
        """Return the slot that holds `key`, or the free one where it belongs."""
        slot = Variable(_hash(key, self._salt, self._size))
        with repeat(lambda: (self._numbers[slot.value] != 0) & (self._keys[slot.value] != key)):
            slot.value = select(slot.value + 1 == self._size, 0, slot.value + 1)
        return slot.value

    def fetch(self, key: Value) -> None:
        prefetch(self._keys.at(_hash(key, self._salt, self._size)), 3 * SLOT_SIZE)

    def get(self, key: Value) -> Value:
        """Return the key's number, or -1."""
        return self._numbers[self._slot(key)] - 1

    def put(self, key: Value, number: Value) -> None:
        slot = self._slot(key)
        self._keys[slot], self._numbers[slot] = key, number + 1

    def setdefault(self, key: Value, number: Value) -> Value:
        slot = self._slot(key)
        stored = select(self._numbers[slot] == 0, number + 1, self._numbers[slot])
        self._keys[slot], self._numbers[slot] = key, stored
        return stored - 1


class _Bucket:
    """This is one cache line. Its keys fill the first places; a free place has the number 0."""

    def __init__(self, address: Value) -> None:
        self.keys, self.numbers = Array(address), Array(address + 8 * _PLACES, I32)
        # How many places are taken, and how many keys found it full and went on to a later one.
        self.used, self.passed = (Array(address + at, I16) for at in (LINE - 4, LINE - 2))

    def place(self, key: Value) -> Value:
        """Return the first place that has `key`, perhaps as a leftover, or else `_PLACES`."""
        equal = (load(self.keys.address, vector(I64, 8)) == key).cast(I8).to(I64, signed=False)
        return intrinsic("cttz", equal | 1 << _PLACES, as_value(1, I1))

    def number(self, key: Value) -> Value:
        """Return the key's number plus one, or 0 if the key is not here."""
        place = self.place(key)
        return self.numbers[place] & ((place - _PLACES) >> 32)


class BucketIndex:
    """A key is nearly always in its home bucket, so that a search takes one line and no branch."""

    def __init__(self, address: Value, entries: Value, salt: Value) -> None:
        self._first, self._count, self._salt = address, bucket_count(entries), salt

    def home(self, key: Value) -> Value:
        """Return the address of the key's first bucket, or a vector of them for a vector."""
        # Every product is of two halves, as vector instructions want.
        salted = key ^ self._salt
        mixed = (salted & _HALF) * 0x9E3779B1 + (salted >> 32) * 0x85EBCA77
        mixed = ((mixed ^ (mixed >> 32)) & _HALF) * 0xC2B2AE3D
        return ((mixed & _HALF) * (self._count & _HALF) >> 32) * LINE + self._first

    def _next(self, bucket: Value) -> Value:
        return select(bucket + LINE == self._first + self._count * LINE, self._first, bucket + LINE)

    def fetch(self, key: Value) -> None:
        prefetch(self.home(key))

    def get(self, key: Value, home: Value | None = None) -> Value:
        """Return the key's number, or -1."""
        home = self.home(key) if home is None else home
        number = Variable(_Bucket(home).number(key))
        with when(((number.value - 1) >> 32) & _Bucket(home).passed[0] != 0, likely=False):
            at = Variable(self._next(home))
            with repeat(lambda: at.value != home):
                bucket = _Bucket(at.value)
                number.value = bucket.number(key)
                done = (number.value != 0) | (bucket.passed[0] == 0)
                at.value = select(done, home, self._next(at.value))
        return number.value - 1

    def put(self, key: Value, number: Value) -> None:
        """Enter a key that is not there."""
        at = Variable(self.home(key))
        with repeat(lambda: _Bucket(at.value).used[0] == _PLACES):
            _Bucket(at.value).passed[0] += 1
            at.value = self._next(at.value)
        bucket = _Bucket(at.value)
        used = bucket.used[0]
        bucket.keys[used], bucket.numbers[used], bucket.used[0] = key, number + 1, used + 1

    def remove(self, key: Value) -> None:
        """The bucket's last key takes the place of this one."""
        home = self.home(key)
        # Records can be written behind the index's back, so the key may be missing after all.
        with when(self.get(key, home) >= 0, likely=True):
            at = Variable(home)
            with repeat(lambda: _Bucket(at.value).number(key) == 0):
                _Bucket(at.value).passed[0] -= 1
                at.value = self._next(at.value)
            bucket = _Bucket(at.value)
            place, last = bucket.place(key), bucket.used[0] - 1
            bucket.keys[place], bucket.numbers[place] = bucket.keys[last], bucket.numbers[last]
            bucket.numbers[last], bucket.used[0] = 0, last
