"""What every family shares: dispatch, checks, device facts and run-time compilation. Private."""
