"""The quirks of Emmental, for `recipe.quirks` and for the table in the manual."""

FIRST_BATCH = (
    "Kept: batch 0 ignores the warm-up. It runs at lr under linear and cyclic, and at "
    "max_lr/div_factor under one_cycle."
)
STOPS_SHORT = (
    "Kept: linear, cosine_annealing and one_cycle are as long as the whole run in batches. A step "
    "frequency above 1 stops them before their end. For the last two, so does a warm-up."
)
FIRST_GROUP = "Kept: min_lr raises only the first group's learning rate."
NO_FLOOR = "Kept: min_lr has no effect without an lr_scheduler."
SUMMED = (
    "Kept: accumulated gradients are summed, and the schedule advances at every micro-batch. An "
    "update uses the learning rate of its last micro-batch."
)
NO_L2 = "Kept: l2 has no effect on lbfgs, r_prop, sparse_adam or your own optimizer."
NO_BEST = (
    "Kept: Emmental never logs its default checkpoint_metric, so the result is the last model. "
    "For the model with the lowest training loss, set it to model/all/train/loss."
)
METRIC = (
    "Fixed: Emmental never logs its default plateau metric, so its learning rate never drops. In "
    "jaxoptim the plateau reads the running training loss under learn, and otherwise the value= "
    "of update."
)
NO_GROUP = (
    "Fixed: in Emmental, the gradients of parameters in no group keep adding up, and count "
    "towards grad_clip. jaxoptim freezes those parameters and leaves them out of the norm."
)
CLOSURE = (
    "Fixed: lbfgs crashes in Emmental, which passes it no closure. In jaxoptim, pass value_fn= to "
    "update."
)

# No recipe lists these.
MANUAL_ONLY = (
    "Kept: after a warm-up, the learning rate stays at lr until the scheduler's first step, and a "
    "milestone at 0 has no effect.",
    "Fixed: a resumed run repeats its warm-up and is one batch late. jaxoptim keeps the position "
    "of the schedule in the optimizer's state.",
    "Fixed: Emmental fails with reduce_on_plateau, with your own scheduler, and with linear if "
    "the warm-up is as long as the run. All three work in jaxoptim.",
    "Fixed: Emmental reads every step unit except batch as epoch, and divides by zero if the "
    "warm-up is shorter than one batch. jaxoptim raises an error when it reads the config.",
)
