"""L-BFGS, the only optimizer that works on the whole tree at once."""

from jaxoptim.optimizers.lbfgs.transformation import lbfgs

__all__ = ["lbfgs"]
