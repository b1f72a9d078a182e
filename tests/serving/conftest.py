from tests.recipes.conftest import clicks, rowmill  # noqa: F401  (fixtures)
