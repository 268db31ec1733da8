"""Start radiance_hooks, then run the sitecustomize that this file hides."""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_root = os.path.dirname(_here)
if os.path.basename(_here) == "_sitecustomize":  # the copy inside the installed package
    _root = os.path.dirname(_root)

_stay_first, _was_listed = None, False
try:
    if sys.version_info >= (3, 11):  # noqa: UP036 - a child process may be any Python
        sys.path.insert(0, _root)  # only for this import: a checkout's other folders must stay unimportable
        try:
            from radiance_hooks import boot
        finally:
            sys.path.remove(_root)
        _stay_first = boot.stay_first
        _was_listed = _stay_first(_here)
        boot.from_shim(_here)
finally:
    _ours = [(at, entry) for at, entry in enumerate(sys.path) if os.path.abspath(entry) == _here]
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
    _module = sys.modules.pop(__name__)
    try:
        __import__("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault(__name__, _module)
        for _at, _entry in _ours:
            sys.path.insert(_at, _entry)
        # The other one may have moved itself ahead of us, as OpenTelemetry's does, or replaced the whole path.
        if _stay_first is not None:
            _stay_first(_here, _was_listed)
