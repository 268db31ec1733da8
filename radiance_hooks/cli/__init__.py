"""The `radiance-hooks` command: one module per subcommand."""
