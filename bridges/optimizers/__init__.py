"""What a torch optimizer is, and what its groups, state and wrappers hold."""
