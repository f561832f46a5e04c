"""Which of a script's top-level statements build its network and preprocessing. Nothing here runs the script."""

import ast
import re
import symtable
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from copy import deepcopy

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_TRAINS = re.compile(
    r".*\.(backward|step)|.*train\w*(\(.*\))?\.(fit|run)|trainer\.train|(network|model|net)\.fit", re.I
)
_SAVES = re.compile(r"(.*\.)?(save\w*|to_csv|to_onnx|to_torchscript|dump|export)")
_LAYERS = re.compile(r"(modules|children)\(\)")
_WRAPS = re.compile(r"DataParallel$|DDP$")
_LOADS = re.compile(r"torch\.load|(.*\.)?load_file")
_LEAVE_AS_IS = {"eval", "train", "zero_grad", "requires_grad_", "requires_grad", "set_random_state", "freeze"}
_GIVE_ITSELF = {"to", "cuda", "cpu", "eval", "train", "float", "get_submodule"}
_CHANGE_ARGUMENT = {"setattr", "replace_modules", "weight_norm", "spectral_norm"}


class Script:
    """`functions` are those of the script and of the modules beside it, by which a call is judged."""

    def __init__(self, tree: ast.Module, others: Iterable[ast.Module]) -> None:
        self.statements = list(_unguarded(tree.body))
        nodes = [node for module in (*others, tree) for node in _unguarded(module.body)]
        self._functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
        imports = [node for node in self.statements if isinstance(node, ast.Import | ast.ImportFrom)]
        self._modules = {name for node in imports if isinstance(node, ast.Import) for name in bound(node)}
        self._definitions = {node.name: node for node in self.statements if isinstance(node, _DEFINITIONS)}
        owners = _owners(node for one in self.statements for node in _run_now(one))
        self._owners = {(name, owner) for name, owner in owners if owner not in self._modules}

    def trains(self, statement: ast.stmt) -> bool:
        return any(_TRAINS.fullmatch(name) for name in self._calls(statement))

    def needed(self, statements: Sequence[ast.stmt], names: Collection[str]) -> list[ast.stmt]:
        """Those that give these names their last values, without any that trains or saves."""
        at_end, parts = set(names), set[str]()
        while True:
            wanted, kept = set(at_end), []
            for one in reversed(statements):
                written = self.written(one)
                is_wanted = _concerns_all(one) or written & wanted or (written - bound(one)) & parts
                if is_wanted and not self.trains(one) and not any(map(_SAVES.fullmatch, self._calls(one))):
                    kept.append(one)
                    if isinstance(one, (ast.Assign, ast.AnnAssign, *_DEFINITIONS)):
                        wanted -= bound(one)
                    wanted |= self.reads(one)
            # A function reads its globals when it is called, which may be long after the last statement.
            late = {name for one in kept for node in ast.walk(one) if _is_deferred(node) for name in read(node)}
            used = set().union(*map(read, kept))  # `backbone.fc = ...` changes a network that was built from it
            if late <= at_end and used <= parts:
                return kept[::-1]
            at_end |= late
            parts |= used

    def reads(self, statement: ast.stmt) -> set[str]:
        names = read(statement)
        while (
            more := {name for one in names & self._definitions.keys() for name in read(self._definitions[one])} - names
        ):
            names |= more
        return names

    def written(self, statement: ast.stmt) -> set[str]:
        """The names that it binds, or whose objects it may change."""
        changed = {*self._changed(statement, ()), *self._set_by_calls(statement)}
        if changed:  # as in `for layer in network.modules(): layer.eps = 0.1`
            loops = (node for node in _run_now(statement) if isinstance(node, ast.For))
            changed |= {_root(loop.iter) for loop in loops if changed & _names(loop.target)}
        return bound(statement) | _with_owners(changed, self._owners)

    def rebuilds(self, statement: ast.stmt, name: str) -> int | None:
        """The line at which running it gives that name another object, or the object another layer."""
        bodies = [self._functions[one] for one in self._calls(statement) & self._functions.keys()]
        places = [statement, *(part for one in bodies if name not in _locals(one) for part in one.body)]
        for node in (node for place in places for node in _run_now(place)):
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
                is_layer = ast.unparse(node.value.func).rpartition(".")[2][:1].isupper()
                if is_layer and not _WRAPS.search(ast.unparse(node.value.func)) and name in map(_root, node.targets):
                    return node.lineno
        return None

    def _set_by_calls(self, statement: ast.stmt) -> Iterator[str]:
        """The globals and arguments in which the functions that it calls assign something."""
        for function in (self._functions[name] for name in self._calls(statement) & self._functions.keys()):
            yield from _assigned_in(function) - _locals(function) - self._modules
        for call in (node for node in _run_now(statement) if isinstance(node, ast.Call)):
            if called := self._functions.get(ast.unparse(call.func)):
                given = dict(zip((one.arg for one in called.args.args), call.args, strict=False))
                given |= {one.arg: one.value for one in call.keywords if one.arg}
                yield from (_root(given[name]) for name in _assigned_in(called) & given.keys())

    def _changed(self, statement: ast.AST, within: tuple[str, ...]) -> Iterator[str]:
        for node in _run_now(statement):
            if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                if getattr(node, "attr", "") not in _LEAVE_AS_IS:
                    yield _root(node)
            elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
                name = ast.unparse(call.func).rpartition(".")[2]
                if name in _CHANGE_ARGUMENT or self._changes_arguments(name, within):
                    yield from map(_root, (*call.args, *(one.value for one in call.keywords)))
                elif isinstance(call.func, ast.Attribute) and name not in _LEAVE_AS_IS:
                    yield from {_root(call.func)} - self._modules

    def _changes_arguments(self, name: str, within: tuple[str, ...]) -> bool:
        if name in within or not (function := self._functions.get(name)):
            return False
        changed = {one for part in function.body for one in self._changed(part, (*within, name))}
        loops = (node for node in ast.walk(function) if isinstance(node, ast.For))
        changed |= {_root(loop.iter) for loop in loops if changed & _names(loop.target)}
        return any(one.arg in changed for one in function.args.args)

    def _calls(self, statement: ast.stmt) -> set[str]:
        """What running it calls, through the functions that we can read."""
        names: set[str] = set()
        waiting: list[ast.AST] = [statement]
        while waiting:
            new = {ast.unparse(node.func) for node in _run_now(waiting.pop()) if isinstance(node, ast.Call)} - names
            names |= new
            for name in new:
                owner, _, last = name.rpartition(".")
                if last in self._functions and (not owner or owner in self._modules):
                    waiting += self._functions[last].body
        return names


def _owners(nodes: Iterable[ast.AST]) -> set[tuple[str, str]]:
    """Each name with that of the object which it is, or is a part of, as after `head = network.fc`."""
    pairs = set()
    for node in nodes:
        if isinstance(node, ast.Assign):
            value = node.value
            while (
                isinstance(value, ast.Call)
                and isinstance(value.func, ast.Attribute)
                and value.func.attr in _GIVE_ITSELF
            ):
                value = value.func.value
            if isinstance(value, ast.Name | ast.Attribute | ast.Subscript):
                pairs |= {(one.id, _root(value)) for one in node.targets if isinstance(one, ast.Name)}
        elif isinstance(node, ast.For) and isinstance(node.iter, ast.Call) and _LAYERS.search(ast.unparse(node.iter)):
            pairs |= {(name, _root(node.iter)) for name in _names(node.target)}
    return pairs


def _with_owners(names: set[str], owners: set[tuple[str, str]]) -> set[str]:
    while more := {owner for name, owner in owners if name in names} - names:
        names = names | more
    return names


def _assigned_in(function: ast.FunctionDef) -> set[str]:
    """The names whose attributes or items a function assigns, and those that it declares global."""
    nodes = [node for part in function.body for node in _run_now(part)]
    stores = (
        node for node in nodes if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
    )
    names = {_root(node) for node in stores if getattr(node, "attr", "") not in _LEAVE_AS_IS}
    names |= {
        _root(node.args[0]) for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr"
    }
    names |= {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    return _with_owners(names, _owners(nodes))


def _locals(function: ast.FunctionDef) -> set[str]:
    *_, table = symtable.symtable(ast.unparse(function), "", "exec").get_children()
    return {one.get_name() for one in table.get_symbols() if one.is_local()}


def bound(statement: ast.stmt) -> set[str]:
    names = set()
    if isinstance(statement, ast.ImportFrom) and _concerns_all(statement):
        return set()
    for one in symtable.symtable(ast.unparse(statement), "", "exec").get_symbols():
        if one.is_assigned() or one.is_imported():
            names.add(one.get_name())
    return names


def read(node: ast.AST) -> set[str]:
    """The global names that it refers to."""

    def of(table: symtable.SymbolTable) -> set[str]:
        own = {one.get_name() for one in table.get_symbols() if one.is_referenced() and one.is_global()}
        return own.union(*map(of, table.get_children()))

    changed = {
        one.target.id for one in _run_now(node) if isinstance(one, ast.AugAssign) and isinstance(one.target, ast.Name)
    }
    return of(symtable.symtable(ast.unparse(node), "", "exec")) | changed


def loads_weights(statement: ast.AST) -> bool:
    return any(isinstance(node, ast.Attribute) and node.attr == "load_state_dict" for node in ast.walk(statement))


def changes_search_path(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr | ast.AugAssign) and ast.unparse(statement).startswith("sys.path")


def without_loading(statement: ast.stmt) -> ast.stmt:
    """A copy that reads no checkpoint. A bundle's loader fills in every weight."""
    copy: ast.stmt = _Replacing(_is_load).visit(deepcopy(statement))  # type: ignore[assignment]
    for function in [node for node in ast.walk(copy) if isinstance(node, ast.FunctionDef)]:
        used = {node.id for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
        _Replacing(lambda node, used=used: _reads_checkpoint(node) and not bound(node) & used).visit(function)  # type: ignore[misc]
    return copy


def on_any_device(statement: ast.stmt) -> ast.stmt:
    """A copy that leaves the network where it was built, since this machine may have no GPU."""

    class Staying(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            if _is_deferred(node):
                return node
            self.generic_visit(node)
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
                moves = node.func.attr == "to" and re.search(
                    "device|cuda", ast.unparse(node).rpartition(".to(")[2], re.I
                )
                if (moves and len(node.args) + len(node.keywords) == 1) or node.func.attr == "cuda":
                    return node.func.value
            return node

    result: ast.stmt = Staying().visit(deepcopy(statement))  # type: ignore[assignment]
    return result


def through(statement: ast.stmt, function: str) -> ast.stmt:
    """A copy in which `function(Kind, name)` stands for `Kind.from_pretrained(name)`."""
    copy = deepcopy(statement)
    for node in ast.walk(copy):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "from_pretrained":
            node.args.insert(0, node.func.value)
            node.func = ast.copy_location(ast.Name(function, ast.Load()), node.func)
    return copy


class _Replacing(ast.NodeTransformer):
    def __init__(self, is_unwanted: Callable[[ast.stmt], bool]) -> None:
        self.is_unwanted = is_unwanted

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.FunctionDef) and node.name == "load_state_dict":  # a network's own way to load
            return node
        if isinstance(node, ast.stmt) and self.is_unwanted(node):
            return ast.copy_location(ast.Pass(), node)
        return self.generic_visit(node)


def _is_load(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and loads_weights(node)


def _reads_checkpoint(node: ast.stmt) -> bool:
    calls = (ast.unparse(one.func) for one in ast.walk(node) if isinstance(one, ast.Call))
    return isinstance(node, ast.Assign) and any(map(_LOADS.fullmatch, calls))


def _unguarded(statements: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    for one in statements:
        is_guard = isinstance(one, ast.If) and ast.unparse(one.test) == "__name__ == '__main__'"
        yield from one.body if isinstance(one, ast.If) and is_guard else [one]


def _concerns_all(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ImportFrom):
        return statement.module == "__future__" or statement.names[0].name == "*"
    return changes_search_path(statement)


def _is_deferred(node: ast.AST) -> bool:
    return isinstance(node, (*_DEFINITIONS, ast.Lambda))


def _run_now(node: ast.AST) -> Iterator[ast.AST]:
    if not _is_deferred(node):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _run_now(child)


def _names(node: ast.AST) -> set[str]:
    return {one.id for one in ast.walk(node) if isinstance(one, ast.Name)}


def _root(node: ast.expr) -> str:
    """The `network` of `network.layers[0].eps` and of `list(network.children())`."""
    if isinstance(node, ast.Call):
        return _root(node.args[0] if isinstance(node.func, ast.Name) and node.args else node.func)
    if isinstance(node, ast.Attribute | ast.Subscript):
        return _root(node.value)
    return node.id if isinstance(node, ast.Name) else ""
