"""Between the API workers, which do HTTP and text, and the engine core, which schedules."""
