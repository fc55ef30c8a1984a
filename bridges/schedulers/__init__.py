"""What torch's schedulers will do, and where a run stands in them."""
