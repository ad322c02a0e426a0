"""The store against a list of references."""

import functools
import itertools

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from stores import assert_books_balance, assert_same, connect_to, serving, weights

from asyncluster import UnknownObjectError, sync
from asyncluster._runtime.io_thread import block

names = st.sampled_from(["a", "b"])
recipes = st.lists(st.integers(0, 3), max_size=2).map(tuple)


@functools.cache
def value_of(recipe):
    return [weights(seed, 90_000 if seed % 2 else 3000) for seed in recipe]


class Model(RuleBasedStateMachine):
    def __init__(self, folders, is_remote):
        super().__init__()
        self.folder = next(folders)
        self.refs = []  # (sha1, name), oldest first
        self.recipes = {}
        self.server = serving(self.folder) if is_remote else None
        if is_remote:
            self.store = sync.SHA1Store._of(connect_to(block(self.server.__aenter__()).address))
        else:
            self.store = sync.SHA1Store(self.folder)

    def teardown(self):
        self.store.__exit__()
        if self.server:
            block(self.server.__aexit__(None, None, None))
        assert_books_balance(self.folder)

    @rule(recipe=recipes, name=st.none() | names, compress=st.booleans())
    def add(self, recipe, name, compress):
        sha1 = self.store.add(value_of(recipe), compress, name)
        assert self.recipes.setdefault(sha1, recipe) == recipe
        self.refs.append((sha1, name))

    def drop(self, ref, candidates):
        if candidates:
            self.store.delete(ref)
            del self.refs[candidates[0]]
        else:
            with pytest.raises(UnknownObjectError):
                self.store.delete(ref)

    @rule(choice=st.integers(0, 9))
    def delete_by_sha1(self, choice):
        sha1 = [*self.recipes, "0" * 40][choice % (len(self.recipes) + 1)]
        own = [i for i, (each, _) in enumerate(self.refs) if each == sha1]
        self.drop(sha1, sorted(own, key=lambda i: self.refs[i][1] is not None))

    def versions(self, name):
        return [i for i, (_, each) in enumerate(self.refs) if each == name][::-1]

    @rule(name=names)
    def delete_by_name(self, name):
        self.drop(name, self.versions(name))

    @rule(name=names, keep=st.integers(0, 2))
    def prune(self, name, keep):
        old = self.versions(name)[keep:]
        assert self.store.prune(name, keep) == len(old)
        self.refs = [ref for i, ref in enumerate(self.refs) if i not in old]

    @rule()
    def collect_and_reopen(self):
        self.store.gc()
        self.store.__exit__()
        assert self.store.verify() == []

    @invariant()
    def agrees(self):
        listed = self.store.list()
        assert sorted(each.sha1 for each in listed for _ in range(each.ref_count)) == sorted(
            s for s, _ in self.refs
        )
        assert self.store.usage().original == sum(each.size * each.ref_count for each in listed)
        for name in "ab":
            assert [each.sha1 for each in self.store.history(name)] == [
                self.refs[i][0] for i in self.versions(name)
            ]
        for each in listed:
            assert_same(self.store.get(each.sha1), value_of(self.recipes[each.sha1]))


@pytest.mark.parametrize("is_remote", [False, True])
def test_the_store_behaves_like_its_model(tmp_path, is_remote):
    folders = (tmp_path / str(number) for number in itertools.count())
    options = settings(max_examples=5, stateful_step_count=25)
    run_state_machine_as_test(lambda: Model(folders, is_remote), settings=options)
