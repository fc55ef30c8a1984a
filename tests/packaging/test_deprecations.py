"""The source uses nothing that the installed releases have deprecated."""

import ast
import pkgutil
import warnings

import pytest

from tests.packaging.test_imports import GUARDED, OURS, ROOT, dotted_paths

CATEGORIES = DeprecationWarning, PendingDeprecationWarning, FutureWarning


def is_deprecated(path):
    """Whether reading the name warns, or it has the mark of `warnings.deprecated`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            thing = pkgutil.resolve_name(path)
        except (AttributeError, ValueError):  # Another release's name, or a call and not a name.
            return False
    # A library that is imported here may warn about its own code.
    warns = any(w.filename == pkgutil.__file__ and w.category in CATEGORIES for w in caught)
    return warns or "__deprecated__" in getattr(thing, "__dict__", ())


def deprecated_names(code):
    libraries = GUARDED | {"numpy", "pydantic", "torch"}
    paths = (path for path in dotted_paths(ast.parse(code)) if path.split(".")[0] in libraries)
    return set(filter(is_deprecated, paths))


@pytest.mark.slow
@pytest.mark.every_version
def test_no_deprecated_name_is_used_even_where_no_test_goes():
    files = [file for package in OURS for file in (ROOT / package).rglob("*.py")]
    files.remove(ROOT / "jaxoptim/core/compat.py")  # It has the names of older releases.
    assert {file: names for file in files if (names := deprecated_names(file.read_bytes()))} == {}


def test_both_kinds_of_deprecated_name_are_found(monkeypatch):
    def read(name):
        warnings.warn("Use the new one.", DeprecationWarning, stacklevel=2)

    monkeypatch.setattr("optax.__getattr__", read, raising=False)
    code = "import optax, torch; optax.old; optax.adam; torch.cuda.amp.custom_fwd"
    assert deprecated_names(code) == {"optax.old", "torch.cuda.amp.custom_fwd"}


@pytest.mark.parametrize("module", ["jaxoptim.core.lift", "bridges"])
@pytest.mark.parametrize("category", CATEGORIES)
def test_a_deprecated_call_from_our_code_fails_any_test(module, category):
    def old():
        warnings.warn("Use the new one.", category, stacklevel=2)

    with pytest.raises(category):
        exec("old()", {"__name__": module, "old": old})
