"""One module for each stage. Each has a `run(spec, job)`, which a process of its own calls."""
