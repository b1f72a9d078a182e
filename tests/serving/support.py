"""A log with every kind of column, and records of the odd values that programs send."""

import datetime
import decimal

import numpy as np
import polars as pl

PLAIN = ["price", "level", "user", "movie", "day", "paid", "ad"]
POOLED = ["tags", "note"]
LABELS = ["clicked", "grade", "amount", "topics"]
WORDS = ["good", "bad", "café", "don't", "北京", "e-mail", "3.5", "Ok"]
ADS = ["68fd1e64", "05db9164", "12345678", "00123456", "a b", "é", "x", "NA", "u-1234567", ""]


def log(rows, seed=0, users=30):
    rng = np.random.default_rng(seed)
    user, price = rng.integers(users, size=rows), rng.lognormal(3, 1, rows).round(2)
    tags = [rng.choice(["a", "b", "7", "x y"], rng.integers(3), False).tolist() for _ in user]
    logits = 4.0 * (user % 2) - 2 + np.log(price) - 3
    return pl.DataFrame(
        {
            "price": pl.Series(price).scatter(range(0, rows, 11), None),
            "level": rng.integers(-2, 9, rows),
            "user": user * 1000,
            "movie": [f"{n:04}" for n in rng.integers(12, size=rows)],
            "day": [f"2024-03-{n:02}" for n in rng.integers(10, 20, rows)],
            "paid": rng.choice(["True", "False"], rows),
            "ad": rng.choice(ADS, rows),
            "tags": ["|".join(own) for own in tags],
            "note": [" ".join(rng.choice(WORDS, rng.integers(5))) for _ in user],
            "clicked": (rng.logistic(size=rows) < logits).astype(int),
            "grade": np.array(["low", "mid", "top"])[user % 3],
            "amount": 1e6 + 50 * logits,
            "topics": [f"t{u % 3}|u{u % 2}" for u in user],
        }
    )


_MISSING = [None, "", " ", float("nan"), np.nan, "NA", "null"]
_NUMBERS = [
    *(0, -1, 3, 7, 3.0, 2.5, -0.0, 1e300, 10**30, float("inf"), "-inf", 19.99, np.float32(0.7)),
    *("3", " 3 ", "3.0", "-1", "+2", "1e1", "5.", ".5", "-", "0.1234567890123456789", "1 250"),
    *("\uff13", "\u22121", "?", np.int8(4), decimal.Decimal("20.25"), "00", "123456789012345"),
]
ODD = {
    "price": _NUMBERS,
    "level": _NUMBERS,
    "user": [0, "0", 1000, "1000", 1000.0, "1e+03", "1e3", "01000", "+1000", np.int64(2000), -1000],
    "movie": [7, "7", "07", 7.0, "0007", " 0007\t", "0099", 99, 2**64, True, b"x".hex(), b"7"],
    "day": [
        *(datetime.date(2024, 3, 14), datetime.datetime(2024, 3, 15), "2024-03-16T00:00:00Z"),
        *("17/03/2024", "Mar 18, 2024", 20240313, "2024-3-12", "2031-01-01"),
    ],
    "paid": [True, False, "TRUE", "false", 1, 0, "1", np.True_, "maybe", "TrUe  "],
    "ad": [*ADS, "e\u0301", "123456", 123456, 12345678, "FALSE", "1e5", "deadbeef", "X", "\xa0x"],
    "tags": [
        *(["a", "b"], ("b", None, 7), [], {"a", "x y"}, "['a', 'new']", "a;b", "a|a|7.0", 7, "[]"),
        *(np.array([7, 8]), [" a", "", "NA"], '["x y"]', "{a,b}"),
    ],
    "note": ["GOOD, Café!", "Don\u2019t", "北京ok 🙂", 3.5, "new words only", "e-mail\nbad", 12],
}


def odd_records(count, seed):
    """Half the values are usual ones. A few records lack a key."""
    rng, records = np.random.default_rng(seed), log(count, seed, users=40).drop(LABELS).to_dicts()
    for record in records[1:]:
        for name, odd in ODD.items():
            if (draw := rng.random()) < 0.5:
                choices = odd if draw < 0.4 else _MISSING
                record[name] = choices[rng.integers(len(choices))]
            elif draw > 0.99:
                del record[name]
    return records


def assert_same(answers, frame, tolerance=1e-5):
    """Lists of dicts, and `predict`'s frame."""
    assert [list(answer) for answer in answers] == [frame.columns] * len(frame)
    for column in frame:
        got = [answer[column.name] for answer in answers]
        if column.dtype == pl.String:
            assert got == column.to_list()
        else:
            scale = 1 if column.name.startswith("probability") else column.std() or 1
            np.testing.assert_allclose(got, column, rtol=0, atol=tolerance * scale)
