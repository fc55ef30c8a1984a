"""The `learner_config` of Emmental. Its loop is `jaxoptim.learn`."""

from jaxoptim.dialects.emmental.own_optimizer import build_optimizer
from jaxoptim.dialects.emmental.translation import detect as detect
from jaxoptim.dialects.emmental.translation import translate

__all__ = ["build_optimizer", "translate"]
