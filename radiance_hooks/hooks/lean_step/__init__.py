"""`lean_step`: the model runner does not prepare again what has not changed since the last decode step.

`plan` leaves a `steps.Steps` on a runner that qualifies, and `seams` routes the parts of a step through it.
`metadata` keeps attention metadata up to date, and `launches` shortens the launch of the kernels that remain.
"""

HOOK = "lean_step"
