"""The quirks of SLM-Lab, for `recipe.quirks` and for the table in the manual."""

NORM = "Kept: clip_grad_val limits the norm of each network's gradients, not their values."
OWN_RADAM = "Kept: in v4, RAdam is SLM-Lab's own, with decoupled weight decay. In v5 it is torch's."
IN_FRAMES = (
    "Kept: in v4, a schedule counts the environment's frames, so it has already advanced at the "
    "first update."
)
IN_ITERATIONS = (
    "Kept: in v5, a schedule advances once in each training iteration, not at each update."
)
SKIP = (
    "Kept: v5 skips a step whose loss is not finite. jaxoptim checks the gradients instead, and "
    "skips the step for all networks."
)
SHARED = "Kept: a shared network uses the actor's spec, and the critic's spec has no effect."
SAME = "Kept: with use_same_optim, the critic's own spec has no effect."
STOPS_AT_ZERO = (
    "Fixed: in v4, LinearToZero becomes negative after its last frame. In jaxoptim it stays at 0."
)
TO_MIN = (
    "Fixed: a v5 spec names LinearToMin, which SLM-Lab does not define. In jaxoptim it is a line "
    "down to lr·min_factor."
)
HIDDEN_ALPHA = (
    "Fixed: Lookahead's alpha hides RMSprop's alpha, which stays 0.99. In jaxoptim, inner_alpha "
    "sets it."
)
TARGETS = (
    "Differs: jaxoptim does not update target networks. Keep them out of the parameters, and "
    "apply update_type in your loop, for example with optax.incremental_update."
)

# No recipe lists these.
MANUAL_ONLY = (
    "Kept: for float32 parameters, RAdam rounds ρ in float32.",
    "Fixed: RAdam's cache gives a second group the step size of the first. In jaxoptim each group "
    "has its own.",
    "Fixed: after a load, Lookahead's inner optimizer and slow weights are out of date. jaxoptim "
    "restores the whole state.",
)
