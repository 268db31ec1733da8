"""`lean_step`: the model runner does not prepare again what has not changed since the last decode step.

`plan` leaves a `steps.Steps` on a runner that qualifies, and `seams` routes the parts of a step through it.
`metadata` keeps attention metadata up to date. `graphs`, `head` and `drafting` replay the launches that remain, and
`launches` shortens them where no graph can.
"""

HOOK = "lean_step"
