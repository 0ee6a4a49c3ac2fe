"""What every other folder uses: errors, types, the machine's limits and child processes."""
