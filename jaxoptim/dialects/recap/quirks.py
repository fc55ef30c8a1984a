"""The quirks of recap and TwHIN, for `recipe.quirks` and for the table in the manual."""

AHEAD = (
    "Kept: Adam starts one count ahead. Its first update uses t = 2, and with the default betas "
    "it is 0.744 of the usual size."
)
PER_MICRO_BATCH = (
    "Kept: schedules advance at every micro-batch, and an update uses the learning rate of its "
    "last micro-batch. An incomplete last window makes no update."
)
NO_SCHEDULER = "Kept: TwHIN builds no scheduler, so it uses lr and ignores learning_rate."
ALL_MICRO_BATCHES = (
    "Fixed: recap loses micro-batches unless gradient_accumulation is 2. With 3 or more it counts "
    "only the last two, and with 1 it drops the first batch. jaxoptim takes the mean of all."
)
SINGLE_TASK = "Fixed: recap crashes on a single-task config. jaxoptim builds one Adam."
GENERIC = (
    "Fixed: recap's generic builder crashes. jaxoptim builds one optimizer with one learning rate."
)
ZERO_EPS = "Fixed: Adagrad's eps of 0 turns a zero gradient into NaN. jaxoptim uses 1e-19."
BY_NAME = (
    "Fixed: recap gives a task called backbone or dense_ebc the learning rate of another group. "
    "jaxoptim matches rates to groups by name."
)

# No recipe lists these.
MANUAL_ONLY = (
    "Kept: a top-level module never matches a task, and a tower that is not in the config joins "
    "the backbone. Pass towers= to choose the parameters yourself.",
    "Kept: TwHIN's Adam for the translations also starts one count ahead.",
    "Fixed: recap raises an error if there are two fused embedding groups. jaxoptim accepts them.",
    "Fixed: a cosine of length 0, or a piecewise schedule with too few values, fails only when "
    "training reaches it. jaxoptim raises an error when it reads the config.",
    "Fixed: a resumed run repeats its ramp from 0. jaxoptim keeps the position of the schedule in "
    "the optimizer's state.",
)
