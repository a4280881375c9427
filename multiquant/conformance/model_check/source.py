"""Where the model comes from: a checkpoint, or a function in a script. Nothing here runs the script."""

import ast
import dataclasses
import symtable
from pathlib import Path

from ..._base import FileError, InvalidValue, MissingFile, as_path, quote_names

_BACKEND_OF_PACKAGE = {"torch": "torch", "tensorflow": "tensorflow", "keras": "tensorflow", "mindspore": "mindspore"}


@dataclasses.dataclass(frozen=True)
class Source:
    path: str
    function: str | None  # None for a checkpoint
    folder: str  # where the command was given, which relative paths start from
    imports: tuple[str, ...] = ()  # the frameworks that the script always imports, of which its model may be one's

    @property
    def file(self) -> Path:
        return Path(self.folder, as_path(self.path))

    def __str__(self) -> str:
        return self.path if self.function is None else f"{self.path}:{self.function}"


def parse(text: str) -> Source:
    """Read the value of --model. A script must exist, be valid Python and define the function."""
    path, _, function = text.rpartition(":")
    if not path.endswith(".py"):
        if not text.endswith(".py"):
            return Source(text, None, str(Path.cwd()))
        path, function = text, ""
    tree, names = _read_script(path)
    functions = [item for item in tree.body if isinstance(item, ast.FunctionDef)]
    has_star = any(isinstance(item, ast.alias) and item.name == "*" for item in ast.walk(tree))
    if not function or not (function in names or has_star):
        problem = f"{path!r} has no function {function!r}" if function else f"--model is {text!r}, without a function"
        known = f" (it has {quote_names(item.name for item in functions)})" if functions else ""
        raise InvalidValue(f"{problem}. Write {path}:NAME, for a function that returns (model, example){known}.")
    statements = [*tree.body, *(line for item in functions if item.name == function for line in item.body)]
    return Source(path, function, str(Path.cwd()), _frameworks_imported(statements))


def _read_script(path: str) -> tuple[ast.Module, set[str]]:
    """The script's syntax tree, and the names that it defines."""
    try:
        code = as_path(path).read_bytes()
        table = symtable.symtable(code, path, "exec")  # type: ignore[arg-type]
        return ast.parse(code, path), {symbol.get_name() for symbol in table.get_symbols() if symbol.is_local()}
    except FileNotFoundError:
        raise MissingFile(f"There is no file {path!r}. Check the path.") from None
    except OSError as error:
        raise FileError(f"Cannot read {path!r}: {error.strerror}. Give a script that you can open.") from None
    except (SyntaxError, ValueError, RecursionError) as error:
        raise InvalidValue(f"{path!r} is not valid Python: {error}. Correct it.") from None


def _frameworks_imported(statements: list[ast.stmt]) -> tuple[str, ...]:
    modules = [alias.name for line in statements if isinstance(line, ast.Import) for alias in line.names]
    modules += [line.module or "" for line in statements if isinstance(line, ast.ImportFrom)]
    return tuple(filter(None, (_BACKEND_OF_PACKAGE.get(name.partition(".")[0]) for name in modules)))
