"""Judges a script's imports, and each use that it makes of Graphcore's APIs."""

import ast
from collections.abc import Iterator, Set

from torch import nn

from abele_tools.check import api
from abele_tools.check.api import Missing, Thing
from abele_tools.check.findings import Finding, Verdict
from abele_tools.check.names import Names, argument
from abele_tools.check.sources import Script, local_files

_Judgement = tuple[Verdict, str]
_GUARDED = "The program may do without it."
_CATCHING = {"ImportError", "ModuleNotFoundError", "AttributeError", "Exception", "BaseException"}


class Uses:
    def __init__(self, script: Script, names: Names, attributes: Set[str]) -> None:
        """`attributes` are all that the program gives to any of its objects."""
        self._attributes = attributes
        self._script, self._names = script, names
        self._things: dict[ast.expr, Thing | None] = {}
        self._missing: dict[ast.expr, str] = {}
        self._imported: set[str] = set()
        self._reported: set[str] = set()
        self._defined = {node.name for node in names.nodes if isinstance(node, ast.FunctionDef)}

    def findings(self) -> Iterator[Finding]:
        # Imports come first, since they say which options the rest may be setting.
        for node in sorted(self._names.nodes, key=lambda each: not isinstance(each, ast.alias)):
            for verdict, text in self._judge(node):
                if verdict is Verdict.PORT and self._is_optional(node):
                    yield Finding(self._script.place(node), Verdict.UNSURE, f"{text} {_GUARDED}")
                else:
                    yield Finding(self._script.place(node), verdict, text)

    def thing(self, node: ast.expr) -> Thing | None:
        """The part of the API that an expression stands for."""
        if node not in self._things:
            self._things[node] = None  # For a variable that is defined by itself.
            try:
                self._things[node] = self._follow(node)
            except Missing as missing:
                self._missing[node] = str(missing)
        return self._things[node]

    def _follow(self, node: ast.expr) -> Thing | None:
        if meanings := self._names.meanings(node):
            things = [self._meaning(each) for each in meanings]
            same = all(each and things[0] and each.value is things[0].value for each in things)
            return things[0] if same else None
        match node:
            case ast.Name(name):
                return next(
                    filter(None, (self._starred(m, name) for m in self._names.starred)), None
                )
            case ast.Attribute(value, name) if owner := self.thing(value):
                stored = isinstance(node.ctx, ast.Store)
                certain = api.is_settings(owner) or not (owner.is_instance or stored)
                return api.member(owner, name, certain or self._call_of(node) is not None)
            case ast.Call(function) if callee := self.thing(function):
                return api.result(callee)
        return None

    def _meaning(self, meaning: ast.expr | str | None) -> Thing | None:
        if isinstance(meaning, ast.expr):
            return self.thing(meaning)
        try:
            return self._import(meaning) if meaning else None
        except Missing:
            return None  # The import is where that is reported.

    def _starred(self, module: str, name: str) -> Thing | None:
        return self._meaning(f"{module}.{name}") if name != "print" else None

    def _import(self, dotted: str) -> Thing | None:
        top, *rest = dotted.split(".")
        advice = api.absent(dotted)
        if advice and not local_files(self._script.file.parent, top):
            raise Missing(advice)
        thing = api.root(top)
        for name in rest:
            thing = thing and api.member(thing, name)
        return thing

    def _judge(self, node: ast.AST) -> Iterator[_Judgement]:
        if isinstance(node, ast.alias):
            yield from self._judge_import(node)
        elif isinstance(node, ast.Name | ast.Attribute):
            thing = self.thing(node)
            if node in self._missing:
                yield Verdict.PORT, self._missing[node]
            elif advice := self._absent_attribute(node):
                yield Verdict.PORT, advice
            elif thing is None:
                yield from self._judge_by_name(node)
            elif self._is_use(node, thing):
                yield from self._judge_use(thing, self._call_of(node))

    def _judge_import(self, alias: ast.alias) -> Iterator[_Judgement]:
        statement = self._names.parent(alias)
        if getattr(statement, "level", 0):
            return
        parts = getattr(statement, "module", None), alias.name
        dotted = ".".join(part for part in parts if part and part != "*")
        self._imported.update(dotted.split(".")[:2])
        try:
            thing = self._import(dotted)
        except Missing as missing:
            if str(missing) not in self._reported:
                self._reported.add(str(missing))
                unsure = isinstance(missing, api.NotInstalled)
                yield Verdict.UNSURE if unsure else Verdict.PORT, str(missing)
            return
        if thing and dotted.startswith("horovod"):
            yield Verdict.WORKS, f"import {dotted}, under `abele run` or `poprun`"
        elif thing:
            yield Verdict.WORKS, f"import {dotted}"

    def _is_use(self, node: ast.Name | ast.Attribute, thing: Thing) -> bool:
        """Whether it ends a chain of names, and is more than a variable."""
        above = self._names.parent(node)
        if isinstance(above, ast.Attribute) and (self.thing(above) or above in self._missing):
            return False
        if not self._names.meanings(node):
            return True
        return not thing.is_instance and "." in thing.label and isinstance(node.ctx, ast.Load)

    def _judge_use(self, thing: Thing, call: ast.Call | None) -> Iterator[_Judgement]:
        keywords = [each.arg for each in call.keywords if each.arg] if call else []
        if unknown := api.unknown_keywords(thing, keywords):
            yield Verdict.PORT, f"{thing.label} has no argument {unknown[0]!r} in Abele."
        elif call and thing.label.lower().endswith("._popart.set"):
            yield self._judge_popart_key(call)
        elif not thing.label.endswith((".custom_op", ".customOp")):  # The op decides those.
            yield Verdict.NO_EFFECT if thing.is_idle else Verdict.WORKS, thing.label

    def _judge_by_name(self, node: ast.expr) -> Iterator[_Judgement]:
        """For options that reach this place as an argument, say, so that their type is unknown."""
        call = self._call_of(node)
        match node:
            case ast.Attribute(ast.Attribute(attr="_Popart" | "_popart"), "set") if call:
                yield self._judge_popart_key(call)
            case ast.Attribute(value, name, ast.Load()) if self._is_unknown_to_executor(
                value, name
            ):
                yield Verdict.UNSURE, f"An executor has no {name!r}, so its model must have one."
            case ast.Attribute(attr=name) if call and name not in self._defined:
                if "poptorch" in self._imported and name in api.idle_members("poptorch"):
                    yield Verdict.NO_EFFECT, name
            case ast.Attribute(attr=name, ctx=ast.Store()) if "popart" in self._imported:
                if name in api.idle_members("popart"):
                    yield Verdict.NO_EFFECT, name

    def _absent_attribute(self, node: ast.expr) -> str | None:
        """For a part of the SDK that is reached as an attribute, such as `tf.keras.ipu`."""
        if not isinstance(node, ast.Attribute) or api.absent(self._names.dotted(node.value)):
            return None
        return api.absent(self._names.dotted(node))

    def _is_unknown_to_executor(self, owner: ast.expr, name: str) -> bool:
        thing = self.thing(owner)
        if thing is None or not api.is_executor(thing) or name in self._attributes:
            return False
        return (
            not any(hasattr(each, name) for each in (thing.value, nn.Module())) and name[0] != "_"
        )

    def _judge_popart_key(self, call: ast.Call) -> _Judgement:
        key = self._names.text(argument(call, 0, "key"))
        if key is None:
            return Verdict.UNSURE, "_Popart.set with a computed key. Most keys have no effect."
        used = key in api.POPART_KEYS_IN_USE
        return Verdict.WORKS if used else Verdict.NO_EFFECT, f"_Popart.set({key!r})"

    def _call_of(self, node: ast.expr) -> ast.Call | None:
        above = self._names.parent(node)
        return above if isinstance(above, ast.Call) and above.func is node else None

    def _is_optional(self, node: ast.AST) -> bool:
        """Whether the program tests for the name, or catches its absence."""
        for above in self._names.ancestors(node):
            match above:
                case ast.Try(body, handlers) if node in body and any(map(_forgives, handlers)):
                    return True
                case ast.If(test) if "hasattr(" in (text := ast.unparse(test)) or (
                    "TYPE_CHECKING" in text
                ):
                    return True
            node = above
        return False


def _forgives(handler: ast.ExceptHandler) -> bool:
    caught = (
        [n.id for n in ast.walk(handler.type) if isinstance(n, ast.Name)] if handler.type else []
    )
    catches = handler.type is None or not _CATCHING.isdisjoint(caught)
    return catches and not any(isinstance(each, ast.Raise) for each in handler.body)
