"""One module for each command, named like it, with a `run_command(options)` that `cli` calls.

Only the module of the command that was typed is imported, because login nodes import slowly.
"""
