"""`python -m bridges.cli` is the `jaxoptim` command."""

from bridges.cli import main

main()
