"""The models on either side: torch's weights, Flax's variables, and the copies between them."""
