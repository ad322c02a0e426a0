"""What a worker is told about the process that an actor or a function needs."""

import os

from asyncluster._caller.membership import Membership
from asyncluster._caller.options import FunctionOptions, Options, read_requirements
from asyncluster._code import packages
from asyncluster._code.local import local_code
from asyncluster._wire import messages as m


def make_spec(options: Options | FunctionOptions, membership: Membership) -> m.JobSpec:
    """Return the part that actors and functions have in common."""
    environment = override(membership, options.python, options.packages)
    return m.JobSpec(
        options.n_cpu,
        options.max_memory,
        1,
        options.env,
        local_code(),
        membership.shipped,
        namespace=membership.namespace,
        environment=environment,
        imported=packages.imported() if membership.ships and environment == m.Environment() else (),
        is_frozen=bool(membership.frozen_cwd),
    )


def override(
    membership: Membership, python: str | None, wanted: tuple[str, ...] | str | None
) -> m.Environment:
    base = membership.environment
    if isinstance(wanted, str) and os.path.isfile(submitted := os.path.join(membership.frozen_cwd, wanted)):
        wanted = submitted
    return m.Environment(
        base.python if python is None else python,
        base.requirements if wanted is None else read_requirements(wanted),
    )
