"""`python -m lmcast`."""

from lmcast.cli import main

main()
