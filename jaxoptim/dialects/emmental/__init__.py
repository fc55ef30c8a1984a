"""The `learner_config` of Emmental. Its loop is `jaxoptim.learn`."""

from jaxoptim.dialects.emmental.own_optimizer import build_optimizer
from jaxoptim.dialects.emmental.translation import detect, translate

__all__ = ["build_optimizer", "detect", "translate"]
