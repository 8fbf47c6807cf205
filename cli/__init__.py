"""The `kvferry` command. Each module with a `register(app)` adds its commands.

Such a module imports torch, vLLM and the like inside its functions, so that the others start fast.
"""
