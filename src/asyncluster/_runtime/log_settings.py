"""A process's settings for `logging` and `warnings`, as plain data that another can take over.

Code that sets up logging there must find things as in a new process: no logger made before it has chosen
its class, and no handlers.
"""

import copyreg
import functools
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple


class _Logger(NamedTuple):
    level: int
    propagates: bool
    output: tuple[Any, ...] | None  # a handler's level, and the arguments of its formatter


class Settings(NamedTuple):
    disabled: int
    level_names: dict[str, int]
    loggers: dict[str, _Logger]
    filters: list[Any]


_not_made: dict[str, _Logger] = {}  # taken over, for loggers that nobody has asked for yet


def capture() -> Settings:
    known = [logging.root, *logging.root.manager.loggerDict.values()]
    loggers = {
        logger.name: _Logger(logger.level, logger.propagate, output)
        for logger in known
        if isinstance(logger, logging.Logger)
        and ((output := _describe_output(logger)) or logger.level or logger is logging.root)
    }
    filters = [
        (action, getattr(message, "pattern", None), (category.__module__, category.__qualname__), *rest)
        for action, message, given, *rest in warnings.filters
        for category in (given if isinstance(given, tuple) else [given])
    ]
    return Settings(
        logging.root.manager.disable, logging.getLevelNamesMapping(), _not_made | loggers, filters
    )


def _describe_output(logger: logging.Logger) -> tuple[Any, ...] | None:
    """That of the handler which takes the most. A library sets up its own again."""
    library = logger.name.partition(".")[0]
    handlers = [
        each
        for each in logger.handlers
        if not isinstance(each, logging.NullHandler) and type(each).__module__.partition(".")[0] != library
    ]
    if not handlers:
        return None
    handler = min(handlers, key=lambda each: each.level)
    formatter: Any = handler.formatter
    if type(formatter) not in (logging.Formatter, _Formatter):
        return handler.level, logging.BASIC_FORMAT, None, "%"
    style = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}.get(type(formatter._style), "%")
    return handler.level, formatter._fmt, formatter.datefmt, style, False


def apply(settings: Settings) -> None:
    logging.disable(settings.disabled)
    for name in settings.level_names.keys() - logging.getLevelNamesMapping().keys():
        logging.addLevelName(settings.level_names[name], name)
    _set_up(logging.root, root := settings.loggers.pop(logging.root.name))
    if root.output:
        _keep_format_in_basic_config(_Formatter(*root.output[1:]))
    if settings.loggers:
        _set_up_when_made(settings.loggers)
    own = list(warnings.filters)
    warnings.resetwarnings()
    given = [  # the patterns of preloaded libraries are in re's cache, which unpickling would miss
        (action, message and re.compile(message, re.IGNORECASE), _category(name), *rest)
        for action, message, name, *rest in settings.filters
    ]
    warnings.filters += given + own  # type: ignore[operator]


def _set_up(logger: logging.Logger, settings: _Logger) -> None:
    logger.setLevel(settings.level)
    logger.propagate = settings.propagates
    if settings.output:
        logger.handlers = _Handlers(logger.handlers, *settings.output)


def _set_up_when_made(loggers: dict[str, _Logger]) -> None:
    manager, get = logging.root.manager, logging.root.manager.getLogger

    def get_and_set_up(name: str) -> logging.Logger:
        logger = get(name)
        while name and _not_made:
            if settings := _not_made.pop(name, None):
                _set_up(get(name), settings)
            name = name.rpartition(".")[0]
        return logger

    _not_made.update(loggers)
    manager.getLogger = get_and_set_up  # type: ignore[method-assign]
    for name, existing in list(manager.loggerDict.items()):
        if isinstance(existing, logging.Logger):
            get_and_set_up(name)


class _Handlers(list[logging.Handler]):
    """A logger's own handlers. While it has none, its records go to standard error."""

    def __init__(self, own: list[logging.Handler], level: int, *layout: Any) -> None:
        super().__init__(own)
        self._stand_in = logging._StderrHandler(level)  # type: ignore[attr-defined]
        self._stand_in.setFormatter(_Formatter(*layout))

    def __iter__(self) -> Iterator[logging.Handler]:
        own = self[:]
        return iter([self._stand_in] if all(isinstance(each, logging.NullHandler) for each in own) else own)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        try:
            return super().formatMessage(record)
        except ValueError:  # it lacks a field that the other process adds
            return logging.BASIC_FORMAT % vars(record)


def _keep_format_in_basic_config(formatter: logging.Formatter) -> None:
    """`logging.info` and its like call that, without options, if the root has no handlers."""
    basic_config = logging.basicConfig

    @functools.wraps(basic_config)
    def with_format(**options: Any) -> None:
        is_bare = not (options or logging.root.handlers)
        basic_config(**options)
        if is_bare:
            logging.root.handlers[0].setFormatter(formatter)

    logging.basicConfig = with_format


class _ByName(type):
    def __subclasscheck__(cls, category: type) -> bool:
        name = cls.__module__, cls.__qualname__
        return any((each.__module__, each.__qualname__) == name for each in category.__mro__)


def _category(name: tuple[str, str]) -> Any:
    """Return one that matches by name, so that no library has to be imported for its warnings."""
    module, qualname = name
    if module == "builtins" and hasattr(sys.modules[module], qualname):
        return getattr(sys.modules[module], qualname)
    return _ByName(qualname, (Warning,), {"__module__": module, "__qualname__": qualname})


copyreg.pickle(_ByName, lambda cls: (_category, ((cls.__module__, cls.__qualname__),)))
