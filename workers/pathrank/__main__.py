"""The entry point of `python -m pathrank`."""

from pathrank.cli.main import main

main()
