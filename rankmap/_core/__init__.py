"""What every other folder uses: errors, records, text, files, processes and timeouts."""
