"""The quirks of timm's train.py, for `recipe.quirks` and for the table in the manual."""

UNSCALED = "Kept: without a scheduler, timm never applies layer_decay to the learning rates."
SCALED = "Kept: amp scales the loss in float16. Differentiate jaxoptim.scale_loss(loss, state)."
ASSUMED_EXEMPT = (
    "Differs: the config does not contain the model's no_weight_decay(). The recipe assumes a "
    "ViT, where pos_embed, cls_token and dist_token do not decay. For other models, pass "
    "no_weight_decay=."
)
EARLY_WINDOW = (
    "Differs: timm also ends an accumulation window at the end of each epoch. Pass flush=True "
    "with that batch."
)
