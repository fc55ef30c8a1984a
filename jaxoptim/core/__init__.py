"""What every optimizer shares: rules and their lift, state, names and the registry."""
