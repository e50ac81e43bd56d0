"""For mkdocstrings, which reads only the source: show the arguments that `settings.shows` adds at run time."""

import inspect
import pkgutil

import griffe


class Options(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_) -> None:
        if not any(one.callable_path.endswith(".shows") for one in func.decorators):
            return
        function = pkgutil.resolve_name(func.path)
        func.docstring = griffe.Docstring(function.__doc__, parent=func, parser="google")
        func.parameters = griffe.Parameters(*(one for one in func.parameters if one.kind.name != "var_keyword"))
        for name, one in inspect.signature(function).parameters.items():
            if name not in func.parameters:
                kind = griffe.ParameterKind.keyword_only
                func.parameters.add(
                    griffe.Parameter(name, annotation=one.annotation, kind=kind, default=repr(one.default))
                )
