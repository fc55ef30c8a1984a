"""The suite fails wherever our code uses something deprecated."""

import warnings

import pytest


@pytest.mark.parametrize("module", ["jaxoptim.core.lift", "bridges"])
@pytest.mark.parametrize("category", [DeprecationWarning, PendingDeprecationWarning, FutureWarning])
def test_a_deprecated_call_from_our_code_is_an_error(module, category):
    def old():
        warnings.warn("Use the new one.", category, stacklevel=2)

    with pytest.raises(category):
        exec("old()", {"__name__": module, "old": old})
