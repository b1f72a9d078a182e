"""Separators beyond CSV's own, and formats that only look like tables."""

import polars as pl
import pytest

from rowmill import recipes
from rowmill.recipes.data import limits
from tests.recipes.support import texts

NAMES = ["user", "item", "rating"]
ROWS = [(str(n), str(n * 37 % 101), f"{n % 5}.5") for n in range(1, 60)]


@pytest.fixture
def save(tmp_path):
    def save(content):
        (path := tmp_path / "ratings.dat").write_text(content)
        return path

    return save


def joined(rows, separator):
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize("separator", ["::", " "])
def test_the_fields_own_separators_are_found(save, separator, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 100)
    assert texts(save(joined(ROWS, separator)), NAMES, columns=NAMES) == ROWS
    assert texts(save(joined([NAMES, *ROWS], separator)), NAMES) == ROWS


def test_columns_that_are_aligned_with_spaces(save):
    aligned = "".join(f"{a:>6}{b:>6}  {c:<8}\n" for a, b, c in [NAMES, *ROWS])
    assert texts(save(aligned), NAMES) == texts(save(aligned), NAMES, separator="space") == ROWS


def test_titles_with_commas_bars_and_quotes_between_double_colons(save):
    films = [
        ("1", "Good, the Bad, The (1966)", "Action|Western"),
        ("2", '"Cats" on Stage: Live', "Musical|Drama"),
    ]
    assert texts(save(joined(films, "::")), NAMES, columns=NAMES) == films


@pytest.mark.parametrize("separator", ["^", "||", "\x01", "§", " -> ", ","])
def test_any_separator_can_be_named(save, separator):
    rows = [*ROWS, ("a;b", f'"x{separator}y"', "c|d")]
    found = texts(save(joined([NAMES, *rows], separator)), NAMES, separator=separator)
    assert found == [*ROWS, ("a;b", f"x{separator}y", "c|d")]


def test_a_named_separator_is_the_only_one(save):
    with pytest.raises(ValueError, match="no column 'user'"):
        texts(save(joined([NAMES, *ROWS], ",")), NAMES, separator=";")
    with pytest.raises(ValueError, match="--separator"):
        texts(save(joined(ROWS, "^")), NAMES, columns=NAMES)


@pytest.mark.parametrize(("separator", "has_header"), [("^", True), (" -> ", False), (";", False)])
def test_a_model_remembers_its_separator(save, tmp_path, separator, has_header):
    """Every row has one comma too, which by itself would make a table of two columns."""
    names, rows = ["y", "name"], [(str(n % 2), f"Doe,J{n % 6}") for n in range(120)]
    path = save(joined([names, *rows] if has_header else rows, separator))
    reading = {"separator": separator} | ({} if has_header else {"columns": names})
    recipes.train(path, label="y", out=tmp_path / "model", epochs=1, search=0, **reading)
    model, frame = recipes.load(tmp_path / "model"), pl.DataFrame(rows, names, orient="row")
    assert model.evaluate(path) == model.evaluate(frame)
    assert model.predict(path, keep="name").equals(model.predict(frame, keep="name"))
    assert model.predict(save(frame.write_csv())).equals(model.predict(frame))
    assert recipes.update(tmp_path / "model", save(joined([names, *rows[:9]], separator)))


def test_a_retrieval_model_remembers_it_too(save, tmp_path):
    rows = [(str(n % 20), str(n * n % 31), "1") for n in range(200)]
    options = {"user": "user", "item": "item", "epochs": 1, "search": 0}
    recipes.train(save(joined([NAMES, *rows], "^")), separator="^", out=tmp_path / "m", **options)
    model, later = recipes.load(tmp_path / "m"), save("user^item\n3^4\n5^new\n")
    assert model.evaluate(later)["rows"] == 2
    assert model.recommend(later, k=1)["user"].to_list() == ["3", "5"]


def test_remembered_spaces_leave_a_lone_column_of_words_whole(save, tmp_path):
    rows = [("y", "town"), *((str(n % 2), f"t{n % 6}") for n in range(120))]
    recipes.train(save(joined(rows, " ")), label="y", out=tmp_path / "model", epochs=1, search=0)
    found = recipes.load(tmp_path / "model").predict(save("town\nLa Paz\nEl Paso\n"), keep="town")
    assert found["town"].to_list() == ["La Paz", "El Paso"]


def test_words_and_scopes_in_values_are_not_split(save):
    assert texts(save("town\nNew York\nSan Diego\n"), ["town"]) == [("New York",), ("San Diego",)]
    assert texts(save("New York\n"), ["town"], columns="town") == [("New York",)]
    assert texts(save("1,std::map\n0,std::set\n"), ["a"], columns="y,a")[1] == ("std::set",)


@pytest.mark.parametrize(
    "line",
    ["1 |user u7 |item i3 price:0.5", "-1 2.0 'first|f a b", "|f a:1", "1 | price:.23 sqft:.25"],
)
def test_vowpal_wabbits_format_is_refused_by_name(save, line):
    with pytest.raises(ValueError, match="Vowpal Wabbit"):
        texts(save(f"{line}\n" * 3), ["y"], columns="y,a")


@pytest.mark.parametrize("line", ["1|good film", "1 | good film"])
def test_a_table_with_bars_is_not_taken_for_it(save, line):
    assert texts(save(f"{line}\n" * 3), ["a"], columns="y,a") == [("good film",)] * 3
