"""What every Outrider process does alike: logs, traces, and signs of life to its launcher."""
