"""The code that all optimizers share: rules, `lift`, state, parameter names and the registry."""

# Imported first, to give a clear error if the installed Flax and JAX are incompatible.
from jaxoptim.core import compat as compat
