"""The `kvferry` command. Each module with a `register(app)` adds its commands.

Such a module imports all but typer inside its functions. So every command starts fast, and
`bench copy` runs on a host that has little besides torch.
"""
