"""A process's settings for `logging` and `warnings`, as plain data that another can take over."""

import functools
import logging
import re
import sys
import warnings
from typing import Any

Settings = tuple[int, list[Any], list[Any]]


def capture() -> Settings:
    known = list(logging.root.manager.loggerDict.values())
    loggers = [logging.root, *(each for each in known if isinstance(each, logging.Logger))]
    described = [
        (logger.name, logger.level, logger.propagate, handler)
        for logger in loggers
        if (handler := _describe_handler(logger)) or logger.level or logger is logging.root
    ]
    filters = [
        (
            action,
            getattr(message, "pattern", None),
            (category.__module__, category.__qualname__),
            module,
            line,
        )
        for action, message, given, module, line in warnings.filters
        for category in (given if isinstance(given, tuple) else [given])
    ]
    return logging.root.manager.disable, described, filters


def _describe_handler(logger: logging.Logger) -> tuple[Any, ...] | None:
    """Return the level and format of the one that takes the most. A library sets up its own again."""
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
    if type(formatter) is not logging.Formatter or handler.filters or logger.filters:  # which add fields
        return handler.level, logging.BASIC_FORMAT, None, "%", None
    style = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}.get(type(formatter._style), "%")
    return handler.level, formatter._fmt, formatter.datefmt, style, vars(formatter._style)["_defaults"]


def apply(settings: Settings) -> None:
    disabled, loggers, filters = settings
    logging.disable(disabled)
    for name, level, propagates, handler in loggers:
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.propagate = propagates
        if handler:
            logger.addHandler(_StandIn(logger, *handler))
    if logging.root.handlers:
        _make_way_for_basic_config()
    own = list(warnings.filters)
    warnings.resetwarnings()
    given = [  # the patterns of preloaded libraries are in re's cache, which unpickling would miss
        (action, message and re.compile(message, re.IGNORECASE), _category(name), *rest)
        for action, message, name, *rest in filters
    ]
    warnings.filters += given + own  # type: ignore[operator]


class _StandIn(logging.Handler):
    """Writes to standard error in place of the other process's handlers, until the logger has its own."""

    def __init__(self, logger: logging.Logger, level: int, *layout: Any) -> None:
        super().__init__(level)
        self._logger = logger
        self.setFormatter(logging.Formatter(*layout[:-1], defaults=layout[-1]))

    def emit(self, record: logging.LogRecord) -> None:
        if all(isinstance(each, _StandIn | logging.NullHandler) for each in self._logger.handlers):
            try:
                sys.stderr.write(f"{self.format(record)}\n")
            except Exception:
                self.handleError(record)


def _make_way_for_basic_config() -> None:
    """That does nothing where the root has a handler, and the stand-in is not to count as one."""
    basic_config = logging.basicConfig

    @functools.wraps(basic_config)
    def replacing(**options: Any) -> None:
        for handler in logging.root.handlers[:]:
            if isinstance(handler, _StandIn) and options:
                logging.root.removeHandler(handler)
        basic_config(**options)

    logging.basicConfig = replacing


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
