"""`python -m platewise`."""

from platewise.cli.main import main

main()
