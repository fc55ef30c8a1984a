"""Classes whose files look like those of another, supported class."""

from bridges.sources.source import LookAlike, Source

_TIMM = {"caution", "corrected_weight_decay", "max_lr_snapshot", "lr_in_momentum"}
_SGD = {"lr", "momentum", "dampening", "weight_decay", "nesterov"}

_LOOK_ALIKES = [
    LookAlike("one of timm's other optimizers", _TIMM),
    LookAlike(
        "lion-pytorch's Lion with decoupled_weight_decay=True",
        {"lr", "betas", "weight_decay"},
        {"exp_avg"},
    ),
    LookAlike(  # Until timm added `caution`.
        "timm.SGDW", {*_SGD, "maximize", "foreach", "differentiable"}, {"momentum_buffer"}
    ),
]
SOURCE = Source("look-alikes", look_alikes=_LOOK_ALIKES)
