"""The quirks of utahnlp/consistency, for `recipe.quirks` and for the table in the manual."""

BERT_DECAY = "Kept: adam_bert decays every tensor by 0.01, and ignores weight_decay."
NO_DECAY = "Kept: weight_decay has no effect on adagrad, adam, adamax or adadelta."
BETAS = "Kept: adam_fp16 ignores adam_betas, and uses 0.9 and 0.999."
FIRST_RATE = (
    "Kept: the first update has a learning rate of 0, and skipped updates advance the warm-up."
)
GUESS = "Kept: without acc_batch_size, the length of the warm-up assumes batches of 40 examples."
SUMMED = (
    "Kept: gradients are summed over a window of acc_batch_size examples, and are not averaged. "
    "For the mean, pass the batch size to grad_sanity_check."
)
NO_WINDOW = (
    "Kept: your loop must apply acc_batch_size, because each call of update makes a step. Pass "
    "batch_size= to let the optimizer accumulate the batches."
)
BY_ONE = (
    "Fixed: consistency counts each update twice, which halves the warm-up. jaxoptim counts it "
    "once. To get consistency's learning rates, halve warmup_perc."
)
ADAM = "Fixed: adam raises a NameError in consistency. jaxoptim builds Adam with clipping."
BERT_CHECK = (
    "Fixed: adam_bert raises a NameError in its NaN check, and that check finds only a single "
    "NaN. jaxoptim skips every non-finite step."
)
SHARED = (
    "Fixed: adam_fp16_shared divides the gradients by a scale that the loss never had. jaxoptim "
    "uses one loss scale and one skip decision for both towers."
)
EARLY_WINDOW = (
    "Differs: consistency also ends a window at the end of each epoch, and every print_every "
    "batches. Pass flush=True to update on those batches."
)

# No recipe lists these.
MANUAL_ONLY = (
    "Fixed: adam_fp16 crashes on a parameter without a gradient. jaxoptim skips that parameter.",
)
