"""A process's link to a cluster."""

from asyncluster import _http, _io_thread
from asyncluster._caller import session
from asyncluster._wire import messages as m
from asyncluster.errors import NotConnectedError
from asyncluster.status import ClusterStatus


class Client:
    """What `connect` gives. A process has one at a time, and a forked child may use its parent's."""

    def __init__(self, membership: session.Membership) -> None:
        self._membership = membership

    def __repr__(self) -> str:
        return f"<Client of {self.address}>"

    @property
    def address(self) -> str:
        """The master's ``host:port``."""
        return str(self._membership.address)

    @property
    def client_id(self) -> str:
        """This process's id in the cluster."""
        return self._session().client_id

    @property
    def monitor_url(self) -> str | None:
        """``http://host:port`` of the master's monitor, or None if it has none."""
        port = self._session().monitor_port
        return _http.url(self._membership.address._replace(port=port)) if port else None

    @property
    def dashboard_url(self) -> str | None:
        """`monitor_url` with the view token, for a browser."""
        return _http.dashboard_url(self.monitor_url, self._membership.token)

    async def status(self) -> ClusterStatus:
        """Return a frozen snapshot of the cluster."""
        return (await _io_thread.run(self._session().ask(m.StatusQuery(), m.StatusReport))).status

    def _session(self) -> session.Session:
        current = session.current()
        if current.membership is not self._membership:
            raise NotConnectedError(
                "this Client has disconnected; use the one that the latest connect() gave"
            )
        return current
