"""From checkpoint files to a `Run`, by way of torch objects rebuilt round the files' tensors."""
