"""`--features` names the only columns to learn from."""

import pytest

from rowmill import recipes

QUICK = {"label": "clicked", "epochs": 1, "search": 0, "model": "linear", "overwrite": True}


def test_it_trains_what_ignoring_the_others_does(clicks, tmp_path):
    ignoring = recipes.train(clicks, out=tmp_path, ignore=["tags", "note"], **QUICK)
    unreadable = clicks.with_columns(note=clicks.to_struct())
    naming = recipes.train(unreadable, out=tmp_path, features=["price,User ID"], **QUICK)
    assert naming["validation"] == ignoring["validation"]
    assert len(recipes.load(tmp_path).predict(clicks["user_id", "price"])) == len(clicks)


@pytest.mark.parametrize(
    ("features", "used"), [("user_id", ["user_id"]), ("user_id,price,index", None)]
)
def test_a_weight_or_a_row_number_is_a_feature_if_it_is_named(clicks, tmp_path, features, used):
    rows = clicks.with_row_index("index")
    recipes.train(rows, out=tmp_path, features=features, weight="price", **QUICK)
    schema = recipes.load(tmp_path).description.schema
    assert {feature.column.name for feature in schema.features} == set(used or features.split(","))
    assert schema.weight.name == "price"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "prize"}, "is it 'price'"),
        ({"features": "price,clicked"}, "both --label and --features"),
        ({"features": "price,tags", "ignore": "tags"}, "both --ignore and --features"),
        ({"features": "price", "text": "note"}, "--text names 'note', which is not among"),
    ],
)
def test_contradictions_are_refused(clicks, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        recipes.train(clicks, out=tmp_path, **QUICK, **options)


def test_retrieval_refuses_it(clicks, tmp_path):
    with pytest.raises(ValueError, match="--features does not apply to retrieval"):
        recipes.train(clicks, out=tmp_path, user="user_id", item="note", features="price")
