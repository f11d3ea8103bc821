"""The command line. Installed `kernlane` scripts import `main` from here."""

from kernlane.cli.commands import main

__all__ = ["main"]
