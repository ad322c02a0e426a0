"""Which parts of two checkpoints differ. Stored values are compared by hashes, without reading tensors."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy

from asyncluster.store import files, folders, parts, threads, transfers, values
from asyncluster.store.decoding import MAPPINGS, Manifest
from asyncluster.store.encoding import SPARSE_PARTS, Encoder, pack
from asyncluster.store.records import BLOCK_BYTES, FOLDER, VALUE, digest_of
from asyncluster.store.transfers import Download

WHOLE = "(all)"
MAX_REPEATS = 16  # for which a shared container's changes are spelled out: its paths may be countless

# Something to compare, or the children by label. What is shared in a value is shared here, circles too.
Node: TypeAlias = "bytes | dict[str, Node]"
Pair: TypeAlias = "tuple[Node | None, Node | None]"
_Key = tuple[int, int]


async def tree(download: Download, allow_pickle: bool) -> Node:
    if download.record.kind == FOLDER:
        return {
            each.path: each.kind.encode() + file.record.table
            for each, file in await folders.contents(download)
        }
    if download.record.kind == VALUE:
        manifest, base = await values.read_manifest(download)
        if found := parts.split(download, manifest, base):
            return {str(rank): await tree(part, allow_pickle) for rank, part in enumerate(found)}
        return await threads.cpu.run(_tree, manifest, [digest for digest, _ in download.rows[base:]])
    if not download.record.form:
        return download.record.sha1.encode()
    return await threads.cpu.run(_tree_of_value, await files.load(download, None, allow_pickle))


def compare(old: Node, new: Node) -> dict[str, str]:
    changes, differing = {}, _find_differing((old, new))
    visits, path = Counter[_Key](), dict[_Key, str]()  # the latter from the root to here
    waiting: list[tuple[str, Pair] | None] = [("", (old, new))]
    while waiting:
        if (step := waiting.pop()) is None:
            path.popitem()
        elif (key := _key(pair := step[1])) in differing and key not in path:
            visits[key] += 1
            path[key], is_spelled = step[0], visits[key] <= MAX_REPEATS
            leaves = _leaves(pair) if is_spelled or bytes in map(type, pair) else pair
            if not is_spelled or leaves[0] != leaves[1]:
                change = "added" if leaves[0] is None else "removed" if leaves[1] is None else "changed"
                changes[".".join([*path.values()][1:]) if len(path) > 1 else WHOLE] = change
            waiting += [None, *reversed(list(_below(pair)) if is_spelled else [])]
    return changes


def _find_differing(root: Pair) -> set[_Key]:
    """Return the pairs of nodes in or below which something differs. Each is looked at once."""
    parents, waiting, found = defaultdict[_Key, list[_Key]](list, {_key(root): []}), [root], []
    while waiting:
        pair = waiting.pop()
        if len(set(_leaves(pair))) > 1:
            found.append(_key(pair))
        for _, child in _below(pair):
            if _key(child) not in parents:
                waiting.append(child)
            parents[_key(child)].append(_key(pair))
    differing = set()
    while found:
        if (key := found.pop()) not in differing:
            differing.add(key)
            found += parents[key]
    return differing


def _key(pair: Pair) -> _Key:
    return id(pair[0]), id(pair[1])


def _leaves(pair: Pair) -> Pair:
    old, new = (None if isinstance(node, dict) else node for node in pair)
    return old, new


def _below(pair: Pair) -> Iterator[tuple[str, Pair]]:
    old, new = (node if isinstance(node, dict) else {} for node in pair)
    return ((label, (old.get(label), new.get(label))) for label in old | new)


def _tree_of_value(value: Any) -> Node:
    encoder = Encoder(value, allow_pickle=True)
    digests = [digest_of(each.view(*block)) for each in encoder.sources for block in transfers.cut(each.size)]
    return _tree(Manifest(encoder.manifest, 0), digests)


def _tree(manifest: Manifest, digests: Sequence[bytes]) -> Node:
    def data(field: Any) -> Any:
        return field if type(field) is bytes else digests[field[0] : field[0] - (-field[1] // BLOCK_BYTES)]

    def content(item: Any) -> Any:
        """The item, without the numbers that depend on the rest of the value."""
        if type(item) is not list:
            return item
        if item[0] in ("tuple", "made"):
            return list(map(content, item))
        if item[0] == "pickled":
            return [item, data(manifest.pickle)]
        if not (entry := manifest.entry_of(item)):
            return item
        if entry[0] in SPARSE_PARTS:
            return [*entry[:3], list(map(content, entry[3]))]
        if entry[0] in ("list", "set"):
            return [entry[0], list(map(content, entry[1]))]
        if entry[0] == "array" and type(entry[1]) is str and entry[1][0] != ">":
            # A safetensors file does not say which of the two it holds.
            entry = ["tensor", numpy.dtype(entry[1]).name, *entry[2:]]
        return "dict" if entry[0] in (*MAPPINGS, "namespace") else [*entry[:-1], data(entry[-1])]

    made: dict[int, Node] = {}
    unfilled: list[tuple[dict[str, Node], list[tuple[Any, Any]]]] = []

    def node_for(item: Any) -> Node:
        entry = manifest.entry_of(item)
        if entry and item[1] in made:
            return made[item[1]]
        children, node = manifest.children(item), dict[str, Node]()
        is_mapping = entry and entry[0] != "list"
        # A list of plain numbers counts as one thing.
        if has_parts := children and (is_mapping or any(type(each) is list for _, each in children)):
            unfilled.append((node, children))
        found = node if has_parts else pack(content(item))
        return made.setdefault(item[1], found) if entry else found

    root = node_for(manifest.root)
    while unfilled:
        node, children = unfilled.pop()
        for key, each in children:
            label = _label(key)
            node[repr(key) + "'" * (repr(key) in node) if label in node else label] = node_for(each)
    return {} if root == pack("dict") and manifest.entry_of(manifest.root) else root


def _label(key: Any) -> str:
    is_tuple = type(key) is list and key[0] == "tuple"
    return f"({', '.join(map(_label, key[1:]))})" if is_tuple else str(key)
