"""What every part needs: errors, wording, settings, processes and the host."""
