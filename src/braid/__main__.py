"""Lets `python -m braid` stand for the `braid` command."""

from braid.cli import main

raise SystemExit(main())
