import itertools
import os
import shutil

import pytest

from rowmill import recipes
from rowmill.recipes.models.folder import commit
from rowmill.recipes.serving.server.reloading import LiveModel
from rowmill.recipes.tasks import catalogue
from tests.updating.support import KINDS, contents, day

RECORDS = [{"user": f"u{n}", "ad": "a1"} for n in range(0, 300, 20)]


def state(folder):
    """The number of updates, and a digest of the weights and the vocabulary."""
    model = recipes.load(folder)
    weights = [value.numpy().tobytes() for value in model.module.state_dict().values()]
    tokens = [tuple(f.vocabulary.tokens) for f in model.description.schema.tokens]
    return model.description.training.updates.count, hash((*weights, *tokens))


def update(folder, seed):
    return recipes.update(folder, day(40, seed, users=range(195, 200 + 5 * seed)), epochs=1)


@pytest.mark.parametrize("kind", ["binary", "retrieval"])
def test_three_versions_are_kept_and_come_back_in_turn(model_of, rowmill, kind):
    folder = model_of(kind)
    assert "no earlier version" in rowmill("rollback", folder, status=2).err
    live = LiveModel(folder, mmap=True, scratch=None)
    history = []
    for seed in range(1, 6):
        version = update(folder, seed)["version"]
        history.append((version, state(folder), recipes.load(folder).score(RECORDS)))
    assert len(list(folder.glob("weights*"))) == 4
    for left, (version, expected, answers) in zip((2, 1, 0), history[-2::-1], strict=False):
        result = rowmill("rollback", folder, "--json").json
        assert result == {"version": version, "updates": expected[0], "earlier_versions": left}
        assert state(folder) == expected
        live.refresh()
        assert live.current.version == version
        assert live.current.scorer.many(RECORDS) == answers
    with pytest.raises(ValueError, match="no earlier version"):
        recipes.rollback(folder)
    assert len(list(folder.glob("weights*"))) == len(list(folder.glob("model*"))) == 1
    update(folder, 3)
    assert state(folder) == history[2][1]
    assert "Undid update 3" in rowmill("rollback", folder).out


def test_training_anew_keeps_no_version(model_of):
    update(folder := model_of("binary"), 1)
    rows = day(100, 0).select("ad", "clicked")
    recipes.train(rows, out=folder, overwrite=True, **KINDS["binary"] | {"epochs": 1})
    assert len(list(folder.glob("weights*"))) == len(list(folder.glob("model*"))) == 1
    with pytest.raises(ValueError, match="no earlier version"):
        recipes.rollback(folder)
    assert update(folder, 1)["skipped_rows"] == 0


def test_a_damaged_version_can_be_left_but_not_returned_to(model_of):
    folder = model_of("binary")
    first = catalogue.read(folder).weights
    update(folder, 1)
    expected = state(folder)
    update(folder, 2)
    (folder / catalogue.read(folder).files["vocabulary"][-1]).write_bytes(b"")
    recipes.rollback(folder)
    assert state(folder) == expected
    stored = (data := next(first.glob("data*"))).read_bytes()
    data.unlink()
    data.write_bytes(stored[:-1] + bytes([stored[-1] ^ 1]))
    with pytest.raises(ValueError, match="damaged"):
        recipes.rollback(folder)
    assert state(folder) == expected


def test_info_shows_what_each_version_learnt_from(model_of, shop_models, rowmill, tmp_path):
    folder, files = model_of("weighted"), [tmp_path / "a.csv", tmp_path / "b.csv"]
    for seed, path in enumerate(files, 1):
        day(20 * seed, seed).write_csv(path)
    versions = [recipes.update(folder, files[:count])["version"] for count in (1, 2)]
    info = rowmill("info", folder, "--json").json
    kinds = {column["name"]: column["kind"] for column in info["columns"]}
    assert kinds == {
        "clicked": "label",
        "ad": "categorical",
        "user": "categorical",
        "weight": "weight",
    }
    assert {"model": "linear", "batch_size": 64}.items() <= info["settings"].items()
    assert [own["version"] for own in info["versions"][:2]] == versions[::-1]
    assert [(own["update"], own["learnt_from"]) for own in info["versions"]] == [
        (2, [{"name": str(files[1]), "rows": 40}]),
        (1, [{"name": str(files[0]), "rows": 20}]),
        (0, [{"name": str(shop_models("weighted").with_name("train.csv")), "rows": 3000}]),
    ]
    assert f"update 2: 40 rows of {files[1]}" in rowmill("info", folder).out
    recipes.load(shop_models("retrieval")).quantize().save(tmp_path / "small")
    assert "retrieval, quantised to 8 bits" in rowmill("info", tmp_path / "small").out


_CHANGES = ("write", "replace", "link", "unlink", "mkdir", "rmdir", "fsync")


def interrupted(folder, monkeypatch, action, step):
    """Run `action` with `step` called before each change to the disk."""

    def watched(function):
        def call(*arguments, **options):
            if not busy:
                busy.append(True)
                try:
                    step(function.__name__)
                finally:
                    busy.clear()
            return function(*arguments, **options)

        return call

    busy = []
    with monkeypatch.context() as patch:
        for name in _CHANGES:
            patch.setattr(os, name, watched(getattr(os, name)))
        action(folder)


def chain(folder):
    """The folder's state, and the updates in each version that rollbacks then bring back."""
    states = [state(folder)]
    for _ in commit.earlier_names(folder):
        updates = recipes.rollback(folder)["updates"]  # which verifies every file
        states.append(updates)
    return states


def fourth_update(folder):
    update(folder, 4)


@pytest.mark.parametrize(
    ("kind", "action"),
    [("binary", fourth_update), ("retrieval", fourth_update), ("binary", recipes.rollback)],
)
def test_a_kill_or_a_full_disk_at_any_point_leaves_whole_versions(
    model_of, tmp_path, monkeypatch, kind, action
):
    monkeypatch.setattr("rowmill.io.disk.sync", lambda descriptor: None)
    old = [state(start := model_of(kind))]
    for seed in (1, 2, 3):
        update(start, seed)
        old.insert(0, state(start))
    copies, kills, needs_room = itertools.count(), [], []

    def copied(folder):
        return shutil.copytree(folder, tmp_path / f"copy{next(copies)}", copy_function=os.link)

    def kill(name):
        """Keep what a kill would leave, whenever a file has come, gone or got its first bytes."""
        files = {(path, path.stat().st_size > 0) for path in live.rglob("*")}
        is_new = not kills or files != kills[-1][0]
        needs_room.append(name == "mkdir" or (name == "write" and is_new))
        if is_new:
            kills.append((files, shutil.copytree(live, tmp_path / f"kill{len(kills)}")))

    interrupted(live := copied(start), monkeypatch, action, kill)
    new = [old[1], 1, 0] if action is recipes.rollback else [state(live), 3, 2, 1]
    old = [old[0], 2, 1, 0]
    assert chain(live) == new
    found = [chain(folder) for _, folder in kills]
    assert found == [old] * found.count(old) + [new] * found.count(new)
    assert 0 < found.count(old) < len(found)

    # From some write on, the disk stays full. A rollback writes nothing, so it has no such point.
    for last in [number for number, needs in enumerate(needs_room) if needs][1:]:
        steps = itertools.count()

        def fill(name, steps=steps, last=last):
            if next(steps) >= last and name in ("write", "mkdir", "link"):
                raise OSError(28, "No space left on device")

        with pytest.raises(OSError, match="No space"):
            interrupted(live := copied(start), monkeypatch, action, fill)
        assert contents(live) == contents(start)
    assert action is not recipes.rollback or sum(needs_room) == 1  # the folder's own `mkdir`


def test_info_lists_a_column_that_is_read_both_ways_once(rowmill, tmp_path):
    rows = {"size": [1, 2, 3, 9] * 50, "y": [0, 1] * 100}
    recipes.train(rows, label="y", out=tmp_path, epochs=1, model="linear")
    assert rowmill("info", tmp_path, "--json").json["columns"][1:] == [
        {"name": "size", "kind": "both", "summary": "4 values; as numbers, 1 to 9"}
    ]
