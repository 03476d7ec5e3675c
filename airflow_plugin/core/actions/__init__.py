"""The commands that need the store's history or a server's repository, which only the parent process can reach.

Each module has a `perform(spec, invocation)`. It may hand a stage to the runner, and work before and after it.
"""
