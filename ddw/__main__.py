"""`python -m ddw`."""

from ddw.app import main

main()
