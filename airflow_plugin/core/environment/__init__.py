"""The machine and the installation that Quantgate runs on: settings, cores, processes, locks and optional tools."""
