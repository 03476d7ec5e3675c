"""Running a stage: fetching its inputs, reusing or launching it, and committing its result."""
