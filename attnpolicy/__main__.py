"""`python -m attnpolicy` is the command line."""

from attnpolicy.cli import main

main()
