"""What every other folder uses: errors, array types and optional imports."""
