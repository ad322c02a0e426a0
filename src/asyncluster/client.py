"""A process's link to a cluster."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from asyncluster._caller import session
from asyncluster._caller.membership import Membership, inherited
from asyncluster._runtime import io_thread
from asyncluster._wire import http
from asyncluster._wire import messages as m
from asyncluster._wire.addresses import parse_address
from asyncluster._wire.tokens import Credentials
from asyncluster.errors import NotConnectedError
from asyncluster.status import ClusterStatus

if TYPE_CHECKING:
    from asyncluster.store import SHA1Store


class Client:
    """What `connect` gives. A process has one at a time, and a forked child may use its parent's."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership

    def __repr__(self) -> str:
        return f"<Client of {self.address}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return own_client, (self.address,)  # and not the token, which has no place in a checkpoint

    @property
    def address(self) -> str:
        """The master's ``host:port``."""
        return str(self._membership.address)

    @property
    def client_id(self) -> str:
        """This process's id in the cluster."""
        return self._session().client_id

    @property
    def namespace(self) -> str:
        """Where the names that this process uses lie. The default one is empty."""
        return self._membership.namespace

    @property
    def monitor_url(self) -> str | None:
        """``http://host:port`` of the master's monitor, or None if it has none."""
        port = self._session().welcome.monitor_port
        return (
            http.url(self._membership.address._replace(port=port), self._membership.credentials)
            if port
            else None
        )

    @property
    def dashboard_url(self) -> str | None:
        """`monitor_url` with the view token, for a browser."""
        return http.dashboard_url(self.monitor_url, self._membership.credentials)

    @property
    def store(self) -> SHA1Store | None:
        """The cluster's store, or None if its master has none. Paths and decoding are on this side."""
        self._session()
        membership = self._membership
        return membership.open_store()._in(membership.namespace) if membership.has_store else None

    async def status(self) -> ClusterStatus:
        """Return a frozen snapshot of the cluster."""
        status = (await io_thread.run(self._session().ask(m.StatusQuery(), m.StatusReport))).status
        return dataclasses.replace(
            status,
            actors=tuple(self._membership.as_seen(each) for each in status.actors),
            gangs=tuple(self._membership.as_seen(each) for each in status.gangs),
            runs=tuple(self._membership.as_seen(each) for each in status.runs),
        )

    def _session(self) -> session.Session:
        current = session.current()
        if current.membership is not self._membership:
            raise NotConnectedError(
                "this Client has disconnected; use the one that the latest connect() gave"
            )
        return current


def own_client(address: str) -> Client:
    """Return what a pickled client becomes: this process's own, or else one that has disconnected."""
    return Client(inherited() or Membership(parse_address(address), Credentials("")))
