"""`radiance-hooks path`"""

from radiance_hooks import boot
from radiance_hooks.cli.output import JsonFlag, print_json, print_path


def path(as_json: JsonFlag = False) -> None:
    """Print the folder to put first on PYTHONPATH."""
    if as_json:
        print_json({"path": boot.shim_folder()})
    else:
        print_path(boot.shim_folder())
