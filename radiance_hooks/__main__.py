"""`python -m radiance_hooks`, for a checkout that is not installed."""

from radiance_hooks.cli.main import app

app(prog_name="radiance-hooks")
