"""HTTP and text work in several processes, around the one that schedules."""
