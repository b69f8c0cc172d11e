"""Run the command as `python -m ridgeline`."""

from ridgeline.cli import main

raise SystemExit(main())
