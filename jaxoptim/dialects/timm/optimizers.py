"""The names that timm's `opt` takes."""

from typing import Any

from jaxoptim.core.registry import OPTIMIZERS, Entry
from jaxoptim.dialects.messages import error_at
from jaxoptim.dialects.schema import canonical

# Each name with its class and the switches that it turns on.
_TORCHS = {
    "sgd": "SGD nesterov",
    "nesterov": "SGD nesterov",
    "momentum": "SGD",
    "radamw": "RAdam decoupled_weight_decay",
    **{name.lower(): name for name in ("Adam", "AdamW", "NAdam", "RAdam", "Adamax")},
    **{name.lower(): name for name in ("Adadelta", "Adagrad", "RMSprop")},
}
_TIMMS = {
    **{name.lower(): name for name in ("AdamWLegacy", "NAdamW", "Adopt", "Adan", "Lion")},
    **{name.lower(): name for name in ("Lamb", "Lars", "RMSpropTF")},
    "sgdw": "SGDW nesterov",
    "nesterovw": "SGDW nesterov",
    "adoptw": "Adopt decoupled",
    "adanw": "Adan no_prox",
    "lambc": "Lamb trust_clip",
    "lambw": "Lamb decoupled_decay",
    "lambcw": "Lamb trust_clip decoupled_decay",
    "larc": "Lars trust_clip",
    "nlars": "Lars nesterov",
    "nlarc": "Lars nesterov trust_clip",
    "rmsproptfw": "RMSpropTF decoupled_decay",
    "cadamw": "AdamWLegacy caution",
}
_CORRECTED = {"adamc": "adamwlegacy", "nadamc": "nadamw", "sgdc": "sgdw", "adoptc": "adoptw"}
_CORRECTED |= {"lambcd": "lambw", "lionc": "lion", "rmsproptfc": "rmsproptfw"}
_TIMMS |= {name: f"{_TIMMS[base]} corrected_weight_decay" for name, base in _CORRECTED.items()}
_CAUTIOUS = "adamc adoptc nadamc sgdc lionc adopt adoptw adan adanw lamb lambw lion nadamw"
_TIMMS |= {
    f"c{name}": f"{_TIMMS[name]} caution" for name in [*_CAUTIOUS.split(), "rmsproptf", "sgdw"]
}
_DEFAULTS = {"RMSprop": {"alpha": 0.9}, "RMSpropTF": {"alpha": 0.9}, "Adagrad": {"eps": 1e-8}}

NAMES = (*_TORCHS, *_TIMMS)


def named_optimizer(name: str) -> tuple[Entry, dict[str, Any]]:
    """The optimizer that timm builds for a name, and the arguments that the name stands for."""
    try:
        name = canonical(name, NAMES)
    except ValueError:
        complaint = f"is {name!r:.80}, which is not supported. Choose from {', '.join(NAMES)}"
        raise error_at(("opt",), complaint) from None
    kind, *switches = (_TORCHS | _TIMMS)[name].split()
    entry = OPTIMIZERS.find(kind, "torch" if name in _TORCHS else "timm")
    return entry, dict.fromkeys(switches, True) | _DEFAULTS.get(kind, {})
