"""Warns about keys that look like optimizer settings, in sections that no dialect reads."""

import re
from collections.abc import Container, Mapping
from typing import Any

from jaxoptim.dialects.messages import KeyPath, warn_differs

_SETTINGS = {
    "optimizer setting": r"optim(i[sz]er)?s?(_(type|name|config|spec))?|momentum|(adam_)?betas",
    "learning rate": r"(\w+_)?(lr|learning_rate)|mup_base_\w+",
    "schedule": r"lr_\w+|(learning_rate_)?sched(ule|uler)?s?(_(type|config|spec|kwargs|params))?",
    "warm-up": r"(num_)?warm_?up(_(steps|ratio|epochs|iters|updates|proportion|percentage))?",
    "clipping": r"\w*grad\w*_(clip|norm)\w*|\w*clip\w*_(grad|norm)\w*|clip(_val(ue)?)?|max_norm",
    "accumulation": r"(grad\w*_)?accum(ulat\w+|_\w+)?",
    "weight decay": r"weight_decay\w*|wd|l2|layer_decay",
    "freezing": r"freeze\w*|frozen\w*",
    "average of the weights": r"(use_|model_)?ema(_decay)?",
}
# Keys for logging, and those that only hold YAML anchors.
_HARMLESS = re.compile(r"(log|track|print|report|eval|x)_|[_.]")
_MAX_KEYS = 1000  # A larger mapping is data, such as a vocabulary.


def warn_unread_settings(section: Any, at: KeyPath, but: Container[str] = ()) -> None:
    """Warns about such keys at any depth of `section`, except the top-level keys in `but`."""
    if not isinstance(section, Mapping) or len(section) > _MAX_KEYS:
        return
    for key, value in section.items():
        name = str(key)[:80].lower().replace("-", "_")
        is_off = value is None or (isinstance(value, int | float | str | list | dict) and not value)
        if is_off or name in but or _HARMLESS.match(name):
            continue
        setting = next((what for what, keys in _SETTINGS.items() if re.fullmatch(keys, name)), None)
        # In a nested section, a momentum belongs to a batch norm.
        if setting and not (name == "momentum" and len(at) > 1):
            warn_differs((*at, key), f"it is not read here, so the recipe lacks this {setting}")
        else:
            warn_unread_settings(value, (*at, key))
