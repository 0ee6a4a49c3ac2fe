"""What every other folder uses: errors, settings, logging and the state folder."""
