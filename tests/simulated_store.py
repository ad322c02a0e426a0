"""The simulation's store: a real index in memory, beside a record of what it has promised to keep."""

import itertools
import sqlite3
from collections import defaultdict

from asyncluster import StoreError
from asyncluster.store import fences, index, schema
from asyncluster.store.records import VALUE, Checkpoint, Record

KEEP = 2


class Store:
    def __init__(self):
        self.is_usable = True  # and not full, or away
        self.promised = defaultdict(list)  # SHA-1s by owner, oldest first
        self.discarded = []  # actors' records
        self.db = sqlite3.connect(":memory:")
        schema.create(self.db)
        self._numbers = itertools.count()
        self.change_master()

    def change_master(self):
        self._ended, self._kept = {}, set()

    def note_end(self, actor):
        if actor.epoch:
            self._ended[actor.request.ref.checkpoint_owner] = actor

    def claim(self, start):
        """Return whether this incarnation may go on."""
        try:
            fences.claim(self.db, start.request.ref.checkpoint_name, start.incarnation.epoch)
        except StoreError:
            return False
        return True

    def find_run(self, name):
        return (fences.find(self.db, name, None) or (None, 0))[1]

    def commit(self, start, continues):
        ref, sha1 = start.request.ref, f"{next(self._numbers):040}"
        name, owner = ref.checkpoint_name, ref.checkpoint_owner
        if owner in self._ended or not self.claim(start):
            return False
        fences.admit(self.db, name, sha1, Checkpoint(owner, start.incarnation.epoch, KEEP, b"", continues))
        object_id = index.add_object(self.db, Record(sha1, VALUE, "", 0, b""), {}, 0.0)
        index.add_ref(self.db, object_id, name, 0.0, owner)
        fences.retain(self.db, name, owner, KEEP)
        inherited = self.promised.pop(continues, []) if continues != owner else []
        self.promised[owner] = sorted([*inherited, *self.promised[owner], sha1])[-KEEP:]
        return True

    def prune(self, name, living_owner):
        """A user drops all that can be dropped."""
        owners = {owner for (owner,) in self.db.execute("SELECT fenced FROM refs WHERE name = ?", [name])}
        is_open = name in [each[0] for each in fences.list_open(self.db)]  # else a master had given it up
        is_needed = is_open and self.find_run(name) == living_owner
        fences.prune(self.db, name, 0, self._ended)
        for owner in owners:
            self.promised[owner] = self.promised[owner][-1:] if owner == living_owner and is_needed else []

    def sweep(self):
        """As the master does."""
        found = {name: rest for name, *rest in fences.list_open(self.db)}
        for actor in self._ended.values():
            name = actor.request.ref.checkpoint_name
            if name in found and actor.has_fence(*found[name]):
                self._kept.add(actor)
                fences.close(self.db, name, actor.epoch)
        for actor in [actor for actor in self._kept if actor.is_unwanted]:
            ref = actor.request.ref
            fences.retain(self.db, ref.checkpoint_name, ref.checkpoint_owner, 0)
            self.promised.pop(ref.checkpoint_owner, None)
            self.discarded.append(actor)
            self._kept.remove(actor)

    def check(self):
        stored = {sha1 for (sha1,) in self.db.execute("SELECT sha1 FROM objects")}
        assert stored >= {sha1 for each in self.promised.values() for sha1 in each}, "a checkpoint is lost"
        unused = "SELECT key FROM fences WHERE closed AND key NOT IN (SELECT name FROM refs)"
        assert not self.db.execute(unused).fetchall()
