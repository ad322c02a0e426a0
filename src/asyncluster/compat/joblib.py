"""A backend for joblib, and so for scikit-learn's ``n_jobs``. Importing this module registers it.

::

    import asyncluster.compat.joblib

    with asyncluster.sync.connect(), joblib.parallel_config(backend="asyncluster"):
        search.fit(x, y)

Further arguments of ``parallel_config`` are the options of `remote_function`.
"""

import concurrent.futures
from collections.abc import Callable
from typing import Any

from asyncluster import sync
from asyncluster._caller import session
from asyncluster._caller.options import FunctionOptions
from asyncluster._caller.pool import Limits
from asyncluster._runtime import io_thread
from asyncluster._wire import messages as m

try:
    import joblib
    from joblib._parallel_backends import AutoBatchingMixin
except ImportError as error:
    raise ImportError("the backend for joblib needs that; run `pip install 'joblib>=1.5'`") from error

__all__ = ["Backend"]


class Backend(AutoBatchingMixin, joblib.ParallelBackendBase):  # type: ignore[misc]
    """``n_jobs`` limits the processes. It is -1 by default, which means all that the cluster can hold."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(
        self, nesting_level: int | None = None, inner_max_num_threads: int | None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        self._options, self._needs = options, FunctionOptions().updated(options)
        self._executor: sync.Executor | None = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs cannot be 0; give a number of processes, or -1 for the whole cluster")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        status = io_thread.block(session.current().ask(m.StatusQuery(), m.StatusReport)).status
        # With 1, joblib would run everything in this process.
        return max(2, int(status.total_cpus / (self._needs.n_cpu or 1)) + 1 + (n_jobs or -1))

    def configure(self, n_jobs: int | None = -1, parallel: Any = None, **_: Any) -> int:
        self.parallel = parallel
        self._executor = sync.Executor(**self._options)
        if n_jobs not in (None, -1):  # one loop after another uses the same processes
            self._executor._limits = Limits(self.effective_n_jobs(n_jobs), owner="joblib")
        return self.effective_n_jobs(n_jobs)

    def compute_batch_size(self) -> int:
        """A timeout, and a count of calls, are meant for each task."""
        return 1 if self._needs.timeout or self._needs.max_calls else int(super().compute_batch_size())

    def submit(self, func: Callable[[], Any], callback: Callable[[Any], object] | None = None) -> Any:
        assert self._executor
        future = self._executor.submit(func)
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: concurrent.futures.Future[Any]) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._executor:
            self._executor._abort()

    def terminate(self) -> None:
        self.reset_batch_stats()


joblib.register_parallel_backend("asyncluster", Backend)
