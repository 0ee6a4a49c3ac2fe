"""What every job uses: progress, options and metrics."""
