"""The quirks of the Hugging Face Trainer, for `recipe.quirks` and for the table in the manual."""

NO_WARMUP = "Kept: the schedules constant, greedy and reduce_lr_on_plateau ignore the warm-up."
TWICE = (
    "Kept: the Trainer also gives warmup_steps to a schedule-free optimizer, in addition to the "
    "schedule."
)
TOKENS = (
    "Differs: since version 4.46, the Trainer weights each micro-batch of a language model by its "
    "number of labels. To do the same, pass that number to each update as weight=, with the "
    "gradient of the micro-batch's mean loss."
)
EARLY_WINDOW = (
    "Differs: the Trainer ends an accumulation window at the end of each epoch, even if it is "
    "short. To do the same, pass flush=True with the last batch of each epoch."
)
GUESSED = (
    "Differs: the Trainer also exempts each LayerNorm from decay, and finds it by its class. The "
    "recipe guesses from the names: scale, and the weight of a module called ln or ln_*. To be "
    "exact, pass model= or norms=."
)
PLATEAU = (
    "Differs: the Trainer steps greedy and reduce_lr_on_plateau after each evaluation. Pass "
    "metric_for_best_model to jaxoptim.report_metric at those times."
)
TWO_SETS = (
    "Differs: with a schedule-free optimizer, the Trainer switches to other weights for "
    "evaluation. Compute them with jaxoptim.evaluation_params."
)
ESTIMATE = (
    "Differs: axolotl estimates the number of updates from its data set, and the estimate may "
    "differ from the real number. To be exact, set max_steps to the number that axolotl logged."
)
